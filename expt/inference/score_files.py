"""An evaluation's tables, pictures and files."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from expt._base.files import atomic_writer, short_path, write_atomically
from expt._base.tables import aligned, write_csv
from expt.errors import ConfigError
from expt.inference.sample_rows import Row
from expt.log.console import number
from expt.log.pictures import confusion_picture
from expt.log.reporter import class_labels
from expt.runs.records import to_json

SCORES_FILE = "scores.json"
FORMAT = 1


@dataclass(frozen=True)
class SplitScores:
    metrics: dict[str, float]  # named as in result.json
    samples: list[Row]
    confusion: Tensor | None
    class_names: Sequence[str]

    @property
    def classes(self) -> list[Row]:
        """A share that has nothing to divide by is None."""
        if self.confusion is None:
            return []
        counts, rows = self.confusion, []
        columns = counts.diagonal().tolist(), counts.sum(dim=1).tolist(), counts.sum(dim=0).tolist()
        for name, right, true, predicted in zip(class_labels(self.class_names, len(counts)), *columns, strict=True):
            totals = {"recall": true, "precision": predicted, "iou": true + predicted - right}
            rows.append({"class": name, "count": int(true)} | {k: right / n if n else None for k, n in totals.items()})
        return rows


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`folder` holds scores.json and, for each split, its predictions, its classes and its confusion matrix."""

    folder: Path
    splits: dict[str, SplitScores]
    facts: dict[str, Any]  # what was scored, and how

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for split in self.splits.values() for name, value in split.metrics.items()}

    def as_json(self) -> str:
        samples = {name: len(split.samples) for name, split in self.splits.items()}
        scores = {"samples": samples, "metrics": self.metrics, "folder": str(self.folder)}
        return to_json({"format": FORMAT, **self.facts, **scores}, 2)

    def __str__(self) -> str:
        parts = []
        for name, split in self.splits.items():
            if rows := [row for row in split.classes if row["iou"] is not None]:
                header = [f"{name}: class", *list(rows[0])[1:]]
                parts.append(aligned(header, ([as_cell(value) for value in row.values()] for row in rows)))
        counts = " and ".join(f"{len(split.samples):,} samples of {name}" for name, split in self.splits.items())
        scores = [f"  {name} {number(value)}" for name, value in self.metrics.items() if name.count("/") == 1]
        parts.append("\n".join([f"Scores on {counts}:", *scores, f"Files: {short_path(self.folder)}"]))
        return "\n\n".join(parts)


def as_cell(value: Any) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def _refusal(folder: Path, cause: str | None) -> ConfigError:
    return ConfigError(f"Cannot write into {folder}: {cause}. Choose a folder with --out.")


def check_writable(folder: Path) -> None:
    """Before the work is done, and without leaving an empty folder if that fails."""
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise _refusal(folder, f"{nearest} is no folder that you may write to")


def _write_rows(path: Path, rows: list[Row]) -> None:
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(header, ([row.get(name) for name in header] for row in rows), text := io.StringIO())
    write_atomically(path, text.getvalue())


def write_files(evaluation: Evaluation) -> None:
    folder = evaluation.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, split in evaluation.splits.items():
            _write_rows(folder / f"{name}-predictions.csv", split.samples)
            if split.confusion is not None:
                _write_rows(folder / f"{name}-classes.csv", split.classes)
                with atomic_writer(folder / f"{name}-confusion.png") as file:
                    names = class_labels(split.class_names, len(split.confusion))
                    confusion_picture(split.confusion.numpy(), names).save(file, "PNG")
        write_atomically(folder / SCORES_FILE, evaluation.as_json())
    except OSError as error:
        raise _refusal(folder, error.strerror) from error
