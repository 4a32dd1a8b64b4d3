"""Whether a stored run had the inputs that a command has today: its code, its files and its stage."""

from collections.abc import Callable, Iterator
from pathlib import Path

from expt._base.files import last_change, short_path
from expt.runs.identity import RunSpec
from expt.runs.inputs import changed_files, manifest_for
from expt.runs.records import RunRecord, read_record
from expt.runs.sources import edited_code

FileCheck = Callable[[RunRecord, RunSpec], list[str]]
_MOST_NAMES = 4


def changed_inputs(record: RunRecord, spec: RunSpec, check_files: FileCheck = changed_files) -> list[str]:
    """The names of all that is not as it was for the run of `record`."""
    changes = [*edited_code(record, spec), *check_files(record, spec)]
    if spec.stage is not None:
        folder, of_stage = spec.stage
        stage = read_record(folder)
        began = stage.attempts[0].started if stage and stage.attempts else None
        if stage and began and (record.stage_began is None or began in (record.stage_began, record.stage_declared)):
            changes += changed_inputs(stage, of_stage, check_files)
        elif began or (folder / "previous").exists():  # it has been trained anew, or is about to be
            changes.append(f"the weights of {short_path(folder)}")
    return list(dict.fromkeys(changes))


def checking_files_once() -> FileCheck:
    """A check for the many runs of a sweep, which mostly have the same files."""
    verdicts: dict[str, list[str]] = {}

    def check(record: RunRecord, spec: RunSpec) -> list[str]:
        if (question := repr([record.files, spec.places])) not in verdicts or record.files is None:
            verdicts[question] = changed_files(record, spec)
        return verdicts[question]

    return check


def listed(names: list[str]) -> str:
    shown, rest = names[:_MOST_NAMES], len(names) - _MOST_NAMES
    return ", ".join(shown) + (f" and {rest:,} more" if rest > 0 else "")


def unchecked_inputs(record: RunRecord, spec: RunSpec) -> Iterator[str]:
    """Sentences on the inputs of which nothing can be said."""
    if record.files is None:
        for path in sorted({path for key, path in spec.places.items() if key.startswith("data.")}):
            if record.attempts and last_change(Path(path), record.folder.parent) > record.last_start:
                yield (
                    f"This run has no record of its files, and {short_path(Path(path))} was written after it. "
                    "If that has changed its data, add ckpt.resume=never."
                )
    elif manifest := manifest_for(record, spec):
        for path in manifest.missing:
            yield f"{manifest.short(path)} is not here, so it was not compared with what this run read."
