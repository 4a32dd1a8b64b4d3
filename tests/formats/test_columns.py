"""What a column means: read where that is clear, and asked for where it is not."""

import re

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given

import expt
from expt.datasets.sample_readers import CloudReader
from expt.formats import read_shape
from tests.formats import writers
from tests.formats.test_formats import SEEDED, SEEDS, assert_holds
from tests.formats.writers import scan, text


def survey(seed=0, size=200):
    s = scan(seed, size)
    s.intensity = np.random.RandomState(seed).randint(300, 2000, size)
    s.returns = 1 + np.arange(size) % 3
    return s


def remedies(message):
    """The values of the overrides that a message shows, as Hydra reads them."""
    return [OverridesParser.create().parse_override(each).value() for each in re.findall(r"'(data\.\w+=.*?)'", message)]


@SEEDED
@given(SEEDS)
@pytest.mark.parametrize(
    ("fields", "found"),
    [
        (["labels"], ["label"]),
        (["colours"], ["colour"]),
        (["normals"], ["normal"]),
        (["colours", "labels"], ["colour", "label"]),
        (["normals", "labels"], ["normal", "label"]),
        (["colours", "normals", "labels"], ["colour", "normal", "label"]),
    ],
)
def test_a_table_with_one_plausible_reading_needs_no_names(fields, found, seed):
    s = survey(seed)
    for name, content in {"a.txt": (rows := text(*s.rows("points", *fields))), "a.npy": None}.items():
        content = content or writers.npy(np.loadtxt(rows.splitlines()))
        assert_holds(read_shape(name, content), s, found)


@SEEDED
@given(
    SEEDS,
)
@pytest.mark.parametrize("top", [1, 255, 2000])
def test_intensity_before_the_colours_is_never_taken_for_red(top, seed):
    s = survey(seed)
    s.intensity = s.intensity / 2000 if top == 1 else s.intensity * top // 2000
    content = text(*s.rows("points", "intensity", "colours"))
    fields = read_shape("a.txt", content).fields
    assert [type(fields[name]) for name in ("colour", "label")] == [expt.DataError] * 2
    shape = read_shape("a.txt", content, remedies(str(fields["colour"]))[0], ["intensity"])
    np.testing.assert_array_equal(shape.fields["colour"], s.colours / 255)
    np.testing.assert_array_equal(shape.fields["intensity"][:, 0], s.intensity)


def test_intensity_return_and_class_are_no_colour():
    s = survey()
    content = text(*s.rows("points", "intensity", "returns", "labels"))
    with pytest.raises(expt.DataError, match=r"columns 4 to 6 have no names.*1 to 3, 0 to 3") as error:
        CloudReader(4, ["colour"]).parse("a.txt", content)
    assert_holds(read_shape("a.txt", content, remedies(str(error.value))[0]), s, ["label"])


@pytest.mark.parametrize(
    ("name", "fields", "found"),
    [
        ("a.xyzn", ["normals"], ["normal"]),
        ("a.xyzrgb", ["colours"], ["colour"]),
        ("a.xyzi", ["intensity"], []),
        ("a.pts", ["intensity"], []),
        ("a.pts", ["intensity", "colours"], ["colour"]),
    ],
)
def test_a_format_with_a_convention_follows_it(name, fields, found):
    s = survey()
    content = text(*[len(s.points)] * (name == "a.pts"), *s.rows("points", *fields))
    assert_holds(read_shape(name, content), s, found)
    if "intensity" in fields:
        np.testing.assert_array_equal(
            read_shape(name, content, None, ["intensity"]).fields["intensity"].T[0], s.intensity
        )


@pytest.mark.parametrize("title", ["scalar_Classification", "scalar_label", "Semantic_Label", "class_id"])
def test_a_label_under_the_name_that_a_program_gives_it(title):
    s = scan()
    assert_holds(
        read_shape("a.ply", writers.ply(s).replace(b"int label", b"float " + title.encode())), s, writers.EVERY
    )


@pytest.mark.parametrize("kind", ["text.ply", "little.ply", "binary.pcd", "a.csv", "a.npz"])
def test_any_field_of_any_format_can_be_made_the_label(kind, tmp_path):
    s = scan()
    content = writers.written(kind, s).replace(b"label", b"trunk", 1)
    (tmp_path / kind).write_bytes(writers.npz(points=s.points, trunk=s.labels) if kind == "a.npz" else content)
    with pytest.raises(expt.DataError, match=r"no labels.*it has trunk") as error:
        expt.data.Parts(str(tmp_path))
    for columns in (*remedies(str(error.value)), {"label": "trunk"}):
        assert expt.data.Parts(str(tmp_path), columns=columns).datasets["train"][0]["y"].tolist() == s.labels.tolist()


def test_a_column_that_numbers_the_points_is_no_coordinate():
    s = survey()
    s.number = np.arange(len(s.points)) + 1
    content = text(*s.rows("number", "points", separator=","))
    with pytest.raises(expt.DataError, match="seems to number the points") as error:
        read_shape("a.csv", content)
    assert_holds(read_shape("a.csv", content, remedies(str(error.value))[0]), s, [])


