"""What is beyond a limit of docs/configuration.md is refused before anything is made of it."""

import inspect
import typing

import pytest

import expt
from expt._base.limits import check_yaml
from expt._base.validation import check_value
from expt.config.build import _check_numbers
from expt.config.compose import check_expansion
from expt.config.overrides import mend_overrides
from expt.dist.environment import find_environment
from expt.errors import ConfigError
from expt.runs.compare.reading import read_runs
from tests.small import blobs, fit

BLOW_UP = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
YAML = {
    "aliases repeat": BLOW_UP,
    "aliases repeat more": f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 1000}]",
    "nested beyond": "a: " + "[" * 500 + "]" * 500,
    "nested beyond the limit": "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)),
    "within its own anchor": "a: &a [*a]",
}


@pytest.mark.parametrize(
    "override",
    [
        "dist.nproc=100000",
        f"data.num_classes={10**9}",
        f"engine.epochs={10**400}",
        "optim.lr=1e308",
    ],
    ids=lambda override: override[:24],
)
def test_a_huge_value_is_refused_by_its_key(project, override):
    message = project.refuse("experiment=mine", override)
    assert message.startswith(f"Error: {override.partition('=')[0]} has ")
    assert "beyond the limit of" in message


@pytest.mark.parametrize("width", [10**15, 10**30])
def test_a_model_too_large_to_build_is_named(project, width):
    assert "model is too large to build here" in project.refuse("experiment=mine", f"model.width={width}")


def test_every_size_of_a_built_in_model_has_a_limit():
    for name in expt.models.__all__:
        model = getattr(expt.models, name)
        for key, hint in typing.get_type_hints(
            model.__init__ if inspect.isclass(model) else model, include_extras=True
        ).items():
            for value in (10**31, [10**31] * 2, 1e308) if key != "return" else ():
                with pytest.raises(ConfigError):
                    check_value(key, value, hint)


def test_from_python_and_from_a_launcher_too(tmp_path):
    for refused in (
        lambda: expt.Splits(blobs(4), num_classes=10**9),
        lambda: fit(tmp_path, workers=100_000),
        lambda: expt.evaluate(tmp_path, votes=10**30),
        lambda: expt.export(tmp_path, tmp_path / "a.onnx", shape=[10**30, 3]),
        lambda: expt.sched.Cosine(warmup_epochs=1e308),
        lambda: find_environment({"WORLD_SIZE": "100000", "RANK": "0"}),
        lambda: _check_numbers({"optim": {"betas": [10**400]}}, ""),
        lambda: mend_overrides(["a=" + "[" * 1000 + "]" * 1000]),
        lambda: mend_overrides(["+" + "a." * 1000 + "a=1"]),
    ):
        with pytest.raises(ConfigError, match="beyond the limit of"):
            refused()


def test_a_time_out_may_be_as_long_as_one_likes(tmp_path):
    assert fit(tmp_path, epochs=1, workers=1, dist=expt.Dist(device="cpu", timeout=1e308)).step == 5


@pytest.mark.parametrize("cause", YAML)
def test_yaml_that_would_blow_up(cause):
    with pytest.raises(ConfigError, match=cause):
        check_yaml(YAML[cause], "a.yaml")


def test_ordinary_aliases_and_long_lists_pass_and_interpolations_that_blow_up_do_not():
    check_yaml(f"a: &a {list(range(21_000))}\nb: {{<<: &c {{d: *a}}}}\ne: *c", "a.yaml")
    check_expansion({"a": list(range(21_000)), "b": "${a}", "c": {"d": "${..b}"}})
    with pytest.raises(ConfigError, match=r"such as a12\.0 repeat more"):
        check_expansion({"a0": 1} | {f"a{n + 1}": [f"${{a{n}}}"] * 9 for n in range(12)})


def test_in_a_config_file_and_in_a_run_folder(project):
    (project.folder / "conf" / "model" / "mine.yaml").write_text(BLOW_UP)
    assert "conf/model/mine.yaml, line 6: its aliases" in project.refuse("experiment=mine")
    folder, warnings = fit(project.folder / "run", epochs=1).folder, []
    for name, text in [*(("config.yaml", text) for text in YAML.values()), ("result.json", "[" * 100_000)]:
        (folder / name).write_text(text)
        assert read_runs([folder], warnings.append) == []
        assert name in warnings.pop()
