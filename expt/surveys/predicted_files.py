"""Which LAS files hold expt's own predictions. Their headers must stay as they were, so the user's state folder tells.

A file is known by its content, under any name, and no longer once someone has corrected it.
"""

import hashlib
import logging
from pathlib import Path

import platformdirs

log = logging.getLogger(__name__)


def _marks(path: Path) -> Path:
    """The folder that notes the predictions of this file's size, so that few files need to be read."""
    return platformdirs.user_state_path("expt") / "predictions" / str(path.stat().st_size)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remember_prediction(path: Path) -> None:
    try:
        (marks := _marks(path)).mkdir(parents=True, exist_ok=True)
        (marks / _digest(path)).touch()
    except OSError as error:
        log.warning("Cannot note %s as a prediction (%s), so replacing it will need --overwrite.", path, error.strerror)


def is_prediction(path: Path) -> bool:
    try:
        return path.is_file() and (marks := _marks(path)).is_dir() and (marks / _digest(path)).exists()
    except OSError:  # what cannot be read is not known
        return False
