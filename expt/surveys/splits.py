"""Splits whose samples are the windows of prepared clouds, which may come from a user's own data sets."""

import copy
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from expt._base.terminal import progress
from expt._base.validation import ClassCount, NonNegativeAmount, PositiveAmount, Size
from expt.data.samples import OF_ORIGINAL_POINTS, pack_clouds, point_fields
from expt.data.splits import Splits, Transforms, files_of, is_stream, naming_sample
from expt.datasets.features import standardised
from expt.datasets.labels import check_labels, numbered_classes
from expt.datasets.scale import CloudSplits, points_by_class, rounded
from expt.errors import ConfigError, DataError
from expt.surveys.prepared import Chunk, PreparedCloud, prepared
from expt.surveys.windows import Numbers, Sample, Windows

log = logging.getLogger(__name__)
_FEW_POINTS, _GOOD_POINTS = 200, 20_000  # in a window


@dataclass(frozen=True)
class Labelling:
    """Turns the labels that are stored into class numbers. Without `numbers` they stay as they are."""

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
    """A data set with a window for each core. With `are_drawn`, it lies around a random labelled point there."""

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
        if self._scales:
            sample["x"] = standardised(sample["x"], self._scales)
        return {**source.shared, **sample}

    def _read(self, cloud: PreparedCloud, file: Any, planned: Numbers) -> Sample:
        if self._are_drawn:
            return self._windows.drawn(cloud.index, file, planned, lambda points: self._labelling.counts(points["y"]))
        return self._windows.scored(cloud.index, file, planned)[0]


class SplitsOfWindows(CloudSplits):
    """Trains on random windows of prepared clouds, and scores each point of the held-out ones once."""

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
        misfits = [*self._misfit_of_window(model), *super().misfits(model, transforms)]
        if absent:
            misfits.insert(
                0, f"No training point is of these classes, so they cannot be learned: {', '.join(absent[:20])}"
            )
        return misfits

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


def split_fields(cloud: Any) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """A cloud's fields with a row for each point, as they are stored by cells; and its other fields."""
    pos = np.asarray(cloud.get("pos", ()) if isinstance(cloud, Mapping) else (), np.float64)
    if pos.ndim != 2 or pos.shape[1] < 3 or not len(pos) or not np.isfinite(pos).all():
        raise DataError("a cloud must be a dict whose 'pos' has finite numbers of shape (points, 3 or more)")
    fields = {name: np.asarray(cloud[name]) for name in point_fields(cloud)} | {"pos": pos}
    if unfit := [name for name, each in fields.items() if name == "row" or each.dtype.kind not in "biuf"]:
        raise DataError(
            f"the field {unfit[0]!r} cannot be stored with the points; give numbers, under another name than row"
        )
    return fields, {name: each for name, each in cloud.items() if name not in (*fields, *OF_ORIGINAL_POINTS)}


def _cloud(name: str, sample: Any, windows: Windows, names: Sequence[str] | None, ignored: int) -> NamedCloud:
    fields, shared = split_fields(sample)
    if "y" not in fields or fields["y"].ndim != 1 or fields["y"].dtype.kind not in "iu":
        raise DataError("its 'y' must have a whole number for each point")
    fields["y"], digest = fields["y"].astype(np.int64), hashlib.sha256()
    check_labels(np.setdiff1d(fields["y"], [ignored]), names, "; if it marks points without a label, set ignore_index")
    for key, values in fields.items():
        digest.update(ascii((key, values.dtype, values.shape)).encode())
        digest.update(np.ascontiguousarray(values).data)
    return NamedCloud(name, prepared(digest.hexdigest(), None, windows, lambda: [Chunk(fields)]), shared)


class WindowedSplits(SplitsOfWindows):
    """Trains on windows of large clouds, and scores and predicts every point of them, as `data=lidar` does.

    Each cloud is read once, at the start. Augment with the run's transforms, which get each window.

    Args:
        train: A data set of whole clouds: dicts with `pos` (z up; float64 for survey coordinates), a label for each
            point in `y`, and any other fields.
        val: Whole clouds to pick the best checkpoint on, in the same form.
        test: Whole clouds to test on, in the same form.
        window: The edge of the square that the model sees at once, in the clouds' units.
        margin: The rim of a window that only gives context when points are scored. By default a quarter of `window`.
        window_points: A denser window is dealt at random into parts of about this many points at most.
        num_classes: How many classes there are. A model that takes `num_classes` is given it.
        class_names: The names of the classes, in the order of their numbers. They also give `num_classes`.
        ignore_index: The label of points that do not count. It must be the task's.

    Raises:
        ConfigError: A split is a stream or a dict of data sets.
        DataError: A cloud lacks finite coordinates, or a whole-number label for each point.
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        *,
        window: PositiveAmount,
        margin: NonNegativeAmount | None = None,
        window_points: Size = 200_000,
        num_classes: ClassCount | None = None,
        class_names: Sequence[str] | None = None,
        ignore_index: int = -1,
    ) -> None:
        whole = Splits(train, val, test, num_classes=num_classes, class_names=class_names)
        windows = Windows(window, window / 4 if margin is None else margin, window_points)
        clouds: dict[str, list[NamedCloud]] = {split: [] for split in whole.datasets}
        for split, dataset in whole.datasets.items():
            if is_stream(dataset) or "/" in split:
                raise ConfigError(
                    f"WindowedSplits needs one data set with indices for each split, which {split} is not."
                )
            names = files_of(dataset) or [f"{split} {index}" for index in range(len(dataset))]
            with progress(f"Preparing the windows of {split}", len(names)) as advance:
                for index, name in enumerate(names):
                    with naming_sample(split, index):
                        sample = dataset[index]
                    try:
                        clouds[split].append(_cloud(name, sample, windows, whole.class_names or None, ignore_index))
                    except DataError as error:
                        raise DataError(f"Cloud {index} of the {split} split cannot be used: {error}.") from error
                    advance(1)
        labels = np.concatenate([[0], *(each.cloud.codes for members in clouds.values() for each in members)])
        classes = numbered_classes(labels[labels != ignore_index], whole.class_names)
        super().__init__(clouds, windows, Labelling(ignore_index), classes, f"windows of {window:g}")