@pytest.mark.parametrize("header", ["", "id,x,y,z\n"])
@pytest.mark.parametrize("last", ["Total,{},{},{}", '"Grand Total",{},{},{}', "Summe:,{},{},{}", "Mean,1,2,3"])
def test_a_total_is_not_a_point(header, last):
    s = scan(size=30)
    s.points, s.number = np.abs(s.points), np.arange(30)
    content = header.encode() + text(*s.rows("number", "points", separator=","), last.format(*s.points.sum(axis=0)))
    shape = read_shape("a.csv", content, None if header else ["_", "x", "y", "z"])
    assert_holds(shape, s, [])
    assert "1 row(s) of totals" in shape.remark


@pytest.mark.parametrize("names", [["Mean", "Std"], ["Average", "Std dev", "Maximum"], ["Avg"], ["Sum of all"]])
def test_statistics_below_the_points_are_no_points(names):
    content = text("id,x,y,z", "1,1,2,3", "2,4,5,6", *(f"{name},7,8,9" for name in names))
    assert read_shape("a.csv", content).vertices[:, 0].tolist() == [1, 4]


@pytest.mark.parametrize("last", ["Max,7,8,9", "Somme,7,8,9", ",5,7,9"])
def test_a_row_that_may_be_a_point_or_a_total_is_refused(last):
    with pytest.raises(expt.DataError, match=r"line 4: .* or a point; delete"):
        read_shape("a.csv", text("name,x,y,z", "A,1,2,3", "B,4,5,6", last))


@pytest.mark.parametrize(("last", "xs"), [("Total,5,7,9", [1, 4]), (",7,8,9", [1, 4, 7]), ("C,5,7,9", [1, 4, 5])])
def test_among_named_points_a_total_has_both_the_name_and_the_sums(last, xs):
    assert read_shape("a.csv", text("name,x,y,z", "A,1,2,3", "B,4,5,6", last)).vertices[:, 0].tolist() == xs


def test_a_last_point_stays_though_it_is_the_sum_of_the_others():
    shape = read_shape("a.xyz", text(*["1 2 3"] * 20, "20 40 60"))
    assert (len(shape.vertices), shape.vertices[-1].tolist(), shape.remark) == (21, [20, 40, 60], None)


def test_a_first_point_with_a_long_name_is_no_title():
    with pytest.raises(expt.DataError, match="6 columns"):
        read_shape("a.txt", text("Old oak tree 1 2 3", "Gate 4 5 6"), ["_", "x", "y", "z"])


@pytest.mark.parametrize(("last", "first"), [("4.5,5.5,6.5", [1.5, 2.5, 3.5]), ("4,5,6", [0, 1, 2])])
def test_the_header_of_pandas_is_written_like_no_point(last, first):
    assert read_shape("a.csv", text("0,1,2", "1.5,2.5,3.5", last)).vertices[0].tolist() == first


def test_the_index_of_a_filtered_frame_is_no_coordinate():
    content = text(",0,1,2", "3,1,2,3", "17,4,5,6")
    with pytest.raises(expt.DataError, match="seems to number the points") as error:
        read_shape("a.csv", content)
    assert read_shape("a.csv", content, remedies(str(error.value))[0]).vertices.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert "header=False" in read_shape("a.csv", text("0,1,2", "4,5,6")).remark


@pytest.mark.parametrize(
    ("header", "first"),
    [("k,centroid_x,centroid_y,centroid_z,a,b", 1), ("Cell,X mm,Y mm,Z mm,a,b", 1), ("X mm,Y mm,Z mm,a,b,c", 0)],
)
def test_a_title_may_have_its_axis_as_a_word(header, first):
    assert read_shape("a.csv", text(header, "5,6,7,8,9,10")).vertices.tolist() == [[5 + first, 6 + first, 7 + first]]


def test_a_table_with_a_column_for_each_point_is_refused():
    with pytest.raises(expt.DataError, match="save it transposed"):
        read_shape("a.txt", text(*(" ".join(map(str, axis)) for axis in survey().points.T)))


def test_intensity_instance_and_class_are_no_colour():
    s = survey()
    s.more = np.random.RandomState(0).randint(0, [256, 30, 20], (len(s.points), 3))
    assert "more than one way" in str(read_shape("a.txt", text(*s.rows("points", "more"))).fields["colour"])


def test_a_point_that_is_called_like_a_total_stays():
    shape = read_shape("a.csv", b"name,x,y,z\nTotal station 1,1,2,3\nMax,4,5,6\nB,7,8,9\n")
    assert shape.vertices[:, 0].tolist() == [1, 4, 7]


@pytest.mark.parametrize(
    ("features", "cause"),
    [(["rgb", "normals"], r"'data.features=\[colour,normal\]'"), (["label"], "must not see"), (["z"], "a coordinate")],
)
def test_features_that_cannot_be_meant(features, cause):
    with pytest.raises(expt.ConfigError, match=cause):
        CloudReader(features=features)
