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
    """When a run saves, which checkpoints it keeps, and where it starts from. These are the `ckpt` keys.

    Besides the intervals given here, a run saves at each new best score, when it is interrupted, and at its end.

    Args:
        monitor: The validation score that picks `best.pt`, such as `val/loss`. Unless you give one, a built-in task's
            own choice is taken, such as `val/mae` for regression.
        resume: `auto` resumes the run if it has a checkpoint. `never` starts afresh. `always` resumes even if your code
            has changed. The path of another run or checkpoint continues that as a new run.
        every_steps: Save every so many steps. None switches this off.
        every_epochs: Save every so many epochs. None switches this off.
        every_minutes: Save every so many minutes. None switches this off.
        keep: How many of the latest `step-N.pt` files to keep, beside `best.pt` and the milestones.
        milestone_epochs: The epochs whose checkpoints are kept for good: an interval, or a list.
        save_frozen: False leaves out of the checkpoints those frozen weights that building the model gives again.
        sharded: Whether each rank saves its own part of a checkpoint. A finished run has whole files all the same.
        init: The weights that a new run starts from.

    Raises:
        ConfigError: `resume` is neither a mode nor a path.
    """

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
        """The digests of the files that the run starts from, which stand for their paths in its id."""
        return {key: digest_of_file(path) for key, path in self._files().items() if path.is_file()}

    def check_files(self) -> None:
        for key, path in self._files().items():
            if not path.is_file():
                raise ConfigError(f"{key} names {path}, which does not exist. Give a checkpoint file or a run folder.")

    def is_milestone(self, epoch: int) -> bool:
        if isinstance(self.milestone_epochs, int):
            return epoch % self.milestone_epochs == 0
        return epoch in (self.milestone_epochs or ())
