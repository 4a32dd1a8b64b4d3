"""Whether a file under one of a run's own names, such as best.pt, is what that name says."""

import contextlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expt.errors import ConfigError, DataError
from expt.runs.records import read_record, to_json

log = logging.getLogger(__name__)
_OWN_NAME = re.compile(r"(best|last|epoch-\d+|step-(?P<step>\d+))\.pt")


def why_foreign(checkpoint: Mapping[str, Any], run_id: str, seed: int) -> str | None:
    if checkpoint.get("id") != run_id:
        return f"is a checkpoint of another run ({checkpoint.get('id')!s:.20}; this one is {run_id})"
    return None if checkpoint.get("seed") == seed else "is of an attempt with another seed"


def why_stale(checkpoint: Mapping[str, Any], step: int | None, best_scores: Mapping[str, Any]) -> str | None:
    """Why a checkpoint is not that of `step`, if so. Two attempts of a run have the same steps, but other losses."""
    if checkpoint.get("step") != step:
        return f"is of step {checkpoint.get('step')!s:.20}, where {f'step {step}' if step else 'no file'} is expected"
    theirs = checkpoint.get("progress", {}).get("best_scores", {})
    loss = next((name for name in theirs if name.endswith("/loss") and name in best_scores), None)
    return "is of another attempt" if loss and to_json(theirs[loss]) != to_json(best_scores[loss]) else None


def check_against_record(path: Path, content: Any) -> None:
    """Refuse a file of weights that is not what its name in a run folder says. One that lies in none passes."""
    name, record = _OWN_NAME.fullmatch(path.name), None
    if name and path.parent.name == "checkpoints" and isinstance(content, dict):
        with contextlib.suppress(ConfigError, OSError):  # a checkpoint is of use without its record
            record = read_record(path.parent.parent)
    if not (name and record):
        return
    cause = why_foreign(content, record.id, record.seed)
    if name["step"]:
        cause = cause or why_stale(content, int(name["step"]), {})
    elif name[1] in ("best", "last") and not cause:
        cause = why_stale(content, record.best_step if name[1] == "best" else record.step, record.metrics)
        if record.status != "finished":  # its record is written first, so it may be ahead
            if cause and name[1] == "best":
                log.warning("%s %s. The run is unfinished, and may not have saved its best yet.", path, cause)
            return
    if cause:
        raise DataError(
            f"{path} {cause}. Put the run's own file back. To use this one all the same, move it out of the run folder "
            "and give its path."
        )
