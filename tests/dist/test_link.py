"""The connection on which ranks tell each other that they live, fail or leave."""

import socket
from contextlib import closing

from expt.dist.rendezvous import Link


def test_a_goodbye_arrives_though_its_sender_leaves_heartbeats_unread():
    with socket.create_server(("127.0.0.1", 0)) as server:
        staying, leaving = Link(socket.create_connection(server.getsockname())), Link(server.accept()[0])
    with closing(staying):
        for _ in range(3):  # from here on, TCP delays its acknowledgements
            for sender, receiver in ((staying, leaving), (leaving, staying)):
                sender.send(beat=1)
                receiver.receive()
        staying.send(beat=2)
        leaving.send(beat=2)
        leaving.send(goodbye=True)
        leaving.close()
        staying.send(beat=3)
        assert list(iter(staying.receive, None)) == [{"beat": 2}, {"goodbye": True}]
