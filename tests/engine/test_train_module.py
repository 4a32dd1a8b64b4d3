import copy
import functools
import shutil

import pytest
import torch
from torch import nn

import expt
from expt.engine import backend
from expt.models import PointNeXt
from expt.tasks import Classification
from tests.harness import checkpoint, rows
from tests.small import blobs, fit, mlp, sgd, splits

CONSTANT = expt.sched.Constant()


def bare_step(model, data, lr=0.1, **loss_arguments):
    x, y = data.tensors
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y, **loss_arguments)
    loss.backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.optim.SGD(model.parameters(), lr).step()
    return loss.item(), gradient


@pytest.mark.parametrize("micro_batch", [None, 1, 2, 5, 11])
def test_accumulation_equals_one_big_batch(tmp_path, micro_batch):
    data, weights, expected = blobs(23), [0.1, 1.0, 5.0, 2.0], mlp()
    data.tensors[1][torch.arange(23) % 3 > 0] = -100  # some micro-batches hold nothing that counts
    steps = [bare_step(expected, data, weight=torch.tensor(weights), label_smoothing=0.1) for _ in range(3)]
    task = Classification(label_smoothing=0.1, class_weights=weights)
    fit(tmp_path, data=expt.Splits(data), task=task, sched=CONSTANT, epochs=3, batch_size=23, micro_batch=micro_batch)
    torch.testing.assert_close(checkpoint(tmp_path)["model"], expected.state_dict(), atol=1e-6, rtol=0)
    assert [row["train/loss"] for row in rows(tmp_path)] == pytest.approx([loss for loss, _ in steps], rel=1e-5)
    assert [row["train/grad_norm"] for row in rows(tmp_path)] == pytest.approx(
        [g.norm().item() for _, g in steps], rel=1e-5
    )


