"""Which LAS files hold expt's own predictions. Their headers must stay as they were, so the user's state folder tells.

A file is known by its content, under any name, and no longer once someone has corrected it.
"""

import hashlib
import logging
from pathlib import Path

import platformdirs

log = logging.getLogger(__name__)


def _marks(path: Path) -> Path:
    """By size, so that few files need to be read."""
    return platformdirs.user_state_path("expt") / "predictions" / str(path.stat().st_size)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remember_prediction(path: Path) -> None:
    try:
        (marks := _marks(path)).mkdir(parents=True, exist_ok=True)
        (marks / digest_of(path)).touch()
    except OSError as error:
        log.warning("Cannot note %s as a prediction (%s), so replacing it will need --overwrite.", path, error.strerror)


def is_prediction(path: Path) -> bool:
    try:
        return path.is_file() and (marks := _marks(path)).is_dir() and (marks / digest_of(path)).exists()
    except OSError:  # what cannot be read is not known
        return False
