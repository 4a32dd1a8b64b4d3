"""Skips for what a machine may lack."""

import shutil

import huggingface_hub
import pytest

import expt


def on_hub(name):
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        try:
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "model.safetensors"), timeout=30)
        except Exception as error:  # noqa: BLE001 (the client's transport errors have no common base)
            pytest.skip(f"needs {name} from the Hugging Face Hub, which is out of reach: {type(error).__name__}")
    return f"hf://{name}"


def chromium():
    names = "chromium", "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip("needs chromium on the PATH")


def need_fashion_mnist():
    try:
        expt.data.FashionMNIST(download=False)
    except expt.DataError:
        pytest.skip("needs Fashion-MNIST under EXPT_DATA, or Debian's package dataset-fashion-mnist")
