"""`hf://owner/name[@revision][/file]`: a file of the Hugging Face Hub, through its own client and cache."""

import re
from pathlib import Path

from expt.ckpt.pretrained.files import shard_names
from expt.ckpt.store import MODEL_FILES
from expt.errors import ConfigError, DataError, require

_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.+)|/)?")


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
        for shard in shard_names(path) if name.endswith(".index.json") else ():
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
