"""Fetching a weights file from the hub, and its content, told by its first bytes and not by its name."""

import functools
import hashlib
import json
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import torch

from expt.ckpt.belonging import check_against_record
from expt.ckpt.pretrained.unpickling import load_as_data
from expt.ckpt.sharded import is_index, verify_shards, with_tensors
from expt.ckpt.store import MODEL_FILES, in_current_format, is_checkpoint
from expt.errors import ConfigError, DataError, require

_ZIP, _PICKLE, _GIT_LFS = b"PK\x03\x04", b"\x80", b"version https://git-lfs"
_IS_FOLDER = 0x10
_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.+)|/)?")


def shard_names(index: Path) -> list[str]:
    """The files that a `*.index.json` lists, which lie beside it. Any other file has no shards."""
    if not index.name.endswith(".index.json"):
        return []
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if any(Path(name).name != name for name in names):
            raise ValueError("a shard is in another folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{index} is not an index of weight files ({error}). Name the weights file.") from error
    return names


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        content: dict[str, Any] = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        notes = file.metadata() or {}
    if "expt_format" in notes and "model" in notes:
        notes["expt_model"] = notes["model"]
    for name in notes.keys() & {"epoch", "metrics", "expt_model"} - content.keys():
        try:
            content[name] = json.loads(notes[name])
        except ValueError:  # free text
            continue
    return content


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise DataError("it is a TorchScript program, and expt runs no code from a file. Save its state_dict()")
        for member in archive.infolist():
            if member.file_size and member.external_attr & _IS_FOLDER:  # torch would read it as garbage
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
        # torch does not check the CRCs that it stores. It may also be told to store none.
        if any(member.CRC for member in archive.infolist()) and (record := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {record} is wrong")


def _read_torch(path: Path) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about pickle protocols and the classes of old files
        try:
            with path.open("rb") as file:
                return torch.load(file, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            # torch refuses the formats that are code in themselves with another error, so they never get here.
            return load_as_data(path)


def _read(path: Path, start: bytes) -> Any:
    if start[8:9] == b"{":
        return _read_safetensors(path)
    if start.startswith(_ZIP):
        _check_archive(path)
    elif start.startswith(_GIT_LFS):
        raise DataError("it is a Git LFS pointer. Fetch the weights with `git lfs pull`")
    elif not start.startswith(_PICKLE):
        raise DataError(f"it is {'neither a torch nor a safetensors file' if start else 'empty'}. Name one of those")
    return _read_torch(path)


def read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        content = _read(path, start)
    except DataError as error:
        raise DataError(f"Cannot load {path}: {error}.") from error
    except MemoryError:
        raise
    except Exception as error:  # broken bytes can make a parser raise anything
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise DataError(f"{path} is cut off, damaged or not a weights file ({cause}). Fetch it again.") from error
    if is_checkpoint(content):
        content = in_current_format(content, path)
    check_against_record(path, content)
    if not is_index(content):
        return content
    try:
        verify_shards(content, path)
    except DataError as error:
        raise DataError(f"{error}. Keep the folder `shards` beside the file, or let its run finish.") from error
    return with_tensors(content, path)


def read_weights(path: Path) -> Any:
    """Read a single file, or all the shards of an index."""
    if not path.name.endswith(".index.json"):
        return read_file(path)
    shards = [read_file(path.with_name(name)) for name in shard_names(path)]
    return {key: value for shard in shards if isinstance(shard, dict) for key, value in shard.items()}


@functools.cache
def _digest(path: Path, *stamp: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def digest_of_file(path: Path) -> str:
    """The digest of a file, with the shards of an index. The jobs of a sweep read a file once between them."""
    digest = hashlib.sha256()
    for each in [path, *map(path.with_name, shard_names(path))]:
        try:
            status = each.stat()
            digest.update(_digest(each, status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError as error:
            raise DataError(f"Cannot read {each}: {error.strerror}. Check the path.") from error
    return f"sha256:{digest.hexdigest()[:16]}"


def download(address: str) -> Path:
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise ConfigError(f"{address} is not an address on the hub. Write hf://owner/name[@revision][/file].")
    require("hub", "Weights from hf://", "huggingface_hub")
    from huggingface_hub import errors, hf_hub_download

    unreachable: Exception | None = None

    def fetch(name: str) -> Path:
        cache_only = unreachable is not None  # the client would go through its retries again for each name
        return Path(hf_hub_download(parts["repo"], name, revision=parts["revision"], local_files_only=cache_only))

    def fetch_whole(name: str) -> Path:
        path = fetch(name)
        for shard in shard_names(path):
            fetch(str(Path(name).with_name(shard)))
        return path

    names = [parts["file"]] if parts["file"] else MODEL_FILES
    for name in names:
        try:
            return fetch_whole(name)
        except errors.LocalEntryNotFoundError as error:  # the cache may still hold one of the other names
            unreachable = unreachable or error
        except errors.EntryNotFoundError:
            continue
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise DataError(
                f"{address} was not found on the hub. Check the name; for a private or gated model, set HF_TOKEN."
            ) from error
        except Exception as error:  # the client's transport errors have no common base
            if isinstance(error, DataError):
                raise
            unreachable = error
            break
    if unreachable is not None:
        cause = str(unreachable.__cause__ or unreachable).strip().partition("\n")[0]
        raise DataError(
            f"Cannot fetch {address}, and it is not in the hub's cache ({cause}). Check the network and "
            "HF_HUB_OFFLINE, or download the file elsewhere and give its path."
        ) from unreachable
    raise DataError(f"{address} has no {' or '.join(names)}. Name the file: hf://{parts['repo']}/FILE.")
