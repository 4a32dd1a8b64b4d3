"""The `ckpt` group."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from expt._base.validation import Checked, PositiveFloat, PositiveInt
from expt.ckpt.initial import InitialWeights
from expt.ckpt.pretrained.files import digest_of_file
from expt.ckpt.store import LAST, checkpoint_path
from expt.errors import ConfigError, suggest
from expt.runs.identity import RESUME_MODES


class _Unchosen(str):
    """A default, which can be told from the same text given by the user."""


USUAL_MONITOR = _Unchosen("val/acc")  # it gives way to a task's `default_monitor`


@dataclass(frozen=True)
class Checkpoints(Checked):
    """Besides this cadence, a run saves at each new best, when it is interrupted, and at its end."""

    monitor: str = USUAL_MONITOR
    _: KW_ONLY
    resume: str = "auto"
    every_steps: PositiveInt | None = None
    every_epochs: PositiveInt | None = 1
    every_minutes: PositiveFloat | None = 15
    keep: PositiveInt = 2
    milestone_epochs: PositiveInt | Sequence[PositiveInt] | None = None  # an interval, or a list
    save_frozen: bool = True
    sharded: bool = False
    init: InitialWeights = field(default_factory=InitialWeights)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (
            self.resume not in RESUME_MODES
            and not any(c in self.resume for c in "/.")
            and not Path(self.resume).exists()
        ):
            raise ConfigError(
                f"ckpt.resume={self.resume} is neither a mode nor a checkpoint. {suggest(self.resume, RESUME_MODES)}"
            )

    @property
    def continues(self) -> Path | None:
        """The checkpoint of another run that this one starts from."""
        return None if self.resume in RESUME_MODES else checkpoint_path(self.resume, (LAST,))

    def resolve_paths(self, config: dict[str, Any]) -> None:
        """Put absolute paths in the `ckpt` config, which hold from any folder and after `outputs/latest` has moved."""
        if self.continues:
            config["resume"] = str(self.continues)
        if self.init.file and not self.init.run:
            config["init"]["path"] = str(self.init.file)

    def _files(self) -> dict[str, Path]:
        files = {"ckpt.resume": self.continues, "ckpt.init.path": None if self.init.run else self.init.file}
        return {key: path for key, path in files.items() if path}

    def digests(self) -> dict[str, str]:
        """Of the files that the run starts from, which stand for their paths in its id."""
        return {key: digest_of_file(path) for key, path in self._files().items() if path.is_file()}

    def check_files(self) -> None:
        for key, path in self._files().items():
            if not path.is_file():
                raise ConfigError(f"{key} names {path}, which does not exist. Give a checkpoint file or a run folder.")

    def is_milestone(self, epoch: int) -> bool:
        if isinstance(self.milestone_epochs, int):
            return epoch % self.milestone_epochs == 0
        return epoch in (self.milestone_epochs or ())
