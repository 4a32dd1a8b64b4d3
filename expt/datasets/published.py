"""Whether a copy of a benchmark has all the samples that its scores are known by."""

from collections.abc import Mapping
from pathlib import Path

from expt.accepting import refuse

_ENOUGH_TO_TRAIN = 0.99  # the usual packagings differ by a few training samples


def check_whole(path: Path, title: str, found: Mapping[str, int], published: Mapping[str, int]) -> dict[str, str]:
    """Refuse a part of a held-out split. Returns the objection to training, if the copy will do only for scoring."""
    objections = {}
    for split, whole in published.items():
        count = found.get(split, 0)
        message = (
            f"{path} has {count:,} usable {split} sample(s), where {title} has {whole:,}, so the scores would not be "
            "those of the benchmark. Complete the copy."
        )
        if split != "train" and 0 < count < whole:
            refuse("partial_benchmark", message)
        elif count < _ENOUGH_TO_TRAIN * whole:
            objections["partial_benchmark"] = message
    return objections
