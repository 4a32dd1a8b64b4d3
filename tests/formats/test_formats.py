"""Every format of clouds and meshes."""

import contextlib
import gzip
import io
import pickle
import re
import struct
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import trimesh
from hypothesis import given, settings, strategies as st

import expt
from expt.datasets.sample_readers import CloudReader
from expt.formats import geometry, limits, read_shape
from expt.formats.arrays import read_hdf5
from expt.formats.text import read_labels, read_names
from tests.formats import writers
from tests.formats.writers import CLOUDS, MESHES, TEXTS, scan, text, written

SEEDED = settings(derandomize=True, max_examples=25, deadline=None, database=None)
SEEDS = st.integers(0, 2**31)
MESH = scan(size=6, corners=[3, 3, 3])


def assert_holds(shape, s, fields):
    expected = {"normal": s.normals, "colour": s.colours / 255, "label": s.labels}
    np.testing.assert_array_equal(shape.vertices, s.points)
    assert shape.fields.keys() == set(fields)
    for name in fields:
        np.testing.assert_array_equal(shape.fields[name], expected[name])


@pytest.mark.parametrize("name", CLOUDS)
@SEEDED
@given(SEEDS, st.integers(2, 40))  # one point does not show what its columns are
def test_any_cloud_comes_back_with_its_fields(name, seed, size):
    s, (write, fields) = scan(seed, size), CLOUDS[name]
    shape = read_shape(name.upper(), write(s))
    assert_holds(shape, s, fields)
    assert shape.triangles is None


@pytest.mark.parametrize("name", MESHES)
@SEEDED
@given(SEEDS, st.lists(st.integers(3, 6), min_size=1, max_size=9))
def test_any_mesh_gives_the_same_sample_in_every_format(name, seed, corners):
    s = scan(seed, corners=[3] * len(corners) if name.endswith(("stl", "npz")) else corners)
    samples = [CloudReader(50).parse(each, written(each, s)).sample for each in (name, "a.off")]
    np.testing.assert_array_equal(samples[0]["pos"], samples[1]["pos"])


@pytest.mark.parametrize(
    ("suffix", "form", "arguments"),
    [("ply", "ply", {}), ("ply", "ply", {"encoding": "ascii"}), ("stl", "stl", {}), ("stl", "stl_ascii", {})]
    + [(suffix, suffix, {}) for suffix in ("obj", "off")],
)
def test_files_that_trimesh_writes(suffix, form, arguments):
    mesh = trimesh.creation.torus(2, 0.5, major_sections=7, minor_sections=5)
    mesh.visual.vertex_colors = colours = np.random.RandomState(0).randint(0, 256, (len(mesh.vertices), 3), np.uint8)
    content = mesh.export(file_type=form, **arguments)
    shape = read_shape(f"a.{suffix}", content.encode() if isinstance(content, str) else content)
    np.testing.assert_allclose(shape.vertices[shape.triangles], mesh.triangles, atol=1e-6)
    if suffix in ("ply", "obj"):
        np.testing.assert_allclose(shape.fields["colour"], colours / 255, atol=1e-6)


@pytest.mark.slow
def test_the_real_pcd_files(real_data):
    paths = sorted(real_data.glob("formats/pcd/*.pcd"))
    assert len(paths) == 9
    for path in paths:
        expected = np.frombuffer(path.read_bytes().partition(b"DATA binary\n")[2], "<f4").reshape(-1, 3)
        np.testing.assert_array_equal(CloudReader().read(path).points, expected)


