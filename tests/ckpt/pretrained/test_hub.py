"""hf:// through the real client, against a hub on loopback."""

import hashlib
import http.server
import json
import threading

import huggingface_hub.constants
import pytest
import safetensors.torch

import expt
from tests.ckpt.pretrained.nets import assert_same, net, refusal

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


def stored(state):
    return safetensors.torch.save(dict(state))


def repositories():
    state = net(1).state_dict()
    shards = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(state)}
    return {
        "/me/net/resolve/main/model.safetensors": stored(state),
        "/me/net/resolve/v2/model.safetensors": stored(net(2).state_dict()),
        "/me/net/resolve/main/other/ema.safetensors": stored(net(3).state_dict()),
        "/me/big/resolve/main/model.safetensors.index.json": json.dumps({"weight_map": shards}).encode(),
        **{
            f"/me/big/resolve/main/{name}": stored({key: state[key] for key in state if shards[key] == name})
            for name in shards.values()
        },
    }


@pytest.fixture
def hub(monkeypatch, tmp_path):
    files = repositories()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files.get(self.path)
            self.send_response(404 if content is None else 200)
            if content is None:
                self.send_header("X-Error-Code", "EntryNotFound" if self.path.startswith("/me/") else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMITS["v2" if "/v2/" in self.path else "main"])
            self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "seed"), [("me/net", 1), ("me/net@v2", 2), ("me/net/other/ema.safetensors", 3), ("me/big", 1)]
)
def test_an_address_is_fetched_and_then_works_offline(hub, monkeypatch, address, seed):
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        expt.load_weights(model := net(), f"hf://{address}", strict=True)
        assert_same(model, net(seed))


@pytest.mark.parametrize(
    ("address", "message"),
    [("you/net", "not found on the hub"), ("me/empty", "Name the file"), ("resnet18", "Write hf://owner/name")],
)
def test_what_the_hub_does_not_have(hub, address, message):
    assert message in refusal(net(), f"hf://{address}")


def test_a_hub_out_of_reach(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    hub.shutdown()
    hub.server_close()
    assert "Cannot fetch hf://me/net" in refusal(net(), "hf://me/net")


def test_without_the_extra(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install huggingface_hub" in refusal(net(), "hf://me/net")
