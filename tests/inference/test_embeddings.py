"""A layer's output, for each cloud or for each original point."""

import json

import numpy as np
import pytest
import torch

import expt


@torch.no_grad()
def test_the_head_makes_the_prediction_of_the_embedding(shapes_run, images_run, parts_run):
    random = np.random.RandomState(0)
    cloud, pixels = random.uniform(-1, 1, (3000, 3)), random.randint(255, size=(20, 20, 3), dtype=np.uint8)
    for run, source, head in [(shapes_run, cloud, "head"), (images_run, pixels, "fc"), (parts_run, cloud, "head")]:
        predictor = expt.Predictor(run)
        embedding, expected = torch.from_numpy(predictor.embed(source)), predictor(source).output
        found = predictor.model.get_submodule(head)(torch.atleast_2d(embedding))
        assert np.allclose(found.reshape(expected.shape), expected, atol=1e-5)


def test_any_layer_is_written_for_each_file_of_a_folder(home, shapes_run, parts_run, tmp_path):
    for name, size in {"a/x.npy": 200, "b/x.npy": 300}.items():
        (tmp_path / name).parent.mkdir()
        np.save(tmp_path / name, np.random.RandomState(size).rand(size, 3))
    for run, layer, shapes in [(parts_run, "blocks.0", [[200, 16], [300, 16]]), (shapes_run, "head.0", None)]:
        command = "predict", run, tmp_path, "--embeddings", layer, "--out", tmp_path / "out", "--format=json"
        rows = json.loads(home.run(*command).out)
        assert [row["embeddings"] for row in rows] == [str(tmp_path / f"out/{n}/x.npy.embeddings.npy") for n in "ab"]
        assert np.array_equal(np.load(rows[1]["embeddings"]), expt.Predictor(run).embed(tmp_path / "b/x.npy", layer))
        assert [row["shape"] for row in rows] == (shapes or [[expt.load_model(run).head[0].out_features]] * 2)


@pytest.mark.parametrize(("layer", "message"), [("blocs.0", r"Did you mean blocks\.0"), ("blocks", "called 0 times")])
def test_a_layer_that_gives_nothing_is_refused(parts_run, layer, message):
    with pytest.raises(expt.ConfigError, match=message):
        expt.Predictor(parts_run).embed(np.random.RandomState(0).rand(99, 3), layer)
