"""Splits whose samples are the windows of prepared clouds."""

import copy
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch import nn

from expt.data.samples import pack_clouds
from expt.data.splits import Splits, Transforms, files_of
from expt.datasets.features import standardised
from expt.datasets.scale import CloudSplits, points_by_class, rounded
from expt.errors import DataError
from expt.surveys.cells import Numbers
from expt.surveys.prepared import PreparedCloud
from expt.surveys.windows import Sample, Windows

log = logging.getLogger(__name__)
_FEW_POINTS, _GOOD_POINTS = 200, 20_000  # in a window


@dataclass(frozen=True)
class Labelling:
    """From the labels that are stored to class numbers. None leaves them as they are."""

    ignore_index: int
    numbers: Callable[[Numbers, int], Numbers] | None = None

    def __call__(self, codes: Numbers) -> Numbers:
        return codes if self.numbers is None else self.numbers(codes, self.ignore_index)

    def counts(self, codes: Numbers) -> Any:
        return self(codes) != self.ignore_index


@dataclass(frozen=True)
class NamedCloud:
    name: str
    cloud: PreparedCloud
    shared: Mapping[str, Any] = field(default_factory=dict)  # fields that are not of its points, for every window


class WindowSamples:
    """One for each core. With `are_drawn`, each is a window around a random labelled point of its core."""

    def __init__(
        self, clouds: Sequence[NamedCloud], windows: Windows, labelling: Labelling, scales: Any, are_drawn: bool
    ) -> None:
        self._clouds, self._windows, self._labelling, self._scales = clouds, windows, labelling, scales
        self._are_drawn, plans = are_drawn, []
        for cloud in (each.cloud for each in clouds):
            labelled = cloud.cores[labelling.counts(cloud.codes)]
            plans.append(cloud.plan[np.isin(cloud.plan[:, 0], labelled)] if are_drawn else cloud.plan)
        self._plan, self._owners = np.concatenate(plans), np.repeat(np.arange(len(plans)), list(map(len, plans)))

    @property
    def files(self) -> list[str]:
        return [self._clouds[owner].name for owner in self._owners.tolist()]

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, index: int) -> Sample:
        source, planned = self._clouds[self._owners[index]], self._plan[index]
        try:
            with source.cloud.points.open("rb", buffering=0) as file:
                sample = self._read(source.cloud, file, planned)
        except FileNotFoundError:
            raise DataError(
                f"The prepared points of {source.name} are gone: the cache was deleted, or the file has changed. "
                "Start the run again."
            ) from None
        sample["y"] = self._labelling(sample["y"])
        if "inverse" in sample:
            sample["original_y"] = sample["y"][sample["inverse"]]
        return {**source.shared, **sample} | ({"x": standardised(sample["x"], self._scales)} if self._scales else {})

    def _read(self, cloud: PreparedCloud, file: Any, planned: Numbers) -> Sample:
        if self._are_drawn:
            return self._windows.drawn(cloud.index, file, planned, lambda points: self._labelling.counts(points["y"]))
        return self._windows.scored(cloud.index, file, planned)[0]


