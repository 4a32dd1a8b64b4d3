import io

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import expt
from expt.formats import geometry, read_shape

SQUARE = "OFF\n4 1 0\n0 0 0\n2.5 0 0\n2.5 2 0\n0 2 0\n4 0 1 2 3\n"


def area(shape):
    return geometry.triangle_areas(shape.vertices, shape.triangles).sum()


@pytest.mark.parametrize(
    "content",
    [
        SQUARE.encode(),
        SQUARE.replace("OFF\n", "OFF").encode(),
        SQUARE.replace("OFF\n", "# café\n").encode("latin-1"),
        SQUARE.replace("OFF", "COFF").replace("0\n", "0 # note\n\n").replace("2 3\n", "2 3 .5 .5 .5").encode(),
        SQUARE.replace("\n", "\r\n").encode("utf-8-sig"),
        SQUARE.replace("\n", "\r").replace(" ", "\t").encode("utf-16"),
        SQUARE.replace("2.5", "2,5").encode(),
    ],
)
def test_off_as_people_save_it(content):
    assert area(read_shape("a.OFF", content)) == 5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "empty"),
        ("# nothing", "nothing but comments"),
        ("solid", "line 1: expected OFF"),
        ("OFF BINARY\n", "binary OFF"),
        ("4" + SQUARE, "4-D"),
        ("n" + SQUARE, "n-dimensional"),
        (SQUARE[:-10], "cut off"),
        ("OFF\n999999999999 999999999999 0\n0 0 0", "cut off"),
        (SQUARE.replace("2.5 2 0", "2.5 nan 0"), "line 5: a coordinate is not a finite"),
        (SQUARE.replace("2.5 2 0", "2.5 2"), "line 5: expected a vertex"),
        (SQUARE.replace("2 3\n", "2 4"), "line 7: a face names a vertex outside 0 to 3"),
        (SQUARE.replace("4 0 1 2 3", "3 0 1 4"), "line 7: a face names a vertex outside 0 to 3"),
        (SQUARE.replace("2 3\n", "2"), "line 7: expected a face with 4"),
        (SQUARE.replace("4 0 1", "4000000000000 0 1"), "line 7: a face claims"),
    ],
)
def test_bad_off(content, cause):
    with pytest.raises(expt.DataError, match=cause):
        read_shape("a.off", content.encode())


@pytest.mark.parametrize(("other", "expected"), [("3 0 2 3", 5), ("4 0 1 2 3", 7.5), ("2 0 1", 2.5)])
def test_a_first_triangle_says_nothing_of_the_other_faces(other, expected):
    content = SQUARE.replace("4 1 0", "4 2 0").replace("4 0 1 2 3", f"3 0 1 2\n{other}")
    assert area(read_shape("a.off", content.encode())) == expected


@pytest.mark.parametrize("start", range(6))
def test_a_concave_face_is_covered_exactly(start):
    corners = " ".join(str((start + i) % 6) for i in range(6))
    shape = read_shape("l.off", f"OFF 6 1 0\n0 0 0\n3 0 0\n3 0 1\n1 0 1\n1 0 3\n0 0 3\n6 {corners}".encode())
    assert area(shape) == 5


def test_sampling_goes_by_area_and_is_even_within_a_face():
    vertices = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 5], [3, 0, 5], [0, 1, 5]])
    points = geometry.sample_surface(vertices, np.array([[0, 0, 1], [0, 1, 2], [3, 3, 3], [3, 4, 5]]), 20_000)
    upper = points[points[:, 2] == 5]
    assert len(upper) / len(points) == pytest.approx(0.75, abs=0.01)
    assert upper.mean(axis=0) == pytest.approx([1, 1 / 3, 5], abs=0.02)
    with pytest.raises(expt.DataError, match="no measurable area"):
        geometry.sample_surface(vertices, np.array([[0, 0, 1]]), 5)


