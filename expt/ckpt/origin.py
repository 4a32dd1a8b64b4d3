"""What a checkpoint notes of its run's record, so that it finds that run's code and first weights from anywhere."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expt.ckpt.files import digest_of_file
from expt.ckpt.settings import InitialWeights
from expt.runs.dependants import places_today, stage_version
from expt.runs.records import RunRecord
from expt.runs.sources import syntax_of

Origin = Mapping[str, Any]


def origin_of(record: RunRecord) -> dict[str, Any]:
    hashes = [digest for name, digest in record.code["files"].items() if name.endswith(".py")]
    return {
        "code": record.code,
        "syntax": {digest: syntax_of(digest, record.folder) for digest in hashes},
        "accepted": record.accepted,
        "weights": record.weights,
        "stage_began": record.stage_began,
    }


def path_as_begun(key: str, named: str, origin: Origin, near: Path) -> str:
    """Where the weights lie today that a run began from, and that its `key` has `named`.

    Their run may have been trained anew since, or the project moved. If they are gone, this is what has their place.
    """
    if named.startswith("hf:/"):
        return named
    if key == "ckpt.init.path" and (began := origin.get("stage_began")) is not None:
        found = stage_version(named, began, near)
    else:
        digest, files = origin.get("weights", {}).get(key), filter(Path.is_file, places_today(named, near))
        found = next((file for file in files if digest_of_file(file) == digest), None) if digest else None
    return str(found or next(places_today(named, near), named))


def as_begun(settings: InitialWeights, origin: Origin, near: Path) -> InitialWeights:
    """A run's `ckpt.init`, leading to the weights that it began from."""
    if settings.path is None:
        return settings
    return dataclasses.replace(settings, path=path_as_begun("ckpt.init.path", settings.path, origin, near))
