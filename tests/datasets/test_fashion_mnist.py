import functools
import gzip
import http.server
import shutil
import threading

import numpy as np
import pytest

import expt
from expt.data import FashionMNIST, sample_reader
from expt.datasets import fashion_mnist
from expt.datasets.fashion_mnist import DEBIAN_FOLDER
from tests.configs import config_of
from tests.datasets.folders import encoded, put

pytestmark = pytest.mark.skipif(not DEBIAN_FOLDER.is_dir(), reason="needs Debian's package dataset-fashion-mnist")


def test_debians_copy(tmp_path):
    data = FashionMNIST(str(tmp_path), train_size=200, download=False)
    assert [len(dataset) for dataset in data.datasets.values()] == [200, 6000, 10_000]
    assert np.bincount([sample["y"] for sample in data.datasets["train"]]).tolist() == [20] * 10
    assert not {s["x"].tobytes() for s in data.datasets["train"]} & {s["x"].tobytes() for s in data.datasets["val"]}
    assert data.class_names[data.datasets["test"][0]["y"]] == "Ankle boot"
    pixels = np.frombuffer(gzip.decompress((DEBIAN_FOLDER / "t10k-images-idx3-ubyte.gz").read_bytes())[-784:], "u1")
    path = put(tmp_path, "last.png", encoded(pixels.reshape(28, 28)))
    sample = sample_reader(config_of("data=fashion_mnist")["data"]).read(path).sample
    np.testing.assert_array_equal(sample["x"], data.datasets["test"][9999]["x"])


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    folder = shutil.copytree(DEBIAN_FOLDER, tmp_path / "served")
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "absent")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_downloading(tmp_path, mirror):
    (folder, url), root = mirror, str(tmp_path / "root")
    with pytest.raises(expt.DataError, match="dataset-fashion-mnist"):
        FashionMNIST(root, download=False)
    labels = folder / "t10k-labels-idx1-ubyte.gz"
    whole = labels.read_bytes()
    for content, cause in [(whole[:-4], "cut off"), (gzip.compress(b"digits"), "checksum"), (b"junk", "header")]:
        labels.write_bytes(content)
        with pytest.raises(expt.DataError, match=rf"(?s){cause}.*put it at {root}/fashion-mnist/{labels.name}"):
            FashionMNIST(root, url=url)
    labels.write_bytes(whole)
    assert len(FashionMNIST(root, url=url).datasets["train"]) == 54_000
    assert len(FashionMNIST(root, download=False).datasets["test"]) == 10_000


def test_another_data_set_of_the_same_file_names_is_refused(tmp_path):
    put(tmp_path, "train-images-idx3-ubyte", b"digits")
    with pytest.raises(expt.DataError, match="not Fashion-MNIST's"):
        FashionMNIST(str(tmp_path), download=False)