def test_a_batch_of_only_ignored_labels_changes_nothing(tmp_path):
    data = blobs(8)
    data.tensors[1][:] = -100
    fit(tmp_path, data=expt.Splits(data))
    torch.testing.assert_close(checkpoint(tmp_path)["model"], mlp().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", [1.0, 2.0, float("inf")])
def test_clipping_by_a_chosen_norm(tmp_path, kind):
    model, before = mlp(), nn.utils.parameters_to_vector(mlp().parameters())
    fit(tmp_path, model, expt.Splits(blobs(8)), optim=sgd(1.0), epochs=1, clip_norm=0.01, clip_norm_type=kind)
    assert (nn.utils.parameters_to_vector(model.parameters()) - before).norm(kind).item() == pytest.approx(
        0.01, rel=1e-3
    )
    assert rows(tmp_path)[0]["train/grad_norm"] == pytest.approx(
        bare_step(mlp(), blobs(8))[1].norm(kind).item(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_precision(tmp_path, name, dtype):
    model, seen = mlp(), set()
    model.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    metrics = fit(tmp_path / "low", model, precision=name, micro_batch=4, epochs=4).metrics
    assert seen == {dtype}
    assert metrics["val/loss"] == pytest.approx(fit(tmp_path / "full", epochs=4).metrics["val/loss"], rel=0.1)
    assert ("scaler" in checkpoint(tmp_path / "low")) == (name == "fp16")


def test_fp16_finds_its_loss_scale_without_failing_the_run(tmp_path):
    def task(model, batch):
        output = Classification()(model, batch)
        return expt.Output(output.loss * 1e4, output.weight)

    arguments = {"optim": sgd(1e-5), "ckpt": expt.Checkpoints("val/loss"), "max_bad_steps": 2}
    fit(tmp_path, task=task, precision="fp16", epochs=5, **arguments)
    last = rows(tmp_path)[-1]
    assert last["train/skipped_steps"] > 5
    assert last["train/loss_scale"] == 65536 / 2 ** last["train/skipped_steps"]
    assert last["train/loss"] > 0


@pytest.mark.parametrize(
    ("features", "chosen"), [({"avx2": True}, "fp32"), ({"avx512_f": True}, "fp32"), ({"amx_bf16": True}, "bf16")]
)
def test_auto_picks_only_native_precision(monkeypatch, features, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features, raising=False)
    choose = functools.partial(backend.choose_precision, "auto", torch.device("cpu"), fp32_only=False)
    assert choose(None) == chosen
    assert choose("fp32") == "fp32"
    assert choose("bf16") == chosen


class Curvature(torch.optim.SGD):
    is_second_order = True

    def step(self, closure=None):
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        Curvature.found = torch.autograd.grad(sum(p.grad.sum() for p in parameters), parameters, allow_unused=True)
        super().step()


def test_second_order_optimizers_see_the_hessian_of_the_whole_batch(tmp_path):
    data, weights, model = blobs(11), [0.1, 1.0, 5.0, 2.0], mlp()
    loss = nn.functional.cross_entropy(model(data.tensors[0]), data.tensors[1], torch.tensor(weights))
    gradients = torch.autograd.grad(loss, model.parameters(), create_graph=True)
    expected = torch.autograd.grad(sum(gradient.sum() for gradient in gradients), model.parameters())
    arguments = {"task": Classification(class_weights=weights), "groups": expt.ParamGroups(decay_norms_and_biases=True)}
    fit(
        tmp_path,
        data=expt.Splits(data),
        optim=Curvature,
        epochs=1,
        batch_size=11,
        micro_batch=4,
        clip_norm=0.01,
        **arguments,
    )
    torch.testing.assert_close(Curvature.found, expected)


def clouds(size=8):
    return expt.data.GeneratedShapes(size, 8, 8, num_points=32)


def test_second_order_works_through_point_networks(tmp_path):
    Curvature.found = None
    fit(tmp_path, PointNeXt(8, width=4, stages=2), clouds(), optim=Curvature, epochs=1)
    assert Curvature.found[0].abs().sum() > 0


def test_an_optimizer_that_needs_a_closure(tmp_path):
    fit(tmp_path, data=expt.Splits(blobs(40)), optim=functools.partial(torch.optim.LBFGS, lr=0.5), batch_size=40)
    assert rows(tmp_path)[1]["train/loss"] < 0.1 * rows(tmp_path)[0]["train/loss"]


def test_sparse_gradients(tmp_path):
    data = torch.utils.data.TensorDataset(torch.arange(16) % 4, torch.arange(16) % 4)
    optim = functools.partial(torch.optim.SparseAdam, lr=0.5)
    result = fit(tmp_path, nn.Embedding(4, 4, sparse=True), expt.Splits(data, data), optim=optim, epochs=9, clip_norm=1)
    assert result.metrics["val/acc"] == 1


@pytest.mark.parametrize("warmup", [True, False])
def test_ema_follows_its_formula_and_is_scored_beside_the_raw_weights(tmp_path, warmup):
    class ByHand:
        average = copy.deepcopy(mlp(norm=True).state_dict())

        def on_step(self, run):
            decay = min(0.3, run.step / (9 + run.step)) if warmup else 0.3
            for key, value in run.model.state_dict().items():
                self.average[key] = decay * self.average[key] + (1 - decay) * value if value.ndim else value.clone()

    fit(tmp_path / "ema", mlp(norm=True), ema=0.3, ema_warmup=warmup, callbacks={"by_hand": ByHand()})
    saved, averaged = checkpoint(tmp_path / "ema"), mlp(norm=True).eval()
    torch.testing.assert_close(saved["ema"]["model"], dict(ByHand.average))
    averaged.load_state_dict(ByHand.average)
    x, y = splits().datasets["val"].tensors
    assert saved["metrics"]["val_ema/loss"] == pytest.approx(nn.functional.cross_entropy(averaged(x), y).item())
    fit(tmp_path / "raw", mlp(norm=True))
    torch.testing.assert_close(saved["model"], checkpoint(tmp_path / "raw")["model"], atol=0, rtol=0)


@pytest.mark.parametrize("deterministic", [True, False])
def test_deterministic_mode_or_autotuning(tmp_path, deterministic):
    seen = set()

    class Look:
        def on_step(self, run):
            seen.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark))

    fit(tmp_path, deterministic=deterministic, callbacks={"look": Look()})
    assert seen == {(deterministic, not deterministic)}
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on the CPU")
@pytest.mark.slow
def test_compile_trains_the_same_function_and_saves_bare_keys(tmp_path):
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for name, compiled in (("eager", False), ("compiled", True)):
        torch.manual_seed(0)
        model = expt.models.PointNet(8, 3, [4], [8], [8], dropout=0.0)
        fit(tmp_path / name, model, expt.Splits(clouds(16).datasets["train"]), compile=compiled)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    torch.testing.assert_close(
        *(checkpoint(tmp_path / name)["model"] for name in ("eager", "compiled")), atol=1e-4, rtol=0
    )


def test_compile_without_a_compiler_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(expt.ConfigError, match=r"engine\.compile=false"):
        fit(tmp_path, compile=True)


def test_ranks_that_pick_different_precisions_say_so(monkeypatch, caplog):
    monkeypatch.setattr(backend, "all_gather_objects", lambda own: ["bf16", "bf16", "fp16"])
    assert backend.agree_on_precision("auto", torch.device("cpu"), None, fp32_only=False) == "fp32"
    assert "bf16 on rank 0, fp16 on rank 2. All train in fp32" in caplog.text


def test_clipping_a_parameter_that_reaches_the_loss_by_views_changes_no_later_step(tmp_path):
    model = torch.nn.ParameterDict({"offset": torch.zeros(1)})

    def task(model, batch):
        return expt.Output(model["offset"].view(()), len(batch[0]))

    settings = {"task": task, "ckpt": expt.Checkpoints("val/loss"), "max_steps": 3, "clip_norm": 0.01}
    fit(tmp_path, model, expt.Splits(blobs(32), blobs(8, 1)), **settings)
    assert [row["train/grad_norm"] for row in rows(tmp_path) if "train/grad_norm" in row] == [1 / 8] * 3
