"""How a command ends: one message for a known cause, a traceback for the rest."""

import contextlib
import time
from collections.abc import Iterator

from expt.errors import ExptError, Failure, disk_fault


@contextlib.contextmanager
def exit_on_error(speaks: bool = True) -> Iterator[None]:
    """Show a known error as one message, and exit. Of several ranks that find the same mistake, one `speaks`."""
    try:
        yield
    except (ExptError, KeyboardInterrupt, OSError) as error:
        failure = Failure.of(disk_fault(error) if isinstance(error, PermissionError) and error.errno else error)
        if speaks:
            failure.show()
        else:
            time.sleep(2)  # launchers end the one that speaks as soon as another exits
        raise SystemExit(failure.status) from None


@contextlib.contextmanager
def exit_on_any_error() -> Iterator[None]:
    """Also show the traceback of the user's code, without the secrets that Python's own would quote."""
    try:
        with exit_on_error():
            yield
    except Exception as error:  # noqa: BLE001
        (failure := Failure.of(error)).show()
        raise SystemExit(failure.status) from None
