"""Tells apart the runs whose code, data or weights differ, which must not be averaged.

Only evidence counts. A seed may draw the data, a run may read only a part of it, and an old run recorded less. So
being alike is not transitive, and runs are sorted into sets of which no two members are known to differ.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from expt.runs.compare.reading import ComparedRun
from expt.runs.records import RunRecord

CODE, DATA = "code (content)", "data (content)"
STAGE = "ckpt.init.path"


@dataclass
class _Alike:
    """Runs, with all that is known of one kind of their inputs."""

    runs: list[ComparedRun]
    digests: dict[Hashable, Any] = field(default_factory=dict)  # which must be equal where two sets have the same key
    examples: dict[Hashable, ComparedRun] = field(default_factory=dict)  # one of each sort, to be compared in detail
    label: str = field(init=False)

    def __post_init__(self) -> None:
        self.label = hashlib.sha256(ascii([*self.digests.items(), *self.examples]).encode()).hexdigest()[:8]


_Differ = Callable[[ComparedRun, ComparedRun], bool]


def _joined(sets: Iterable[_Alike], differ: _Differ = lambda *_: False) -> list[_Alike]:
    """Join each set to the latest before it from which it is not known to differ."""

    def fits(old: _Alike, new: _Alike) -> bool:
        if any(old.digests.get(key, digest) != digest for key, digest in new.digests.items()):
            return False
        unseen = (run for sort, run in new.examples.items() if sort not in old.examples)
        return not any(differ(run, other) for run in unseen for other in old.examples.values())

    joined: list[_Alike] = []
    for new in sets:
        if old := next((each for each in reversed(joined) if fits(each, new)), None):
            old.runs += new.runs
            old.digests |= new.digests
            old.examples |= new.examples
        else:
            joined.append(new)
    return joined


def _settings_of(run: ComparedRun, prefix: str) -> str:
    return repr(sorted(item for item in run.settings.items() if item[0].startswith(prefix)))


def code_differences(first: RunRecord, second: RunRecord) -> list[str]:
    """The files that both runs have, in other forms. One that only one has may be a debugger's, or another model's."""
    both = first.code["files"].keys() & second.code["files"].keys()
    return [name for name in both if first.code["files"][name] != second.code["files"][name]]


def _differ_in_code(first: ComparedRun, second: ComparedRun) -> bool:
    return bool(code_differences(first.record, second.record))


def _by_code(runs: Sequence[ComparedRun]) -> list[_Alike]:
    sets = (_Alike([run], examples={tuple(run.record.code["files"].items()): run}) for run in runs)
    return _joined(sets, _differ_in_code)


def _by_data(runs: Sequence[ComparedRun]) -> list[_Alike]:
    """Sort runs by their files and by their data in memory. Data that the seed draws is compared seed by seed."""
    seeds = Counter(whole for whole, _ in {(run.record.data.get("whole"), run.seed) for run in runs} if whole)
    is_shared = any(count > 1 for count in seeds.values())  # which shows that a script does not draw it

    def known_of(run: ComparedRun) -> _Alike:
        data, settings = run.record.data, _settings_of(run, "data.")
        digests: dict[Hashable, Any] = {}
        if data:
            is_drawn = not is_shared if data.get("is_drawn") is None else data["is_drawn"]
            digests = {settings: data.get("outline"), (settings, run.seed if is_drawn else None): data.get("whole")}
        return _Alike([run], digests)

    return _joined(map(known_of, runs))


def _by_weights(runs: Sequence[ComparedRun], key: str) -> list[_Alike]:
    """Sort runs by the file that they start from, or by the settings and the inputs of their stages."""
    stages = list({run.stage.folder: run.stage for run in runs if run.stage and key == STAGE}.values())
    labels = input_labels([stages]) if stages else {}

    def known_of(run: ComparedRun) -> _Alike:
        digests: dict[Hashable, Any] = {}
        stage = run.settings.get("ckpt.init.run") if key == STAGE else None
        if key in run.weights:  # each fold has its own stage
            source = (stage, repr(run.settings.get("data.fold"))) if stage else repr(run.settings.get(key))
            digests[source] = run.weights[key]
        if key == STAGE and (began := run.record.stage_began) is not None:
            inputs = (
                labels[run.stage.folder] if run.stage else began
            )  # of a version that is gone, only its age is known
            digests[run.record.weights.get(key)] = inputs
            if run.stage:  # each seed may have its own
                digests[stage] = inputs
        return _Alike([run], digests)

    return _joined(map(known_of, runs))


def _started(run: ComparedRun) -> float:
    return run.record.last_start


def input_labels(groups: Iterable[Sequence[ComparedRun]]) -> dict[Path, dict[str, str]]:
    """For each run's folder, a short digest for each kind of input that is not the same throughout its group.

    A group's runs would otherwise be averaged. Code is compared between groups too, as it may explain their scores.
    """
    labels: dict[Path, dict[str, str]] = {}

    def label(column: str, sets: Sequence[_Alike]) -> None:
        if len(sets) > 1:
            for each in sets:
                for run in each.runs:
                    labels[run.folder][column] = each.label

    by_code = []
    for group in groups:
        labels |= {run.folder: {} for run in group}
        by_code += _by_code(runs := sorted(group, key=_started))
        if len(runs) > 1:
            label(DATA, _by_data(runs))
            for key in sorted({key for run in runs for key in run.weights}):
                label(f"{key} (content)", _by_weights(runs, key))
    label(CODE, _joined(sorted(by_code, key=lambda each: _started(each.runs[0])), _differ_in_code))
    return labels