def test_survey_coordinates_keep_their_shape():
    cloud = np.random.RandomState(0).rand(50, 3)
    np.testing.assert_allclose(geometry.to_unit_sphere(cloud + 5e6), geometry.to_unit_sphere(cloud * 1e-200), atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "1.5 2 3\n4 5 6",
        "1.5,2,3,9\n4,5,6,9",
        "1.5, 2, 3\n4, 5, 6",
        'Info on scan 12\nx,y,z,note\n1.5,2,3,"a, b c"\n4,5,6,',
        "Scan\nx;y;z\n1,5;2;3\n;;\n4;5;6",
        "2\n1,5\t2\t3\n4\t5\t6",
        "id,Z,Y,X\n0,3,2,1.5\n1,6,5,4",
        "# id z y x\n0 3 2 1.5\n1 6 5 4",
        "# z y x are in metres\n1.5 2 3\n4 5 6",
        ",x,y,z\n0,1.5,2,3\n1,4,5,6",
        "Point #,x,y,z\n0,1.5,2,3\n1,4,5,6",
        "Pt # x y z\n0 1.5 2 3\n1 4 5 6",
        "#;x;y;z\n0;1,5;2;3\n1;4;5;6",
        "x y z # in metres\n1.5 2 3\n4 5 6",
        "Point ID\tX [m]\tY [m]\tZ [m]\n0\t1.5\t2\t3\n1\t4\t5\t6",
        "name,x,y,z,note\nP1,1.5,2,3,the big old oak\nP2,4,5,6,gate",
        "z,y,x\nm,m,m\n3,2,1.5\n6,5,4",
        "Point #,x,y,z\n,m,m,m\n0,1.5,2,3\n1,4,5,6",
        "N,E,H\n2,1.5,3\n5,4,6",
        "pz py px\n3 2 1.5\n6 5 4",
        "Scan of the room\n1.5,2,3,9\n4,5,6,9",
        "Scan,,,\n1.5,2,3,9\n4,5,6,9",
        "1.5,2,3,oak; old\n4,5,6,gate",
        "z,y,x,450,500,550,600\n3,2,1.5,0,0,0,0\n6,5,4,0,0,0,0",
        "// X [m] Y [m] Z [m]\n1.5 2 3\n4 5 6",
        "Point;Northing;Easting;Elevation;\n7;2;1,5;3;\n8;5;4;6;",
    ],
)
def test_tables(text):
    assert read_shape("a.txt", text.encode()).vertices.tolist() == [[1.5, 2, 3], [4, 5, 6]]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.floats(-1e4, 1e4) | st.floats(-1e20, 1e20), min_size=6, max_size=6), st.integers(1, 17), st.data())
def test_numbers_with_equally_many_decimals_are_read_exactly(values, places, data):
    words = [f"{value:.{places}f}" for value in values]
    words[4] = data.draw(st.sampled_from([words[4], words[4] + "e2", words[4] + "1", words[4][:-1], "7"]))
    shape = read_shape("a.xyz", "{} {} {}\n{} {} {}".format(*words).encode())
    assert shape.vertices.ravel().tolist() == list(map(float, words))


@pytest.mark.parametrize("header", ["k,a,b,c", "rcs,rx,ry,rz", "# k,a,b,c", ",a,b,c", "k,a,b,dir_x"])
def test_a_header_that_names_no_axis_is_refused_until_the_columns_are_named(header):
    content = f"{header}\n1,2,3,4".encode()
    with pytest.raises(expt.DataError, match=r"names no x, y and z.*'data\.columns=\[_,x,y,z\]'"):
        read_shape("a.csv", content)
    named = read_shape("a.csv", content, ["_", "x", "y", "z"])
    assert (named.vertices.tolist(), named.remark) == ([[2, 3, 4]], None)


def test_a_header_is_not_overruled_by_the_values_below_it():
    shape = read_shape("a.csv", b"px,py,pz,vx,vy,vz\n1,2,3,0,0,1\n4,5,6,1,0,0")
    assert (shape.fields, shape.unused) == ({}, ["vx", "vy", "vz"])


def test_given_columns_go_before_titles_that_only_look_like_axes():
    assert read_shape("a.csv", b"N,E,H\n1,2,3", ["x", "y", "z"]).vertices.tolist() == [[1, 2, 3]]


def test_three_decimals_throughout_are_no_thousands():
    assert read_shape("a.csv", b"1,234;2,500;0\n4,000;5,125;0").vertices.tolist() == [[1.234, 2.5, 0], [4, 5.125, 0]]


