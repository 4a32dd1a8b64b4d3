"""A folder of tiles as splits of windows."""

import pickle
import zipfile

import laspy
import numpy as np
import pytest

import expt
from expt import ConfigError, DataError
from expt.data import Survey
from expt.formats import limits
from expt.runs.identity import RunSpec
from tests.configs import config_of
from tests.surveys.tiles import loaded, saved, survey, tile

SMALL = {"window": 30, "margin": 5}


@pytest.fixture
def tiles(tmp_path):
    return survey(tmp_path / "tiles")


def scored_labels(dataset):
    return np.concatenate([dataset[index]["original_y"] for index in range(len(dataset))])


def test_a_label_map_makes_the_classes_and_every_point_is_scored_once(tiles):
    data = Survey(str(tiles), {"roof": 6, "plants": [4, 3]}, **SMALL)
    codes = np.concatenate([loaded(path).classification for path in tiles.glob("val/*")])
    assert data.class_names == ["roof", "plants"]
    expected = [np.isin(codes, group).sum() for group in ([1, 2], [6], [3, 4])]
    assert np.bincount(scored_labels(data.datasets["val"]) + 1).tolist() == expected
    train = scored_labels(data.as_scored().datasets["train"])
    assert data.class_counts == np.bincount(train + 1)[1:].tolist()
    assert data.summary_lines()["train points"].startswith(f"roof {data.class_counts[0]:,}, plants ")
    assert "gps_time" in data.summary_lines()["not used"]


def test_without_a_map_each_code_but_noise_is_a_class_with_the_standard_name(tmp_path):
    las = tile()
    las.classification[:40] = np.repeat([0, 7, 18, 64], 10)
    data = Survey(str(saved(las, tmp_path / "a.laz")))
    assert data.class_names == ["unclassified", "ground", "low_vegetation", "medium_vegetation", "building", "class_64"]
    assert data.settings["label_map"]["class_64"] == [64]


def test_the_order_of_a_label_map_is_part_of_the_id():
    maps = "{a:[2],b:[6]}", "{b:[6],a:[2]}"
    assert len({RunSpec(config_of("data=lidar", "data.path=x", f"data.label_map={each}")).id for each in maps}) == 2


def test_fields_are_scaled_by_the_training_points_whatever_the_chunks(tiles, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_POINTS", 300)
    data = Survey(str(tiles), features=["gps_time", "intensity"], **SMALL)
    train = [loaded(path) for path in tiles.glob("train/*")]
    columns = [np.concatenate([las[name] for las in train]) for name in ("gps_time", "intensity")]
    assert np.allclose(data.settings["feature_scales"], [[each.mean(), each.std()] for each in columns], rtol=1e-12)
    assert np.abs(data.datasets["val"][0]["x"]).max() < 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"features": ["classification"]}, ConfigError, "must not see"),
        ({"features": ["nir"]}, DataError, "no field nir.*it has intensity"),
        ({"features": ["user_data"], "columns": {"label": "user_data"}}, DataError, "must not see"),
        ({"label_map": {"a": [2], "b": [3, 2]}}, ConfigError, "code 2 to a and to b"),
        ({"label_map": {"a": [2]}}, ConfigError, "two classes or more"),
        ({"label_map": {2: "ground", 6: "roof"}}, ConfigError, "list of its codes.*as in"),
        ({"label_map": "landcover"}, ConfigError, "or land_cover"),
        ({"ignore_index": 0}, ConfigError, "number of the class unclassified"),
        ({"label_map": "land_cover", "ignore_index": 0}, ConfigError, "number of the class ground"),
    ],
)
def test_mistakes_are_named(tiles, options, error, message):
    with pytest.raises(error, match=message):
        Survey(str(tiles), **options)


def test_a_run_without_a_training_point_of_any_class_is_refused(tiles, project):
    overrides = "data=lidar", f"data.path={tiles}", "data.label_map={a:[40],b:[41]}"
    assert "labels are 1, 2, 3, 4, 6" in project.refuse(*overrides)


@pytest.mark.parametrize(("ignored", "names"), [(-1, ["0", "1", "7"]), (7, ["0", "1"]), (0, list("01234567"))])
def test_the_codes_of_another_field_are_only_numbers(tmp_path, ignored, names):
    las = tile()
    las.user_data = np.resize([0, 1, 7], 2000)
    options = {"path": str(saved(las, tmp_path / "a.laz")), "columns": {"label": "user_data"}, "ignore_index": ignored}
    assert (data := Survey(**options)).class_names == names
    assert Survey(**options, label_map=data.settings["label_map"]).fingerprint == data.fingerprint


