"""An experiment framework in which a run is a function of its config.

Public is what `__all__` lists, here and in the modules that it names. Everything else may change in any release.
They are named in `__init__.pyi` and imported on first use, so that commands which need no torch start quickly.
"""

import sys

import lazy_loader

from expt._base import hooks as _hooks

if sys.platform == "win32":  # not an ImportError, whose traceback would bury the one line
    raise SystemExit("Error: expt needs POSIX signals and locks. On Windows, install and run it in WSL: wsl --install")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_hooks.sample_painters.add("expt.clouds.pictures:cloud_tiles")
_hooks.row_finders.add("expt.clouds.taps:finding_rows")
_hooks.onnx_translations.add("expt.ops.onnx_sampling:TRANSLATIONS")

if hasattr(sys.modules.get("__main__"), "__file__"):  # a script reads its data before it makes its Engine
    from expt.runs.watching import watch_script as _watch_script

    _watch_script(str(sys.modules["__main__"].__file__))
