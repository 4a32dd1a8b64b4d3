"""Weights on the Hugging Face hub, fetched into the hub's own cache."""

import contextlib
from pathlib import Path, PurePosixPath

from expt.ckpt.files import MODEL_CONFIG, MODEL_FILES, shard_names
from expt.errors import ConfigError, DataError, require

_STARTS = ("hf:/", "https://huggingface.co/", "https://hf.co/")
_FORM = "Write hf://owner/name[@revision][/file]."


def is_on_hub(path: str) -> bool:
    return path.startswith(_STARTS)


def download(address: str) -> Path:
    """Fetch the weights, with their shards and the config beside them. Without a network, the cache's are taken."""
    require("hub", "Weights from hf://", "huggingface_hub")
    from huggingface_hub import errors, hf_hub_download, parse_hf_uri

    try:
        uri = parse_hf_uri(address)
    except errors.HfUriError as error:
        raise ConfigError(f"{address} is not an address on the hub ({error}). {_FORM}") from error
    if uri.is_bucket:
        raise ConfigError(f"{address} is in a bucket, which keeps no revisions. Download the file, and give its path.")
    unreachable: Exception | None = None

    def fetch(name: PurePosixPath) -> Path:
        cache_only = unreachable is not None  # the client would go through its retries again for each name
        return Path(
            hf_hub_download(uri.id, str(name), repo_type=uri.type, revision=uri.revision, local_files_only=cache_only)
        )

    within = PurePosixPath(uri.path_in_repo)
    names = [within] if within.name else []
    if not within.suffix[1:].isalpha():  # a folder, such as unet or v1.5
        names = [*(within / name for name in MODEL_FILES), *names]
    for name in names:
        try:
            for shard in shard_names(path := fetch(name)):
                fetch(name.with_name(shard))
            with contextlib.suppress(errors.EntryNotFoundError):  # few models need one
                fetch(name.with_name(MODEL_CONFIG))
            return path
        except DataError:
            raise
        except errors.LocalEntryNotFoundError as error:  # the cache may still hold one of the other names
            unreachable = unreachable or error
        except errors.EntryNotFoundError:
            continue
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise DataError(
                f"{address} was not found on the hub. Check the name; for a private or gated model, set HF_TOKEN."
            ) from error
        except Exception as error:  # noqa: BLE001 (the client's transport errors have no common base)
            unreachable = error
            break
    if unreachable is not None:
        cause = str(unreachable.__cause__ or unreachable).strip().partition("\n")[0]
        raise DataError(
            f"Cannot fetch {address}, and it is not in the hub's cache ({cause}). Check the network and "
            "HF_HUB_OFFLINE, or download the file elsewhere and give its path."
        ) from unreachable
    raise DataError(f"{address} has no {' or '.join(map(str, names))}. Name the file: hf://{uri.id}/FILE.")
