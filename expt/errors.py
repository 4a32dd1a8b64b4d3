"""Errors that are shown as one message, without a traceback, and how a failure goes to another process."""

import contextlib
import difflib
import errno
import importlib.util
import signal
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from expt._base.masking import hidden

_DISK_FAULTS = (errno.EROFS, errno.ENOSPC, errno.EDQUOT)  # which are no mistake in anyone's code


class ExptError(Exception):
    """The base class of expt's errors. The message names both the cause and the remedy.

    A command prints the message without a traceback.
    """

    exit_status = 1

    def __str__(self) -> str:
        return str(hidden(super().__str__()))


class ConfigError(ExptError):
    """The config, or an argument given from Python, is not valid. A command exits with status 2."""

    exit_status = 2


class DataError(ExptError):
    """A file or a data set cannot be used. A command exits with status 2."""

    exit_status = 2


class TrainingError(ExptError):
    """Training began but cannot go on. A command exits with status 1."""


class Interrupted(ExptError):
    """A signal stopped the run, which was saved first. The same call or command resumes it.

    A command exits with status 128 plus the signal's number.
    """

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)
        self.exit_status = 128 + signal_number

    def __str__(self) -> str:
        return str(self.args[0])


@contextlib.contextmanager
def amended(before: str, after: str = "") -> Iterator[None]:
    """Put text around the message of a DataError, such as the name of its file and a remedy."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{before}{error}{after}") from error


def suggest(name: str, valid: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the valid name nearest to `name`, or the choices when none is near."""
    choices = sorted(set(valid))
    by_lower_case = {choice.lower(): choice for choice in reversed(choices)}  # AdamW wins over adamw
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {prefix}{by_lower_case[nearest[0]]}?"
    if not choices:
        return "There is nothing to choose from."
    return f"Choose from: {', '.join(choices[:25])}{', ...' if len(choices) > 25 else ''}."


def disk_fault(error: OSError) -> ExptError:
    place = "a file" if error.filename is None else error.filename
    kind = ExptError if error.errno in (errno.ENOSPC, errno.EDQUOT) else ConfigError
    return kind(f"Cannot use {place}: {error.strerror}. Mend that, or work in a folder that can be written.")


def require(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise ConfigError(
            f"{purpose}: this needs expt's extra [{extra}]. Install it with: pip install {' '.join(missing)}"
        )


@dataclass(frozen=True)
class Failure:
    """An error as plain data, which can go to another process."""

    status: int  # to exit with
    summary: str  # for the run's record
    text: str  # for the console

    def __post_init__(self) -> None:
        vars(self).update(summary=hidden(self.summary), text=hidden(self.text))

    @classmethod
    def saying(cls, message: str, status: int = 1) -> "Failure":
        return cls(status, message, f"Error: {message}")

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe an error: by one message if its cause is known, and else by its traceback."""
        if isinstance(error, KeyboardInterrupt):
            error = Interrupted("Interrupted outside training. To go on, run the same command again.", signal.SIGINT)
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            error = disk_fault(error)
        if not isinstance(error, ExptError):
            summary, text = traceback.format_exception_only(error), traceback.format_exception(error)
            return cls(1, "".join(summary).strip(), "".join(text).rstrip())
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        return cls(error.exit_status, message, message if isinstance(error, Interrupted) else f"Error: {message}")

    @property
    def is_interruption(self) -> bool:
        return self.status > 128

    @property
    def is_refusal(self) -> bool:
        return self.status == 2

    def show(self) -> None:
        from expt._base.terminal import print_problem  # rich takes a while to import

        print_problem(self.text)

    def on_rank(self, rank: int) -> "Failure":
        if self.is_interruption or (rank == 0 and not self.text.startswith("Traceback")):
            return self
        text = f"{self.text}\nThis happened on rank {rank}."
        return Failure(self.status, f"On rank {rank}: {self.summary}", text)
