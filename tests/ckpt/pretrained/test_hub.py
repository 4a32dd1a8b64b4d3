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
        "/me/net/resolve/refs%2Fpr%2F1/unet/model.safetensors": stored(net(4).state_dict()),
        "/me/net/resolve/main/config.json": json.dumps({"id2label": dict(enumerate("abcd"))}).encode(),
        "/datasets/me/net/resolve/main/model.safetensors": stored(net(5).state_dict()),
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
                self.send_header("X-Error-Code", "EntryNotFound" if "/me/" in self.path else "RepoNotFound")
            self.send_header("X-Repo-Commit", server.commits["v2" if "/v2/" in self.path else "main"])
            self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.commits = files, dict(COMMITS)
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
    ("address", "seed"),
    [
        ("me/net", 1),
        ("me/net@v2", 2),
        ("models/me/net/other/ema.safetensors", 3),
        ("me/net@refs/pr/1/unet", 4),
        ("datasets/me/net", 5),
        ("me/big", 1),
    ],
)
def test_an_address_is_fetched_and_then_works_offline(hub, monkeypatch, address, seed):
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        expt.load_weights(model := net(), f"hf://{address}", strict=True)
        assert_same(model, net(seed))


def test_the_hubs_config_names_the_classes(hub):
    expt.load_weights(model := net(), "hf://me/net", class_names=list("dcba"))
    assert model.head.weight.equal(net(1).head.weight.flip(0))


def test_a_model_counts_by_its_content_also_offline(hub, monkeypatch):
    first = (ckpt := expt.Checkpoints(init=expt.InitialWeights("hf://me/net"))).digests()
    hub.files["/me/net/resolve/main/model.safetensors"], hub.commits["main"] = stored(net(7).state_dict()), "c" * 40
    assert first != (second := ckpt.digests())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert ckpt.digests() == second
    assert expt.Checkpoints(init=expt.InitialWeights("hf://me/big")).digests() == {}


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