HABITS = {
    "crlf and bom": lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda t: t.replace("\n", "\r").encode(),
    "utf-16": lambda t: t.encode("utf-16"),
    "comments": lambda t: ("# café\n\n" + t.replace("\n", "  \n\n# note\n")).encode("latin-1"),
    "tabs": lambda t: t.replace(" ", "\t").rstrip().encode(),
    "decimal commas": lambda t: t.replace(",", ";").replace(".", ",").encode(),
    "upper case": lambda t: t.upper().encode() if "CNOFF" not in t else t.replace("e", "E").encode(),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", TEXTS)
def test_text_as_people_save_it(name, habit):
    clean = written(name, MESH)
    expected, found = read_shape(name, clean), read_shape(name, HABITS[habit](clean.decode()))
    np.testing.assert_equal(vars(found), vars(expected))


@pytest.mark.parametrize("first_byte", [10, 13, 32])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_binary_data_may_begin_like_a_line_end(ending, first_byte):
    header = b"ply;format binary_little_endian 1.0;element vertex 1;" + b"property uchar %c;" * 3 % tuple(b"xyz")
    content = (header + b"end_header;").replace(b";", ending) + bytes([first_byte, 10, 13])
    assert read_shape("a.ply", content).vertices.tolist() == [[first_byte, 10, 13]]


def test_obj_counts_back_continues_lines_and_passes_over_the_rest():
    content = (
        "v 0 0 0\nv 1 0 0 1\nv 0 1 \\\n 0\nvt 0 0\nvn 0 0 1\nl 1 2\nf -3/1/1 -2/1/1 -1/1/1\nv 0 0 2\nf 1/1 2/1 -1/1"
    )
    shape = read_shape("a.obj", content.encode())
    assert (shape.triangles.tolist(), shape.vertices[2].tolist()) == ([[0, 1, 2], [0, 1, 3]], [0, 1, 0])
    assert not shape.fields


@pytest.mark.parametrize("height", [1, 3])
@pytest.mark.parametrize("form", ["ascii", "binary", "binary_compressed"])
def test_a_scans_empty_points_are_left_out(form, height):
    s = scan()
    s.points[4] = s.normals[4] = np.nan
    shape = read_shape("a.pcd", writers.pcd(s, form, height=height))
    np.testing.assert_array_equal(shape.fields["normal"], np.delete(s.normals, 4, axis=0))
    assert "1 empty pixel" in shape.remark


def packed_colours(*words, kind="F"):
    header = "FIELDS x y z rgb", "SIZE 4 4 4 4", f"TYPE F F F {kind}", f"POINTS {len(words)}", "DATA ascii"
    shape = read_shape("a.pcd", text(*header, *(f"{at} 0 0 {word}" for at, word in enumerate(words))))
    colours = shape.fields["colour"]
    return str(colours) if isinstance(colours, expt.DataError) else (colours * 255).round().tolist()


def test_a_packed_colour_in_text_is_a_floats_bits_unless_it_is_written_as_a_whole_number():
    assert packed_colours("4194304.0") == [[128, 0, 0]]  # 0x4A800000
    assert packed_colours("4194304", kind="U") == [[64, 0, 0]]
    assert packed_colours(0xFF102030, 0xFF405060) == [[16, 32, 48], [64, 80, 96]]
    assert packed_colours(0xC02030) == [[192, 32, 48]]
    assert "[128, 0, 0] as a float, and [64, 0, 0] as a whole number" in packed_colours("4194304")
    assert "save it as binary" in packed_colours("0.000000")


def test_a_pixel_without_depth_is_empty_but_a_tables_missing_height_is_a_mistake():
    rows = "0 0 nan", "1 0 1", "0 1 1"
    assert len(read_shape("a.pcd", text("FIELDS x y z", "POINTS 3", "DATA ascii", *rows)).vertices) == 2
    assert len(read_shape("a.xyz", text("nan nan nan", *rows[1:])).vertices) == 2
    with pytest.raises(expt.DataError, match="line 1: a coordinate is not a finite"):
        read_shape("a.xyz", text(*rows))


@pytest.mark.parametrize("name", ["text.ply", "little.ply"])
def test_a_ply_header_may_hold_prose_but_no_mistyped_line(name):
    clean = written(name, MESH)
    found = read_shape(name, clean.replace(b"comment made", b"Created by a scanner,"))
    np.testing.assert_equal(vars(found), vars(read_shape(name, clean)))
    with pytest.raises(expt.DataError, match="line 5: expected a line of a PLY header"):
        read_shape(name, clean.replace(b"property float x", b"proprety float x"))


@pytest.mark.parametrize("name", ["a.off", "text.ply"])
@SEEDED
@given(SEEDS, st.lists(st.integers(3, 6), min_size=1, max_size=9), st.integers(1, 12))
def test_faces_may_be_wrapped_anywhere(name, seed, corners, width):
    s = scan(seed, corners=corners)
    clean, words = written(name, s), " ".join(s.face_rows()).split()
    lines = (" ".join(words[at : at + width]) for at in range(0, len(words), width))
    wrapped = clean.removesuffix(text(*s.face_rows())) + text(*lines)
    np.testing.assert_array_equal(read_shape(name, wrapped).triangles, read_shape(name, clean).triangles)


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian"])
def test_a_list_on_each_vertex_shifts_no_column(form):
    properties = "float x", "list uchar int seen_from", "float y", "float z"
    header = text("ply", f"format {form} 1.0", "element vertex 2", *(f"property {p}" for p in properties), "end_header")
    binary = struct.pack("<fB2i2ffB2f", 1, 2, 8, 9, 2, 3, 4, 0, 5, 6)
    shape = read_shape("a.ply", header + (text("1 2 8 9 2 3", "4 0 5 6") if form == "ascii" else binary))
    assert shape.vertices.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("name", ["a.off", "a.obj", "a.ply", "a.stl", "a.pcd", "a.csv", "a.npy", "a.npz"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (text("version https://git-lfs.example/spec/v1", "oid sha256:4d7a", "size 12345"), "git lfs pull"),
        (b"<!DOCTYPE html>\n<html>Sign in</html>", "a web page"),
        (gzip.compress(written("a.xyz", scan()), mtime=0), "packed by gzip"),
        (pickle.dumps(MESH.points), "a pickle"),
    ],
    ids=["lfs", "html", "gzip", "pickle"],
)
def test_a_file_that_is_something_else_is_called_that(name, content, cause):
    with pytest.raises(expt.DataError, match=cause):
        read_shape(name, content)


@pytest.mark.parametrize("name", sorted({*CLOUDS, *MESHES} - {"text.pcd", "binary.pcd", "compressed.pcd"}))
def test_a_coordinate_that_is_not_finite_is_placed(name):
    s = scan(size=3, corners=[3])
    s.points[1, 2] = np.inf
    with pytest.raises(expt.DataError, match=r"(line|point) \d+: a coordinate is not a finite") as error:
        read_shape(name, content := written(name, s))
    if name in TEXTS:
        assert b"inf" in content.splitlines()[int(re.search(r"\d+", str(error.value))[0]) - 1]


@pytest.mark.parametrize("name", sorted({*CLOUDS, *MESHES} - {"a.obj", "a.xyz", "a.txt", "a.csv"}))
def test_a_file_that_counts_its_content_is_refused_wherever_it_is_cut(name):
    content = written(name, MESH)
    end = content.rstrip().rindex(b"\n") if name in TEXTS else len(content)  # a last number may lose digits unseen
    for length in range(0, end, 3):
        with pytest.raises(expt.DataError):
            read_shape(name, content[:length])


def claiming_npy(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(64)


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def claiming_lzf(points):
    header = text("FIELDS x y z", "SIZE 4 4 4", "TYPE F F F", f"POINTS {points}", "DATA binary_compressed")
    return header + struct.pack("<II", 8, 12 * points) + bytes(8)


BOASTS = [
    *((name, written(name, MESH).replace(b"vertex 6", b"vertex 99999999999")) for name in ("text.ply", "big.ply")),
    *((name, written(name, MESH).replace(b"face 3", b"face 99999999999")) for name in ("text.ply", "big.ply")),
    *((name, written(name, MESH).replace(b"POINTS 6", b"POINTS 99999999999")) for name in CLOUDS if "pcd" in name),
    ("a.pcd", written("binary.pcd", MESH).replace(b"1 2 1", b"1 99999999999 1")),
    ("a.pcd", claiming_lzf(10**8)),
    ("a.stl", bytes(80) + struct.pack("<I", 2**31) + bytes(50)),
    ("a.pts", b"99999999999\n1 2 3\n"),
    ("a.npy", claiming_npy((10**8, 3))),
    ("a.npz", zipped("points.npy", claiming_npy((10**7, 3)))),
]


@contextlib.contextmanager
def refused_in_little_memory(cause):
    tracemalloc.start()
    try:
        with pytest.raises(expt.DataError, match=cause):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "content"), BOASTS, ids=[name for name, _ in BOASTS])
