"""Where a run executes, and what its ranks can do together. All of this also works in a single process."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
