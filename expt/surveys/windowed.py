"""A cloud of any size through a model, window by window. What does not fit one window waits on disk."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from expt._base.files import cache_root
from expt._base.terminal import progress
from expt.errors import ConfigError
from expt.formats import limits
from expt.surveys.splits import split_fields
from expt.surveys.windows import CellWriter, Sample, Windows

Rows = NDArray[np.uint32]
_ANSWER = np.dtype([("row", "<u4"), ("label", "<u4"), ("confidence", "<f4")])


@contextlib.contextmanager
def _scratch_file() -> Iterator[BinaryIO]:
    """A file without a name, so that a kill leaves nothing. It lies in the cache, as /tmp is often in memory."""
    with _on_disk():
        cache_root().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):  # of a full disk, which has been reported
            file.close()


@contextlib.contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot keep the points in {cache_root()} while they are predicted: {error.strerror}. They take about 50 "
            "bytes each. Free some space, or set EXPT_CACHE to another folder."
        ) from error


def scores_by_windows(
    chunks: Iterable[Sample], windows: Windows, score: Callable[[Sample], Tensor], name: str
) -> Iterator[tuple[Rows, Tensor]]:
    """For each window, the rows of its core's points in the cloud, ascending, and what `score` gives for them."""
    with _scratch_file() as file:
        writer, shared = CellWriter(file, windows.cell), dict[str, Any]()
        for chunk in chunks:
            fields, shared = split_fields(chunk)
            with _on_disk():
                writer.add(fields)
        with _on_disk():
            index = writer.index()
        with progress(f"Predicting {index.counts.sum():,} points of {name}", int(index.counts.sum())) as advance:
            for planned in windows.plan(index):
                sample, rows = windows.scored(index, file, planned)
                yield rows, score(shared | sample)
                advance(len(rows))


class PointClasses:
    """The class of each point and its probability: added in any order, and then taken in the cloud's."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._block = file, limits.CHUNK_POINTS
        self._filled: dict[int, int] = {}  # of each block of rows, which has its own stretch of the file
        self._ready, self._next_block = np.empty(0, _ANSWER), 0

    def add(self, rows: Rows, logits: Tensor) -> None:
        answers = np.empty(len(rows), _ANSWER)
        answers["row"], answers["label"] = rows, logits.argmax(dim=1).numpy()
        answers["confidence"] = logits.softmax(dim=1).amax(dim=1).numpy()
        blocks, starts = np.unique(rows // self._block, return_index=True)
        with _on_disk():
            for block, part in zip(blocks.tolist(), np.split(answers, starts[1:]), strict=True):
                self._file.seek((block * self._block + (filled := self._filled.get(block, 0))) * _ANSWER.itemsize)
                self._file.write(part.tobytes())
                self._filled[block] = filled + len(part)
            self._file.flush()

    def __len__(self) -> int:
        return sum(self._filled.values())

    def take(self, count: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The classes and probabilities of the next `count` points."""
        parts = [self._ready]
        while sum(map(len, parts)) < count:
            self._file.seek(self._next_block * self._block * _ANSWER.itemsize)
            block = np.frombuffer(self._file.read(self._filled[self._next_block] * _ANSWER.itemsize), _ANSWER)
            parts.append(block[np.argsort(block["row"])])
            self._next_block += 1
        taken, self._ready = np.split(np.concatenate(parts), [count])
        return taken["label"].astype(np.int64), taken["confidence"].copy()


@contextlib.contextmanager
def gathered(scores: Iterable[tuple[Rows, Tensor]]) -> Iterator[PointClasses]:
    with _scratch_file() as file:
        classes = PointClasses(file)
        for rows, logits in scores:
            classes.add(rows, logits)
        yield classes