def test_a_header_that_claims_too_much_takes_no_memory(name, content):
    with refused_in_little_memory("cut off|promises"):
        read_shape(name, content)


def test_input_past_the_limit_takes_no_memory(monkeypatch, tmp_path):
    with (tmp_path / "huge.xyz").open("wb") as file:
        file.truncate(limits.MOST_BYTES + 1)
    with refused_in_little_memory(r"huge\.xyz: it has 2,147,483,649 bytes, more than the limit"):
        CloudReader().read(tmp_path / "huge.xyz")
    content = writers.npz(points=np.zeros((10**6, 3)))
    monkeypatch.setattr(limits, "MOST_BYTES", 10**6)
    with refused_in_little_memory("more than the limit"):
        read_shape("a.npz", content)


def test_an_archive_that_unpacks_to_far_more_than_it_holds_takes_no_memory(monkeypatch):
    content = writers.npz(points=np.zeros((10**6, 3)))
    monkeypatch.setattr(limits, "ANY_RATIO_BYTES", 10**6)
    with refused_in_little_memory("200 times as many; if that is real data, store it uncompressed"):
        read_shape("a.npz", content)


def hdf5(fill):
    with h5py.File(file := io.BytesIO(), "w") as content:
        content["label"] = np.zeros(2, int)
        fill(content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("fill", "cause"),
    [
        (lambda f: f.create_dataset("data", (2, 10**7, 3), "f4", chunks=True), "does not hold"),
        (lambda f: f.create_dataset("data", (2, 4, 3), "f4", external=[("other", 0, 96)]), "in the file itself"),
        (lambda f: f.__setitem__("data", h5py.ExternalLink("other.h5", "data")), "no array called 'data'"),
        (lambda f: f.__setitem__("data", np.zeros((3, 4, 3))), "with n labels"),
    ],
)
def test_bad_hdf5(fill, cause):
    content = hdf5(fill)
    with refused_in_little_memory(cause):
        read_hdf5(content)


