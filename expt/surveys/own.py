"""Windows over the whole clouds of a user's own data sets."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt._base.validation import ClassCount, NonNegativeAmount, PositiveAmount, Size
from expt.data.progress import progress
from expt.data.samples import OF_ORIGINAL_POINTS, point_fields
from expt.data.splits import Splits, files_of, is_stream, naming_sample
from expt.datasets.folders.classes import check_labels, numbered_classes
from expt.errors import ConfigError, DataError
from expt.surveys.prepared import Chunk, prepared
from expt.surveys.splits import Labelling, NamedCloud, SplitsOfWindows
from expt.surveys.windows import Windows


def split_fields(cloud: Any) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Those with a row for each point, as they are stored by cells; and the others."""
    pos = np.asarray(cloud.get("pos", ()) if isinstance(cloud, Mapping) else (), np.float64)
    if pos.ndim != 2 or pos.shape[1] < 3 or not len(pos) or not np.isfinite(pos).all():
        raise DataError("a cloud must be a dict whose 'pos' has finite numbers of shape (points, 3 or more)")
    fields = {name: np.asarray(cloud[name]) for name in point_fields(cloud)} | {"pos": pos}
    for name in (name for name, each in fields.items() if name == "row" or each.dtype.kind not in "biuf"):
        raise DataError(
            f"the field {name!r} cannot be stored with the points; give numbers, under another name than row"
        )
    return fields, {name: each for name, each in cloud.items() if name not in (*fields, *OF_ORIGINAL_POINTS)}


def _cloud(name: str, sample: Any, windows: Windows, names: Sequence[str] | None, ignored: int) -> NamedCloud:
    fields, shared = split_fields(sample)
    if "y" not in fields or fields["y"].ndim != 1 or fields["y"].dtype.kind not in "iu":
        raise DataError("its 'y' must have a whole number for each point")
    fields["y"], digest = fields["y"].astype(np.int64), hashlib.sha256()
    check_labels(np.setdiff1d(fields["y"], [ignored]), names, "; if it marks points without a label, set ignore_index")
    for field, values in fields.items():
        digest.update(ascii((field, values.dtype, values.shape)).encode())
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
