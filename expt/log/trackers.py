"""What shows a run's values elsewhere, such as TensorBoard. None of it can end a run."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from PIL.Image import Image

from expt.log.media import Media

log = logging.getLogger(__name__)


class Tracker(Protocol):
    def write(self, step: int, values: Mapping[str, float], pictures: Mapping[str, Image]) -> None: ...

    def write_media(self, step: int, name: str, media: Media) -> None: ...

    def mark_end_of_training(self, step: int) -> None:
        """What follows shares the last step's number, but is written again by a resume."""

    def flush_to_disk(self) -> None: ...

    def close(self, finished: bool) -> None: ...


class Trackers:
    """One that raises is named and dropped for the rest of this attempt."""

    def __init__(self) -> None:
        self._trackers: dict[str, Tracker] = {}
        self._waiting: list[Callable[[Tracker], object]] | None = []  # until the trackers are open

    def __bool__(self) -> bool:
        return bool(self._trackers)

    def _try(self, name: str, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:  # noqa: BLE001
            self._trackers.pop(name, None)
            log.warning("%s failed: %r. The run goes on without it; metrics.jsonl has every value.", name, error)

    def open(self, name: str, make: Callable[[], Tracker]) -> None:
        self._try(name, lambda: self._trackers.update({name: make()}))

    def release(self) -> None:
        waiting, self._waiting = self._waiting, None
        for action in waiting or ():
            self.each(action)

    def each(self, action: Callable[[Tracker], object]) -> None:
        if self._waiting is not None:
            self._waiting.append(action)
        for name, tracker in list(self._trackers.items()):
            self._try(name, action, tracker)