class SplitsOfWindows(CloudSplits):
    joins_samples = True

    def __init__(
        self,
        clouds: Mapping[str, Sequence[NamedCloud]],
        windows: Windows,
        labelling: Labelling,
        class_names: Sequence[str],
        description: str,
        scales: Sequence[Sequence[float]] | None = None,
    ) -> None:
        train_or_other = clouds.get("train") or next(iter(clouds.values()))
        train = [each.cloud for each in train_or_other]
        labels, counts = (np.concatenate([getattr(each, name) for each in train]) for name in ("codes", "counts"))
        is_counted = labelling.counts(labels)
        if "train" not in clouds:
            self.untrainable = DataError(
                f"The data has a {next(iter(clouds))} split but no train split. Check data.path."
            )
        elif not is_counted.any():
            self.untrainable = DataError(
                f"No training point has a class: their labels are {', '.join(map(str, np.unique(labels)[:20]))}. "
                "Train on classified files, and check data.label_map and task.ignore_index."
            )
        by_class = np.bincount(labelling(labels)[is_counted], counts[is_counted], len(class_names)).astype(np.int64)
        self.class_counts, self._windows = by_class.tolist(), windows
        self._ignore_index = labelling.ignore_index
        self._scored = {split: WindowSamples(each, windows, labelling, scales, False) for split, each in clouds.items()}
        content = {split: [each.cloud.digest for each in members] for split, members in clouds.items()}
        numbering = np.unique(np.concatenate([each.cloud.codes for members in clouds.values() for each in members]))
        super().__init__(
            WindowSamples(train_or_other, windows, labelling, scales, are_drawn=self.untrainable is None),
            self._scored.get("val"),
            self._scored.get("test"),
            class_names=class_names,
            collate=pack_clouds,
            description=description,
            fingerprint=hashlib.sha256(ascii([content, labelling(numbering).tolist()]).encode()).hexdigest(),
        )
        self.settings = {"windows": asdict(windows)}
        densities = [each.counts.sum() / each.area for each in train]
        self._largest_area = max(each.area for each in train)
        self._density = float(counts.sum() / sum(each.area for each in train))
        self._summary = {
            "train points": points_by_class(class_names, self.class_counts, int(counts[~is_counted].sum())),
            "density": " to ".join(dict.fromkeys(map(rounded, (min(densities), max(densities)))))
            + " points a square metre",
        }
        self._digests = {each.name: each.cloud.digest[:16] for members in clouds.values() for each in members}
        self.settings["trained_on"] = [self._digests[each.name] for each in clouds.get("train", ())]

    def warn_of_copies(self, split: str, dataset: Any, trained: Mapping[str, Any]) -> None:
        names, known = list(dict.fromkeys(files_of(dataset) or ())), set(trained.get("trained_on", ()))
        if copies := [name for name in names if self._digests.get(name) in known]:
            log.warning(
                "%d of the %d files of %s, such as %s, are copies of training files, so the scores are too high.",
                *(len(copies), len(names), split, copies[0]),
            )

    def summary_lines(self) -> dict[str, str]:
        return self._summary

    def as_scored(self) -> Splits:
        scored = copy.copy(self)
        scored.datasets = dict(self._scored)
        return scored

    def misfits(self, model: nn.Module, transforms: Transforms) -> list[str]:
        for split in sorted(self._scored.keys() - {"train"}):
            self.warn_of_copies(split, self._scored[split], self.settings)
        counted = enumerate(zip(self.class_names, self.class_counts or (), strict=True))
        absent = [name for number, (name, count) in counted if not count and number != self._ignore_index]
        unlearned = f"No training point is of these classes, so they cannot be learned: {', '.join(absent[:20])}"
        return [*[unlearned] * bool(absent), *self._misfit_of_window(model), *super().misfits(model, transforms)]

    def _misfit_of_window(self, model: nn.Module) -> list[str]:
        window, held = self._windows.window, self._density * min(self._windows.window**2, self._largest_area)
        is_too_wide = self._largest_area < (window / 10) ** 2 or held > _GOOD_POINTS * 1000
        if not (is_too_wide or self._density * window**2 < _FEW_POINTS):
            return []
        better = float(rounded(np.sqrt(min(_GOOD_POINTS / self._density, self._largest_area))))
        cell = getattr(model, "cell", None)
        sizes = f" model.cell={rounded(cell * better / window)}" if isinstance(cell, float | int) else ""
        return [
            f"The clouds are up to {rounded(np.sqrt(self._largest_area))} wide, and a window of {window:g} holds about "
            f"{held:,.0f} points. If they are not in metres, set data.units. Otherwise try data.window={better:g} "
            f"data.margin={better / 4:g}{sizes}"
        ]