def test_columns_that_are_skipped_may_hold_text():
    content = b"P1,2,1.5,3,\nP2,5,4,6,old oak"
    assert read_shape("a.csv", content, ["_", "y", "x", "z", "_"]).vertices.tolist() == [[1.5, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2 3\n4 5", "line 2"),
        ("1 2\n4 5", "2 column"),
        ("3\n1 2 3", "promises 3"),
        ("n/a,2,3\n4,5,6", "line 1"),
        (",2,3\n4,5,6", "line 1"),
        ("id,x,y,z,note\nP1,1,n/a,3,oak\nP2,4,5,6,gate", "line 2: expected numbers"),
        ("1 2 3\n4 inf 6", "line 2"),
        ("1.0 2.0 3.0\n4.0.0 5 6.0", "line 2"),
        ("1.0 2.0 3.0\n4.0 .-5 6.0", "line 2"),
        ("1,2,3\n#N/A,5,6", "line 2: expected numbers"),
        ("1 2 3\n4 5 -1.#IND", "line 2: expected numbers"),
        ("1,234;567;8\n890;12;3", "line 1: .*decimals or thousands"),
        ("890;12;3\n1.234;567;8", "line 2: .*decimals or thousands"),
        ("1 234,5\t2 345,5\t8\n1 235,5\t2 346,5\t9", "line 1: expected numbers"),
        ("1.5;2;3\n1,234;5;6", "line 2: .*both commas and points"),
    ],
)
def test_bad_tables(text, cause):
    with pytest.raises(expt.DataError, match=cause):
        read_shape("a.txt", text.encode())


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy(np.zeros((4, 3), object)), "object"),
        (npy(np.zeros((4, 3)))[:-1], "cut off"),
        (npy(np.zeros((3, 99))), "transposed"),
        (b"abc", "not a NumPy"),
    ],
)
def test_bad_arrays(content, cause):
    with pytest.raises(expt.DataError, match=cause):
        read_shape("a.npy", content)


SAMPLES = {"a.off": SQUARE.encode(), "a.csv": b"x,y,z\n1.5,2,3\n4,5,6\n", "a.npy": npy(np.ones((2, 3)))}
JUNK = st.binary(max_size=3) | st.text('0123456789 .,;-e"#\n', max_size=4).map(str.encode)


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(st.sampled_from(sorted(SAMPLES)), st.lists(st.tuples(st.integers(0, 130), st.integers(0, 4), JUNK), max_size=3))
def test_a_mangled_file_is_read_or_refused_and_never_crashes(name, edits):
    content = SAMPLES[name]
    for place, length, junk in edits:
        place %= len(content) + 1
        content = content[:place] + junk + content[place + length :]
    try:
        shape = read_shape(name, content)
    except expt.DataError:
        return
    assert shape.vertices.shape[1:] == (3,)
    assert shape.triangles is None or (shape.triangles < len(shape.vertices)).all()


def exact_area(path):
    """From whole polygons, by Newell's formula, with no triangulation and none of the reader's code."""
    lines = [
        line.split("#")[0].replace("COFF", "").replace("OFF", "").split() for line in path.read_text().splitlines()
    ]
    (vertex_count, face_count, _), *lines = filter(None, lines)
    vertices = np.array([line[:3] for line in lines[: int(vertex_count)]], float)
    faces = [[int(i) for i in line[1 : 1 + int(line[0])]] for line in lines[int(vertex_count) :][: int(face_count)]]
    return sum(np.linalg.norm(np.cross(vertices[f], vertices[f[1:] + f[:1]]).sum(axis=0)) / 2 for f in faces)


@pytest.mark.slow
def test_every_real_off_file(real_data):
    paths = sorted(real_data.glob("formats/off/*/*.off"))
    assert len(paths) >= 29
    for path in paths:
        if path.name == "hypercube.off":
            with pytest.raises(expt.DataError, match="4OFF is a 4-D mesh"):
                read_shape(path.name, path.read_bytes())
        else:
            shape = read_shape(path.name, path.read_bytes())
            assert area(shape) == pytest.approx(exact_area(path), rel=1e-3), path.name
            assert (shape.remark is not None) == (path.name == "prim.off")
