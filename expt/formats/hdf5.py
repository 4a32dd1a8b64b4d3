"""HDF5 files of many labelled clouds: `data` (clouds, points, 3 or more), `label`, and perhaps `normal`."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expt.errors import DataError
from expt.formats.limits import check_count, check_ratio, check_size

HDF5_SUFFIXES = (".h5", ".hdf5")
_BEST_RATIO = 1100  # gzip reaches about 1,030


def _array(file: Any, name: str) -> NDArray[Any]:
    import h5py

    if not isinstance(file.get(name, getlink=True), h5py.HardLink) or not isinstance(file[name], h5py.Dataset):
        raise DataError(f"it has no array called {name!r}, only {', '.join(map(str, file))[:80] or 'nothing'}")
    stored = file[name]
    if stored.external or stored.is_virtual or stored.dtype.kind not in "fiu" or not stored.shape:
        raise DataError(f"{name!r} is not an array of numbers that is stored in the file itself")
    if stored.nbytes > stored.id.get_storage_size() * (_BEST_RATIO if stored.compression else 1):
        raise DataError(f"it is cut off: it does not hold the {name!r} of shape {stored.shape} that it promises")
    check_size(stored.nbytes, f"its {name!r} has")
    check_size(math.prod(stored.chunks or ()) * stored.dtype.itemsize, f"a chunk of its {name!r} has")
    check_ratio(stored.nbytes, stored.id.get_storage_size(), f"its {name!r}")
    check_count(math.prod(stored.shape[:2]))
    return np.asarray(stored[()])


def read_hdf5(content: bytes) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]:
    """The clouds, their labels and their normals."""
    import h5py

    try:
        with h5py.File(io.BytesIO(content)) as file:
            data, labels = _array(file, "data"), _array(file, "label").reshape(-1)
            normals = _array(file, "normal") if "normal" in file else None
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        raise DataError(f"it is not a whole HDF5 file of 'data' and 'label' ({error})") from error
    if data.ndim != 3 or data.shape[2] < 3 or 0 in data.shape or len(data) != len(labels):
        raise DataError(f"expected (n, points, 3) data with n labels, found {data.shape} and {len(labels)}")
    if normals is not None and normals.shape != (*data.shape[:2], 3):
        raise DataError(f"its 'normal' of shape {normals.shape} does not fit its 'data' of shape {data.shape}")
    return data, labels, normals