def test_the_array_called_points_is_taken_whatever_lies_beside_it():
    shape = read_shape("a.npz", writers.npz(data=MESH.normals, points=MESH.points))
    np.testing.assert_array_equal(shape.vertices, MESH.points)


class Explodes:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_nothing_is_unpickled():
    objects = np.array([[Explodes()] * 3])
    assert len(read_shape("a.npz", writers.npz(points=MESH.points, notes=objects)).vertices) == 6
    for name, content in {"a.npz": writers.npz(points=objects), "a.npy": writers.npy(objects)}.items():
        with pytest.raises(expt.DataError, match="found object"):
            read_shape(name, content)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\n\nf 1 2 4", "line 5: a face names a vertex outside 1 to 3"),
        ("a.obj", b"v 0 0 0\nv 1 0 0\nf 1 2", "line 3: expected a face"),
        ("a.obj", b"o nothing", "no vertices"),
        ("a.ply", writers.ply(MESH).replace(b"float x", b"real x"), "line 5: expected a line of a PLY header"),
        ("a.ply", writers.ply(MESH).replace(b"face 3", b"face 2"), "line 26: there are more lines"),
        ("a.ply", written("big.ply", MESH).replace(b"face 3", b"face 2"), "13 bytes more"),
        ("a.stl", writers.stl(MESH).replace(b"vertex", b"#", 1), "line 5: a facet needs exactly three"),
        ("a.npz", writers.npz(a=MESH.points, b=MESH.points), "not clear which array"),
        ("a.csv", b"x,y,z\n1,5,2,5,3,5", "line 2: its 6 column.s. do not fit the header"),
        ("a.csv", b"x,y,z,x\n1,2,3,4", "line 2: .* do not fit the header"),
        ("a.e57", b"ASTM", "does not end in one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(name, content, cause):
    with pytest.raises(expt.DataError, match=cause):
        read_shape(name, content)


JUNK = st.binary(max_size=4) | st.text('0123456789 .,;-/e"#\n\\', max_size=4).map(str.encode)
EDITS = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 4), JUNK), min_size=1, max_size=3)


def mangled(content, edits):
    for place, length, junk in edits:
        place %= len(content) + 1
        content = content[:place] + junk + content[place + length :]
    return content


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", sorted({*CLOUDS, *MESHES}))
@settings(SEEDED, max_examples=120)
@given(EDITS)
def test_a_mangled_file_gives_a_sound_sample_or_a_message(name, edits):
    with contextlib.suppress(expt.DataError):
        sample = CloudReader(8, "auto").parse(name, mangled(written(name, MESH), edits)).sample
        assert all(values.shape == (8, 3) and np.isfinite(values).all() for values in sample.values())


