"""Spares the tests' thousand small runs the work that no test can see. Only a new Python process goes without."""

import functools
import gc
import hashlib
import io
import os
import pickle
import tempfile
from pathlib import Path

import omegaconf.base
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf

# The variable that names a folder for the results which all processes of the tests share.
SHARED_RESULTS = "TESTS_SHARED_RESULTS"

_get_mode, _load, _merge = Hydra.get_mode, OmegaConf.load, ConfigLoaderImpl._compose_config_from_defaults_list


@functools.cache
def _read(path):
    return path.read_bytes()


def _remembered(key, compute):
    """A copy of what `compute` gave when any process first asked for `key`."""
    if SHARED_RESULTS not in os.environ:
        return compute()
    path = Path(os.environ[SHARED_RESULTS], hashlib.sha256(repr(key).encode()).hexdigest())
    if not path.exists():
        content = pickle.dumps(compute())
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)
    return pickle.loads(_read(path))


def _load_each_text_once(file):
    if not isinstance(file, io.TextIOBase):
        return _load(file)
    text = file.read()
    file.seek(0)
    return _remembered(text, lambda: _load(file))


def _merge_the_same_files_once(loader, defaults, repo):
    """The command line's values are applied afterwards, so most commands have this step in common."""
    files = [repo.load_config(each.config_path) for each in defaults]
    key = [(each.config_path, each.package, each.primary) for each in defaults], [(f.header, f.config) for f in files]
    return _remembered(key, lambda: _merge(loader, defaults, repo))


def _get_mode_if_named(hydra, config_name, overrides):
    """Hydra composes every config twice, the first time only to look for hydra.mode."""
    return _get_mode(hydra, config_name, overrides) if "hydra.mode" in str(overrides) else None


def take():
    OmegaConf.load = staticmethod(_load_each_text_once)
    ConfigLoaderImpl._compose_config_from_defaults_list = _merge_the_same_files_once
    omegaconf.base.parse = functools.cache(omegaconf.base.parse)  # of an interpolation's text
    Hydra.get_mode = _get_mode_if_named
    os.fsync = lambda descriptor: None  # it guards against a power cut, and a killed process loses nothing without it
    gc.set_threshold(50_000)
