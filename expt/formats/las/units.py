"""The units of a LAS file's coordinates, from either kind of CRS record."""

import struct

import pyproj

from expt.errors import DataError
from expt.formats.las.layout import Layout

Units = tuple[float, float]  # in metres: along the ground, and of heights
_WKT, _GEO_KEYS, _PREFERS_WKT = (b"LASF_Projection", 2112), (b"LASF_Projection", 34735), 0x10
# GeoTIFF's keys (OGC 19-008r4).
_MODEL, _PROJECTED_CRS, _PROJECTED_UNITS, _VERTICAL_CRS, _VERTICAL_UNITS = 1024, 3072, 3076, 4096, 4099
_GEOGRAPHIC, _GEOCENTRIC = 2, 3
_ANGLES, _FROM_CENTRE = -1.0, -2.0  # in place of a length


def _of_crs(definition: str | int | None) -> tuple[float | None, float | None]:
    """A definition that PROJ does not know tells nothing."""
    try:
        crs = pyproj.CRS.from_epsg(definition) if isinstance(definition, int) else pyproj.CRS.from_wkt(definition or "")
    except pyproj.exceptions.CRSError:
        return None, None
    lengths = {axis.direction in ("up", "down"): axis.unit_conversion_factor for axis in crs.axis_info}
    return _FROM_CENTRE if crs.is_geocentric else _ANGLES if crs.is_geographic else lengths.get(False), lengths.get(
        True
    )


def _of_keys(content: bytes) -> tuple[float | None, float | None]:
    """A key for the units goes before the CRS's own: files in feet often name the CRS in metres."""
    entries = struct.iter_unpack("<4H", content[8 : len(content) // 8 * 8])
    keys = {key: value for key, place, _, value in entries if place == 0}
    lengths = {int(unit.code): unit.conv_factor for unit in pyproj.database.get_units_map("EPSG", "linear").values()}
    along = lengths.get(keys.get(_PROJECTED_UNITS, 0)) or _of_crs(keys.get(_PROJECTED_CRS))[0]
    up = lengths.get(keys.get(_VERTICAL_UNITS, 0)) or _of_crs(keys.get(_VERTICAL_CRS))[1]
    return along or {_GEOGRAPHIC: _ANGLES, _GEOCENTRIC: _FROM_CENTRE}.get(keys.get(_MODEL, 0)), up


def stated_units(layout: Layout) -> Units | None:
    """Heights that have no unit of their own have that of the ground."""
    found = [_of_keys(content) for content in layout.contents(_GEO_KEYS)]
    texts = [_of_crs(content.partition(b"\0")[0].decode(errors="replace")) for content in layout.contents(_WKT)]
    found = texts + found if layout.header["encoding"] & _PREFERS_WKT else found + texts
    along, up = (next((each[axis] for each in found if each[axis]), None) for axis in (0, 1))
    if along == _ANGLES and max(map(abs, (*layout.lowest[:2], *layout.highest[:2]))) > 360:
        return None  # these are no degrees: the file names only the datum
    if along in (_ANGLES, _FROM_CENTRE):
        kind = "degrees of longitude and latitude" if along == _ANGLES else "measured from the earth's centre"
        raise DataError(
            f"its coordinates are {kind}; project it first, such as to UTM with PDAL's filters.reprojection"
        )
    return None if along is None else (along, up or along)
