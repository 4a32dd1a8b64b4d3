import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

import expt
from expt import models, ops
from expt.inference.onnx_file import as_onnx
from expt.runs.outputs import output_writer
from tests.ckpt.pretrained.nets import assert_same
from tests.harness import checkpoint


def run_onnx(content, *inputs):
    session = onnxruntime.InferenceSession(content)
    feed = {slot.name: value.numpy() for slot, value in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def exported(model, packed=False, **shapes):
    arguments = {name: {"shape": shape, "dtype": "float32"} for name, shape in shapes.items()}
    return as_onnx(model.eval(), {"packed": packed, "arguments": arguments}, None, {})[0]


def test_safetensors(shapes_run, shapes, elsewhere):
    shutil.copy(shapes_run / "checkpoints" / "best.pt", ".")
    elsewhere.run("export", "best.pt", "--format", "safetensors", "--out", "new/a.bin", "--weights", "ema")
    stored = checkpoint(shapes_run, "best.pt")
    assert_same(safetensors.torch.load_file("new/a.bin"), stored["ema"]["model"])
    with safetensors.safe_open("new/a.bin", "pt") as file:
        assert json.loads(file.metadata()["class_names"]) == shapes[1]
        assert file.metadata()["expt_format"] == "1"
    report = expt.load_weights(expt.load_model("best.pt"), "new/a.bin", strict=True)
    assert (report.epoch, report.metrics) == (stored["epoch"], stored["metrics"])


def test_onnx_from_a_checkpoint_alone(shapes_run, shapes, elsewhere):
    shutil.copy(shapes_run / "checkpoints" / "best.pt", ".")
    job = elsewhere.run("export", "best.pt", "--format", "onnx", "--out", "a.onnx")
    assert "pos (batch, 64, 3) to output (batch, 8)" in job.out
    assert job.err == ""
    clouds, content = torch.tensor(np.stack([sample["pos"] for sample in shapes[0]])), Path("a.onnx").read_bytes()
    torch.testing.assert_close(run_onnx(content, clouds), expt.load_model("best.pt")(clouds), atol=1e-4, rtol=0)
    assert str(Path(expt.__file__).parent).encode() not in content
    assert sorted(path.name for path in Path().iterdir()) == ["a.onnx", "best.pt"]


@pytest.mark.slow
def test_a_segmenter_takes_any_number_of_points(parts_run, tmp_path):
    content, model = expt.export(parts_run, tmp_path / "a.onnx").read_bytes(), expt.load_model(parts_run)
    onnx.checker.check_model(content, full_check=True)
    assert {node.domain for node in onnx.load_from_string(content).graph.node} == {""}
    for shape in ((1, 3, 3), (5, 333, 3)):
        clouds = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(run_onnx(content, clouds), model(clouds), atol=1e-3, rtol=0)


def test_the_kernels_give_the_same_indices_ties_included():
    class Kernels(nn.Module):
        def forward(self, pos):
            chosen = ops.farthest_point_sample(pos, pos.shape[1] // 2)
            centres = ops.gather_points(pos, chosen) * 1.5  # some have no point in their ball
            return torch.cat([chosen[..., None], ops.ball_query(pos, centres, 0.3, 9), ops.knn(pos, centres, 4)], 2)

    content = exported(Kernels(), packed=True, pos=[64, 3])
    for points in (8, 300):
        grid = torch.randint(5, (4, points, 3), generator=torch.Generator().manual_seed(0)) / 4
        assert torch.equal(run_onnx(content, grid), Kernels()(grid))


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: models.PointNet(4, 5, [8], [8], [8], input_transform=True), {"pos": [32, 3], "x": [32, 2]}),
        (lambda: models.PointNet2(4, centres=(16, 4), neighbours=(4, 4)), {"pos": [48, 3]}),
        (lambda: models.PointNeXt(4, width=4, stages=1, depths=[1], radius=0.4), {"pos": [48, 3]}),
        (lambda: models.DGCNN(4, widths=[4, 4], global_width=8, neighbours=4), {"pos": [32, 3]}),
        (lambda: models.ResNet(4, depths=[1, 1], width=4), {"x": [3, 16, 16]}),
        (lambda: models.ViT(4, image_size=8, patch_size=4, width=8, depth=1, heads=2), {"x": [3, 8, 8]}),
    ],
    ids=["pointnet", "pointnet2", "pointnext", "dgcnn", "resnet", "vit"],
)
@pytest.mark.slow
def test_every_built_in_network(make, shapes):
    torch.manual_seed(0)
    model, inputs = make(), [torch.rand(7, *shape) for shape in shapes.values()]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for _ in range(40):  # as it is made, the output would hardly depend on the input
            model(*inputs)
    expected = model.eval()(*inputs)
    assert expected.std(dim=0).min() > 1e-3
    torch.testing.assert_close(run_onnx(exported(model, **shapes), *inputs), expected, atol=1e-4, rtol=1e-3)


