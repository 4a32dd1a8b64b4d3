"""What callbacks see, log and score."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import expt
from expt.log import media
from tests.harness import result as record, rows
from tests.small import assert_resumes_exactly, blobs, fit, mlp, splits


class Probe:
    """Best at the second of four evaluations."""

    higher_is_better = {"val/probe": False, "test/probe": False}  # noqa: RUF012

    def on_evaluation(self, run, metrics):
        run.log("val/probe", abs(run.epoch - 2))

    def on_end(self, run, metrics):
        run.log("test/probe", 7)


@pytest.mark.parametrize("data", [splits, lambda: expt.Splits(blobs(40))])
def test_the_monitor_and_early_stopping_follow_a_callbacks_score(tmp_path, data):
    def arguments():
        callbacks = {"early": expt.EarlyStopping(2), "probe": Probe()}
        return {"data": data(), "callbacks": callbacks, "ckpt": expt.Checkpoints("val/probe"), "epochs": 9}

    result = assert_resumes_exactly(tmp_path, arguments, (5, 12))
    assert (result.best_step, result.step, result.metrics["val/probe"], result.metrics["test/probe"]) == (10, 20, 0, 7)
    assert [row["val/probe"] for row in rows(result.folder) if "val/probe" in row] == [1, 0, 1, 2]
    assert record(result.folder)["monitor"] == {"name": "val/probe", "higher_is_better": False}


def test_a_score_must_be_declared_and_logged(tmp_path):
    with pytest.raises(expt.ConfigError, match="higher_is_better=true"):
        fit(tmp_path, callbacks={"probe": Probe()}, ckpt=expt.Checkpoints("val/knn"))
    with pytest.raises(expt.ConfigError, match="must be logged in each on_evaluation"):
        fit(tmp_path, callbacks={"probe": Probe()}, ckpt=expt.Checkpoints("test/probe"))


def test_observing_does_not_change_the_run(tmp_path):
    class Looks:
        def on_step(self, run):
            run.collect(lambda model, batch: model(batch[0]), "train", limit=9)

        def on_evaluation(self, run, metrics):
            run.model(torch.randn(4, 5))
            run.model.eval()

    fit(tmp_path / "alone", alone := mlp(norm=True))
    fit(tmp_path / "watched", watched := mlp(norm=True), callbacks={"looks": Looks()})
    torch.testing.assert_close(watched.state_dict(), alone.state_dict(), atol=0, rtol=0)


def test_a_callback_reaches_the_parts_of_the_run(tmp_path):
    seen, data, task = {}, splits(), expt.tasks.Classification()

    class Looks:
        def on_end(self, run, metrics):
            seen.update(vars(run), all=run.collect(lambda model, batch: {"x": batch[0], "y": (batch[1],)}, "train"))
            seen["some"] = run.collect(lambda model, batch: batch[0], "val", limit=5)
            seen["pairs"] = run.collect(lambda model, batch: batch, "train")
            run.config["seed"] = 9

    transforms = expt.Transforms(train={"noise": torch.rand_like}, val={"negate": torch.neg})
    fit(tmp_path, data=data, task=task, transforms=transforms, callbacks={"looks": Looks()})
    assert (seen["task"], seen["data"], type(seen["optimizers"]["main"])) == (task, data, torch.optim.SGD)
    assert (seen["config"]["engine"]["batch_size"], record(tmp_path)["seed"]) == (8, 0)
    x, y = data.datasets["train"].tensors
    torch.testing.assert_close(seen["all"], {"x": -x, "y": (y,)})
    torch.testing.assert_close(seen["pairs"], (-x, y))
    assert len(seen["some"]) == 5


class Shows:
    def on_step(self, run):
        if run.step in (3, 5):
            run.log_image("picture", torch.full((4, 3, 2, 5), run.step / 5))
            run.log_histogram("values", [1.0, 2.0, float("nan"), run.step])
            run.log_text("words", f"<b>step</b> ``` {run.step}")


def test_images_histograms_and_text_reach_tensorboard_once(tmp_path):
    # The signal after step 5 cuts its evaluation short, before anything of that step is written.
    assert_resumes_exactly(tmp_path, lambda: {"callbacks": {"shows": Shows()}}, (3, 5))
    events = EventAccumulator(str(tmp_path / "resumed" / "tensorboard"), {"images": 0, "histograms": 0}).Reload()
    pictures = [(each.step, Image.open(io.BytesIO(each.encoded_image_string))) for each in events.Images("picture")]
    assert [(step, each.size, each.getpixel((0, 0))) for step, each in pictures] == [
        (3, (11, 5), (153,) * 3),
        (5, (11, 5), (255,) * 3),
    ]
    assert [(each.histogram_value.num, each.histogram_value.max) for each in events.Histograms("values")] == [
        (3, 3),
        (3, 5),
    ]
    assert events.Tensors("words")[1].tensor_proto.string_val == [b"````\n<b>step</b> ``` 5\n````"]


@pytest.mark.parametrize(
    "image",
    [
        np.ones((6, 8)),
        torch.ones(3, 6, 8, dtype=torch.bfloat16),
        np.full((6, 8, 3), 255, np.uint8),
        torch.ones(1, 1, 6, 8, requires_grad=True),
        Image.new("L", (8, 6), 255),
    ],
)
def test_images_come_in_any_usual_form(image):
    assert media.image("name", image)["pixels"].equal(torch.full((6, 8, 3), 255, dtype=torch.uint8))


def test_an_image_is_stretched_to_fit_or_refused():
    assert media.image("name", torch.tensor([[-1.0, 0.0], [1.0, 1.0]]))["pixels"][0, :, 0].tolist() == [0, 128]
    with pytest.raises(expt.ConfigError, match=r"'name' has shape \(5, 6, 8\)"):
        media.image("name", torch.ones(5, 6, 8))
