"""Weights & Biases: one W&B run for each expt run, however often it is resumed."""

import hashlib
import html
import importlib.util
import queue
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from PIL.Image import Image

from expt._base.masking import hidden_arguments
from expt._base.validation import Checked
from expt.errors import ConfigError
from expt.log.media import Media, picture_of
from expt.runs.folder import RunFolder
from expt.runs.identity import RunSpec
from expt.runs.records import Status

_SECONDS_TO_CONNECT, _SECONDS_TO_FINISH = 30, 120
_SECONDS_TO_STOP = 8  # a requeue may be waiting
_EXIT_CODES = {"failed": 1, "interrupted": 255}  # as W&B's own hooks report an exception and Ctrl-C


@dataclass(frozen=True, kw_only=True)
class WandB(Checked):
    """Settings for logging to Weights & Biases, which `Log` takes. These are the `log.wandb` keys.

    Args:
        project: The W&B project.
        entity: The user or team that owns it. None leaves that to W&B.
        group: The W&B group. By default, runs that differ only in their seed share one.
        tags: Tags for the W&B run.
        mode: `online` or `offline`. By default as `WANDB_MODE` says.

    Raises:
        ConfigError: The package `wandb` is not installed.
    """

    project: str = "expt"
    entity: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    mode: Literal["online", "offline"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if importlib.util.find_spec("wandb") is None:
            raise ConfigError("log=wandb needs the wandb package. Run `pip install wandb`.")


def _init(wandb: Any, **arguments: Any) -> Any:
    """Call `wandb.init`, which records `sys.argv`, with no secret there."""
    typed, sys.argv = sys.argv, hidden_arguments(sys.argv)
    try:
        return wandb.init(**arguments)
    finally:
        sys.argv = typed


class WandBRun:
    def __init__(self, settings: WandB, run: RunFolder) -> None:
        import wandb

        config = run.spec.config
        # Starting afresh gives a new first attempt, and so a new W&B run.
        attempt = hashlib.sha256(repr(run.record.attempts[0].started).encode()).hexdigest()[:6]
        self._wandb: Any = wandb
        self._run = _init(
            wandb,
            project=settings.project,
            entity=settings.entity,
            group=settings.group or RunSpec(config | {"seed": None}, outside_id=run.spec.outside_id).id,
            tags=list(settings.tags),
            mode=settings.mode,
            id=f"{run.spec.id}-{attempt}",
            name=run.path.name,
            resume="allow",
            reinit="create_new",
            dir=run.path,
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True, init_timeout=_SECONDS_TO_CONNECT),
        )
        self._is_final, self._first_step = False, self._run.step
        # W&B's client can block without limit, so a thread talks to it.
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="expt-wandb", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        try:
            for call in iter(self._calls.get, None):
                call()
        except Exception as error:  # noqa: BLE001 (raised again in the run's thread)
            self._error = error

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def write(self, step: int, values: Mapping[str, float], pictures: Mapping[str, Image]) -> None:
        images = {name: self._wandb.Image(picture) for name, picture in pictures.items()}
        self._log(step, {**values, **images}, commit=True)

    def write_media(self, step: int, name: str, media: Media) -> None:
        if "pixels" in media:
            value = self._wandb.Image(picture_of(media))
        elif "text" in media:
            value = self._wandb.Html(f"<pre>{html.escape(media['text'])}</pre>")
        else:
            value = self._wandb.Histogram(np_histogram=(media["counts"], media["edges"]))
        self._log(step, {name: value}, commit=False)

    def _log(self, step: int, row: dict[str, Any], commit: bool) -> None:
        self._raise_if_failed()
        if self._is_final:  # W&B has closed the last step
            self._calls.put(lambda: self._run.summary.update(row))
        elif step >= self._first_step:  # it has the steps that a resume repeats, with the same values
            self._calls.put(lambda: self._run.log(row, step=step, commit=commit))

    def mark_end_of_training(self, step: int) -> None:
        self._is_final = True

    def flush_to_disk(self) -> None:
        """Do nothing, as W&B's own process flushes."""

    def close(self, status: Status) -> None:
        self._calls.put(lambda: self._run.finish(exit_code=_EXIT_CODES.get(status, 0)))
        # A forked job never reaches the exit handler that would end W&B's process.
        self._calls.put(lambda: None if self._wandb.run else self._wandb.teardown())
        self._calls.put(None)
        self._thread.join(seconds := _SECONDS_TO_STOP if status == "interrupted" else _SECONDS_TO_FINISH)
        self._raise_if_failed()
        if self._thread.is_alive():
            raise TimeoutError(f"it has not finished in {seconds} seconds; `wandb sync` can send the rest")
