"""What a run starts from: its own newest checkpoint, another run's, or nothing."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expt._base.text import same_names
from expt._base.timeline import Timeline
from expt.ckpt.state import Progress
from expt.ckpt.store import BEST, CheckpointStore, read_checkpoint
from expt.errors import ConfigError, DataError
from expt.runs.folder import RunFolder
from expt.runs.identity import differences

log = logging.getLogger(__name__)


@dataclass
class Resume:
    path: Path
    checkpoint: dict[str, Any]
    is_own: bool
    notice: str


def _data_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    return {
        key: f"{key} {old.get(key)} -> {new.get(key)}" if key.endswith("size") else key
        for key in old | new
        if not (same_names(old[key], new[key]) if key == "classes" else old.get(key) == new.get(key))
    }


def _own(run: RunFolder, path: Path, checkpoint: dict[str, Any], data: dict[str, Any]) -> Resume:
    if checkpoint.get("id") != run.spec.id:
        raise ConfigError(f"{path} is a checkpoint of another run. Move it out of this folder.")
    changes = _data_changes(checkpoint["data"], data)
    reshaped = any(key == "classes" or key.endswith("size") for key in changes)
    if reshaped or (changes and not run.code_changed):  # new code that the user accepted may give new values
        raise DataError(
            f"The data has changed since {path} was saved ({', '.join(changes.values())}). Restore the data, "
            "or add ckpt.resume=never to start afresh (the old attempt is kept)."
            + ("" if reshaped else f" To go on with the new data as a new run, add ckpt.resume={run.path}.")
        )
    progress = checkpoint["progress"]
    if progress["best_step"] not in (None, checkpoint["step"]) and not path.with_name(BEST).exists():
        log.warning(
            "best.pt (step %d) is lost. The best of the evaluations to come takes its place.", progress["best_step"]
        )
        progress |= {"best_step": None, "best_scores": {}}
    return Resume(path, checkpoint, is_own=True, notice=f"Resuming from step {checkpoint['step']} ({path.name})")


def _why_not_applicable(key: str) -> str | None:
    if key in ("engine.batch_size", "engine.drop_last", "engine.overfit_batch"):
        return "the step would no longer name the position in the data"
    if key == "ckpt.init.path":
        return "the weights come from the checkpoint that is continued"
    if re.fullmatch(r"optim(\.extra\.[^.]+)?\.(_target_|match)", key):
        return "the stored state belongs to the other optimizer"
    if key.startswith("model.") and "drop" not in key.rpartition(".")[2]:
        return "the stored weights belong to the other model; of its keys only dropout rates may change"
    return None


def _has_other_schedule(name: str, changes: dict[str, str]) -> bool:
    return not changes.keys().isdisjoint(
        ["sched._target_", f"optim.extra.{name.removeprefix('sched.')}.sched._target_"]
    )


def _continued(run: RunFolder, path: Path, data: dict[str, Any], timeline: Timeline) -> Resume:
    checkpoint = read_checkpoint(path)
    changes = differences(checkpoint["config"], run.spec.config)
    changes.pop("ckpt.resume", None)
    refusals = [f"{key}: {change} ({why})" for key, change in changes.items() if (why := _why_not_applicable(key))]
    data_changes = _data_changes(checkpoint["data"], data)
    refusals += [
        f"data: {data_changes[key]} (it must stay the same)" for key in ("classes", "train size") if key in data_changes
    ]
    if checkpoint["step"] >= timeline.total_steps:
        refusals.append(
            f"a length of {timeline.total_steps} steps ({checkpoint['step']} are done; raise engine.epochs)"
        )
    if refusals:
        raise ConfigError(
            "\n  ".join([f"Cannot continue {path} under this config. Undo these, or drop ckpt.resume:", *refusals])
        )

    shown = [f"{key}: {change}" for key, change in changes.items()] + [
        f"data: {text}" for text in data_changes.values()
    ]
    heading = f"Continuing {path} from step {checkpoint['step']} as a new run, with:"
    # State is dropped where its owner is now another class, or where it holds scores of another metric.
    for name in list(checkpoint):
        watches_monitor = isinstance(checkpoint[name], dict) and checkpoint[name].keys() >= {"best", "length"}
        if f"{name}._target_" in changes or (name.startswith("sched.") and _has_other_schedule(name, changes)):
            del checkpoint[name]
        elif watches_monitor and "ckpt.monitor" in changes:
            checkpoint[name] |= {"best": None, "length": 0}
    if any(key.startswith(("callbacks.", "ckpt.init.freeze")) for key in changes):
        checkpoint.pop("freezing", None)
    if "engine.precision" in changes:
        checkpoint["precision"] = None
    checkpoint["progress"] = Progress(step=checkpoint["step"]).state_dict()
    return Resume(path, checkpoint, is_own=False, notice="\n  ".join([heading, *(shown or ["no changes"])]))


def find_resume(
    run: RunFolder, store: CheckpointStore, continues: Path | None, data: dict[str, Any], timeline: Timeline
) -> Resume | None:
    """`data` is the fingerprint of the data as it is now."""
    if (own := store.load_newest()) is not None:
        return _own(run, *own, data)
    return None if continues is None else _continued(run, continues, data, timeline)
