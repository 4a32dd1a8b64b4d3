"""An experiment framework in which a run is a function of its config.

Public is what `__all__` lists, here and in the modules that it names. Everything else may change in any release.
They are named in `__init__.pyi` and imported on first use, so that commands which need no torch start quickly.
"""

import sys

import lazy_loader

if sys.platform == "win32":  # not an ImportError, whose traceback would bury the one line
    raise SystemExit("Error: expt needs POSIX signals and locks. On Windows, install and run it in WSL: wsl --install")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
