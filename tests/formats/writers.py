"""Writes one cloud or mesh in each format, as the format's specification has it."""

import io
import struct
from dataclasses import dataclass

import lzf
import numpy as np


@dataclass
class Scan:
    points: np.ndarray
    normals: np.ndarray
    colours: np.ndarray  # bytes
    labels: np.ndarray
    faces: list

    def rows(self, *fields, separator=" "):
        columns = [np.reshape(getattr(self, name), (len(self.points), -1)).tolist() for name in fields]
        return [separator.join(repr(value) for part in row for value in part) for row in zip(*columns, strict=True)]

    def face_rows(self):
        return [" ".join(map(str, [len(face), *face])) for face in self.faces]


def scan(seed=0, size=12, corners=()):
    """Its coordinates fit float32, so that every format holds them exactly."""
    random = np.random.RandomState(seed)
    normals = random.normal(size=(size, 3))
    return Scan(
        (random.normal(size=(size, 3)) * 10 ** random.uniform(-3, 3)).astype(np.float32).astype(float),
        (normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype(np.float32).astype(float),
        random.randint(2, 256, (size, 3)).astype(np.uint8),
        random.randint(0, 4, size),
        [random.permutation(size)[:count].tolist() for count in corners],
    )


def text(*lines):
    return "".join(f"{line}\n" for line in lines).encode()


ALL = ("points", "normals", "colours", "labels")
TITLES = ["x", "y", "z", "nx", "ny", "nz", "red", "green", "blue", "label"]


def off(s):
    return text("CNOFF", f"{len(s.points)} {len(s.faces)} 0", *s.rows(*ALL[:3]), *s.face_rows())


def obj(s):
    vertices = [f"v {row}" for row in s.rows("points", "colours")] + [f"vn {row}" for row in s.rows("normals")]
    faces = ["f " + " ".join(f"{i + 1}//{i + 1}" for i in face) for face in s.faces]
    return text("mtllib a.mtl", "o thing", *vertices, "s off", *faces)


def ply(s, form="ascii"):
    kinds = ["float"] * 6 + ["uchar"] * 3 + ["int"]
    header = text(
        *("ply", f"format {form} 1.0", "comment made for a test", f"element vertex {len(s.points)}"),
        *(f"property {kind} {title}" for kind, title in zip(kinds, TITLES, strict=True)),
        *(f"element face {len(s.faces)}", "property list uchar int vertex_indices", "end_header"),
    )
    if form == "ascii":
        return header + text(*s.rows(*ALL), *s.face_rows())
    order = ">" if "big" in form else "<"
    rows = zip(s.points, s.normals, s.colours, s.labels, strict=True)
    body = [struct.pack(f"{order}6f3Bi", *p, *n, *c, label) for p, n, c, label in rows]
    return header + b"".join(body + [struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in s.faces])


def stl(s, order=None):
    corners = s.points[np.array(s.faces)]
    if order:
        facets = [struct.pack(f"{order}12fH", 0, 0, 0, *each.flatten(), 0) for each in corners]
        return b"solid, though binary".ljust(80) + struct.pack(f"{order}I", len(facets)) + b"".join(facets)
    lines = []
    for each in corners.tolist():
        lines += [
            "facet normal 0 0 0",
            "outer loop",
            *(f"vertex {x} {y} {z}" for x, y, z in each),
            "endloop",
            "endfacet",
        ]
    return text("solid thing", *lines, "endsolid thing")


def pcd(s, form="ascii", height=1):
    header = text(
        *("# .PCD v0.7", "VERSION 0.7", "FIELDS x y z _ normal_x normal_y normal_z rgb label"),
        *("SIZE 4 4 4 1 4 4 4 4 4", "TYPE F F F U F F F F U", "COUNT 1 1 1 2 1 1 1 1 1"),
        *(f"WIDTH {len(s.points) // height}", f"HEIGHT {height}", f"POINTS {len(s.points)}", f"DATA {form}"),
    )
    rgb = (s.colours.astype(np.uint32) @ np.array([2**16, 2**8, 1], np.uint32)).view("<f4")
    if form == "ascii":
        rows = zip(s.rows("points"), s.rows("normals"), rgb.tolist(), s.labels, strict=True)
        return header + text(*(f"{p} 0 0 {n} {colour} {label}" for p, n, colour, label in rows))
    padding = np.zeros(len(rgb), "<u2")
    columns = [*s.points.T.astype("<f4"), padding, *s.normals.T.astype("<f4"), rgb, s.labels.astype("<u4")]
    if form == "binary":
        return header + np.rec.fromarrays(columns).tobytes()
    whole = b"".join(column.tobytes() for column in columns)
    packed = lzf.compress(whole, 2 * len(whole))
    return header + struct.pack("<II", len(packed), len(whole)) + packed


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def table(s):
    return np.column_stack([getattr(s, name) for name in ALL])


# Each file name, with its writer and the fields that it holds.
EVERY = ("normal", "colour", "label")
CLOUDS = {
    "a.off": (off, EVERY[:2]),
    "a.obj": (obj, EVERY[:2]),
    "text.ply": (ply, EVERY),
    "little.ply": (lambda s: ply(s, "binary_little_endian"), EVERY),
    "big.ply": (lambda s: ply(s, "binary_big_endian"), EVERY),
    "text.pcd": (pcd, EVERY),
    "binary.pcd": (lambda s: pcd(s, "binary"), EVERY),
    "compressed.pcd": (lambda s: pcd(s, "binary_compressed"), EVERY),
    "a.xyz": (lambda s: text(*s.rows(*ALL)), EVERY),
    "a.txt": (lambda s: text(*s.rows("points", "colours", "normals")), EVERY[:2]),
    "a.csv": (lambda s: text(",".join(TITLES), *s.rows(*ALL, separator=",")), EVERY),
    "a.pts": (lambda s: text(len(s.points), *s.rows("points", "labels", "colours")), ["colour"]),
    "a.npy": (lambda s: npy(table(s)), EVERY),
    "big.npy": (lambda s: npy(np.asfortranarray(table(s), ">f4")), EVERY),
    "records.npy": (lambda s: npy(np.rec.fromarrays(table(s).T, names=TITLES)), EVERY),
    "a.npz": (lambda s: npz(points=s.points, normals=s.normals, colors=s.colours, labels=s.labels), EVERY),
}
MESHES = {
    **{name: CLOUDS[name][0] for name in ("a.off", "a.obj", "text.ply", "little.ply", "big.ply")},
    "text.stl": stl,
    "little.stl": lambda s: stl(s, "<"),
    "big.stl": lambda s: stl(s, ">"),
    "a.npz": lambda s: npz(vertices=s.points, faces=s.faces),
}
TEXTS = ("a.off", "a.obj", "text.ply", "text.pcd", "text.stl", "a.xyz", "a.pts", "a.csv")


def written(name, s):
    return (MESHES.get(name) or CLOUDS[name][0])(s) if s.faces else CLOUDS[name][0](s)