@settings(SEEDED, max_examples=120)
@given(st.lists(st.tuples(st.integers(0, 2500), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3))
def test_mangled_hdf5_gives_arrays_or_a_message(edits):
    content = hdf5(lambda file: file.__setitem__("data", np.ones((2, 4, 3))))
    with contextlib.suppress(expt.DataError):
        data, labels, _ = read_hdf5(mangled(content, [(place, len(junk), junk) for place, junk in edits]))
        assert len(data) == len(labels)


@SEEDED
@given(st.lists(st.integers(-1, 300), min_size=1), st.sampled_from(sorted(HABITS)), st.booleans(), EDITS)
def test_label_files(labels, habit, has_header, edits):
    content = text(*["label"] * has_header, *labels)
    assert read_labels(HABITS[habit](content.decode())).tolist() == labels
    with contextlib.suppress(expt.DataError):
        assert read_labels(mangled(content, edits)).dtype == np.int64


@pytest.mark.parametrize("habit", ["crlf and bom", "cr", "utf-16"])
def test_class_lists(habit):
    assert read_names(HABITS[habit]("tête de lit\nbeam #2\n")) == ["tête de lit", "beam #2"]


@pytest.mark.parametrize(
    "content",
    [
        "class\n0,floor\n1,low wall",
        "colour,name,id\nred,floor,0.0\nblue,low wall,1.0",
        "id name\n0 floor\n1 low wall",
        "name;id\nlow wall;1\nfloor;0",
        "0. floor\n1. low wall",
        "names:\n  0: 'floor'\n  1: low wall",
        "name id\nfloor 0\nlow wall 1",
        "id,name\n0,floor\n1,low wall",
        "1: low wall\n0: floor",
        'sep=,\n"floor"\n""\n"low wall"',
        "floor;\nlow wall;",
    ],
)
def test_class_lists_from_a_spreadsheet(content):
    assert read_names(content.encode()) == ["floor", "low wall"]


@pytest.mark.parametrize("names", [["1 star", "2 stars"], ["1:100", "1:50"], ["tench, Tinca", "shark, white"]])
def test_a_class_name_may_hold_numbers_and_commas(names):
    assert read_names(text(*names)) == names


@pytest.mark.parametrize(
    ("content", "cause"),
    [("1,floor\n2,wall", "not from 0"), ("name,id\nfloor,0", "a table"), ("0,floor,red\n1,wall,blue", "a table")],
)
def test_class_lists_that_would_shift_the_names(content, cause):
    with pytest.raises(expt.DataError, match=cause):
        read_names(content.encode())


@pytest.mark.parametrize("name", ["a.off", "a.obj", "text.ply", "text.stl", "text.pcd", "a.xyz", "a.npy"])
@pytest.mark.parametrize(("scale", "offset"), [(1, (5e5, 5e6, 300)), (1e-200, 0), (1e200, 0)])
def test_any_scale_or_offset_keeps_the_shape(name, scale, offset):
    s = scan(size=20, corners=[3] * 5)
    s.points /= np.abs(s.points).max()
    expected = CloudReader(64).parse(name, written(name, s)).sample["pos"]
    s.points = s.points * scale + offset
    np.testing.assert_allclose(CloudReader(64).parse(name, written(name, s)).sample["pos"], expected, atol=1e-6)


def test_a_small_cloud_is_repeated_and_a_large_one_thinned_with_its_fields():
    s = scan(size=5)
    small, large = (CloudReader(count, "auto").parse("a.ply", writers.ply(s)).sample for count in (12, 3))
    np.testing.assert_allclose(small["colour"] * 255, s.colours[np.arange(12) % 5], atol=1e-4)
    rows = [np.abs(s.colours - 255 * colour).sum(axis=1).argmin() for colour in large["colour"]]
    assert len(set(rows)) == 3
    np.testing.assert_allclose(large["pos"], geometry.to_unit_sphere(s.points[rows]))
    np.testing.assert_allclose(large["normal"], s.normals[rows], atol=1e-6)


@pytest.mark.parametrize("count", [50, None])
@pytest.mark.parametrize("up", "xyz")
def test_a_meshs_normals_come_from_its_faces_and_turn_with_it(up, count):
    floor = np.roll([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]], "zxy".index(up), axis=1)
    sample = CloudReader(count, ["normal"], up=up).parse("a.npz", writers.npz(vertices=floor, faces=[[0, 1, 2]])).sample
    assert (sample["normal"] == [0, 0, 1]).all()
    assert (sample["pos"][:, 2] == 0).all()


def test_a_spoiled_or_missing_feature_matters_only_when_it_is_asked_for():
    s = scan()
    s.normals[:] = np.nan
    assert CloudReader(4, "auto").parse("a.ply", writers.ply(s)).sample.keys() == {"pos", "colour"}
    with pytest.raises(expt.DataError, match="no point's normal is a finite"):
        CloudReader(4, ["normal"]).parse("a.ply", writers.ply(s))
    with pytest.raises(expt.DataError, match="no colours"):
        CloudReader(4, ["colour"]).parse("a.xyz", text(*s.rows("points")))


def test_columns_without_a_header_can_be_named():
    s, columns = scan(), ["label", "_", "_", "_", "x", "y", "z", "r", "g", "b"]
    fields = "labels", "normals", "points", "colours"
    assert_holds(read_shape("a.txt", text(*s.rows(*fields)), columns), s, ["label", "colour"])
    assert_holds(read_shape("a.txt", text(*s.rows(*fields[1:])), columns), s, ["colour"])
    with pytest.raises(expt.DataError, match=r"3 columns, but data\.columns names 10"):
        read_shape("a.txt", text(*s.rows("points")), columns)
    with pytest.raises(expt.ConfigError, match="must name x, y and z"):
        CloudReader(columns=["x", "y", "red"])