class Particular(nn.Linear):
    """It takes only numbers like its data's. With a `fault`, its export is wrong for those alone."""

    def __init__(self, fault=False):
        super().__init__(8, 2)
        self.fault = fault

    def forward(self, x):
        drift = (x - 50).relu() if self.fault and torch.compiler.is_exporting() else 0
        return super().forward((x - 50).log() + drift)


def test_the_check_is_on_the_runs_own_samples(tmp_path):
    rows = [(row, index % 2) for index, row in enumerate(51 + torch.rand(12, 8))]
    run = (
        expt.Engine(Particular(), expt.Splits(rows[:8], val=rows[8:]), max_steps=1, folder=tmp_path / "run")
        .fit()
        .folder
    )
    content, x = expt.export(run, tmp_path / "a.onnx", model=(model := Particular())).read_bytes(), rows[0][0][None]
    torch.testing.assert_close(run_onnx(content, x), model(x))
    with pytest.raises(expt.ConfigError, match=r"(?s)model.fault: false -> true.*other_model"):
        expt.load_model(run, model=Particular(fault=True))
    with pytest.raises(expt.ExptError, match="differs from the model's"):
        expt.export(run, tmp_path / "b.onnx", model=Particular(fault=True), accept="other_model")
    (run / "samples.safetensors").unlink()
    with pytest.raises(expt.ExptError, match="no number to check it by"):
        expt.export(run, tmp_path / "b.onnx", model=Particular())


class Faulty(nn.Linear):
    def __init__(self, fault):
        super().__init__(5, 4)
        self.fault = fault

    def forward(self, x):
        if self.fault == "branch" and x.sum() > 0:
            x = -x
        return super().forward(x + 0.1 * torch.randn_like(x) if self.fault == "noise" else x)


# torch 2.8 exports one side of a branch, which only the comparison shows.
_BRANCHES = "cannot export|differs from the model's" if torch.__version__ < "2.9" else "cannot export"


@pytest.mark.parametrize(("fault", "message"), [("noise", "differs from the model's"), ("branch", _BRANCHES)])
def test_a_file_that_is_not_the_model_is_not_written(shapes_run, tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr("expt.inference.stored_run.StoredRun.model", lambda self: Faulty(fault).eval())
    with output_writer(out := tmp_path / "a.onnx") as file:
        file.write(b"earlier")
    with pytest.raises(expt.ExptError, match=message):
        expt.export(shapes_run, out, shape=[2, 5])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "a.bin"], "does not tell the format"),
        (["--out", "best.pt", "--format", "safetensors"], "is a checkpoint"),
        (["--out", ".", "--format", "safetensors"], "is a folder"),
        (["--out", "pipe", "--format", "safetensors"], "is no ordinary file"),
        (["--out", "best.pt/a.safetensors"], "Cannot write"),
        (["--out", "a.onnx", "--shape", "64,5"], "takes batches of shape"),
    ],
)
def test_mistakes(shapes_run, elsewhere, arguments, message):
    shutil.copy(shapes_run / "checkpoints" / "best.pt", ".")
    os.mkfifo("pipe")
    assert message in elsewhere.refuse("export", "best.pt", *arguments)