def test_an_empty_tile_is_left_out_and_degrees_without_a_crs_are_refused(tiles, caplog):
    saved(laspy.create(point_format=6), tiles / "train" / "sea.laz")
    assert "train/sea.laz" not in Survey(str(tiles)).datasets["train"].files
    assert "without points" in caplog.text
    saved(tile(crs=None, edge=0.01, origin=np.array([2.0, 48.0, 30.0])), tiles / "train" / "degrees.laz")
    with pytest.raises(DataError, match="look like degrees"):
        Survey(str(tiles))


def test_unclassified_tiles_are_refused(tmp_path):
    las = tile()
    las.classification[:] = 1
    with pytest.raises(DataError, match=r"fewer than two classes.*classified files"):
        Survey(str(saved(las, tmp_path / "a.laz")))


def test_bad_tiles_are_listed_or_skipped(tiles, caplog):
    (tiles / "train" / "cut.laz").write_bytes((tiles / "train" / "a.laz").read_bytes()[:5000])
    with pytest.raises(DataError, match=r"train/cut\.laz: it is cut off"):
        Survey(str(tiles))
    assert set(Survey(str(tiles), skip_bad_files=True).datasets["train"].files) == {"train/a.laz", "train/b.las"}
    assert "Skipped 1 file" in caplog.text


def test_copies_of_a_tile_do_not_count_twice_unnoticed(tiles, caplog):
    saved(tile(seed=0), tiles / "train" / "a.las")
    saved(tile(seed=0), tiles / "val" / "again.laz")
    (tiles / "train" / "notes.txt").write_text("flown in May")
    data = Survey(str(tiles))
    assert set(data.datasets["train"].files) == {"train/a.laz", "train/b.las"}
    assert "Left out 2 file(s)" in caplog.text
    with pytest.raises(expt.DataError, match=r"such as val/again\.laz, .* that are in the train split"):
        expt.Engine(expt.models.PointNet(3), data, folder=tiles / "run").fit()


def test_only_a_changed_tile_is_prepared_again_and_the_fingerprint_tells(tiles, caplog):
    caplog.set_level("INFO")
    first = Survey(str(tiles))
    caplog.clear()
    assert Survey(str(tiles)).fingerprint == first.fingerprint != Survey(str(tiles), "land_cover").fingerprint
    assert "Preparing" not in caplog.text
    las = tile(seed=1)
    las.classification[0] = 1 + las.classification[0] % 2
    saved(las, tiles / "train" / "b.las")
    assert Survey(str(tiles)).fingerprint != first.fingerprint
    assert "Preparing 1 files" in caplog.text


def test_an_archive_other_formats_and_other_units_give_the_same_windows(tiles, tmp_path):
    with zipfile.ZipFile(tmp_path / "tiles.zip", "w") as archive:
        for path in tiles.glob("*/*"):
            archive.write(path, path.relative_to(tiles))
            (table := tmp_path / "tables" / path.relative_to(tiles).with_suffix(".csv")).parent.mkdir(0o777, True, True)
            rows = np.column_stack([loaded(path).xyz / 0.3048, loaded(path).classification])
            np.savetxt(table, rows, "%.6f", ",", header="x,y,z,classification")
    plain = Survey(str(tiles), "land_cover").datasets["val"][0]
    for other in (
        Survey(str(tmp_path / "tiles.zip"), "land_cover"),
        Survey(str(tmp_path / "tables"), "land_cover", units="ft"),
    ):
        sample = pickle.loads(pickle.dumps(other.datasets["val"]))[0]
        assert np.allclose(sample["pos"], plain["pos"], atol=1e-5)
        assert np.array_equal(sample["y"], plain["y"])


def test_windows_that_do_not_suit_the_density_get_a_suggestion(tmp_path):
    survey(tmp_path / "sparse", edge=500.0)
    nothing = expt.models.PointNet(3), expt.Transforms()
    assert "try data.window=" in Survey(str(tmp_path / "sparse")).misfits(*nothing)[0]
    [warning] = Survey(str(survey(tmp_path / "small", edge=2.0))).misfits(expt.models.TerrainNet(3), expt.Transforms())
    assert warning.endswith("data.window=2 data.margin=0.5 model.cell=0.016")
    assert not Survey(str(survey(tmp_path / "dense"))).misfits(*nothing)


def test_whole_scenes_take_a_label_map_too_and_point_to_windows(tiles, caplog):
    whole, by_windows = expt.data.Parts(str(tiles), label_map="land_cover"), Survey(str(tiles), "land_cover")
    assert whole.summary_lines()["train points"] == by_windows.summary_lines()["train points"]
    assert "use data=lidar" in caplog.text
