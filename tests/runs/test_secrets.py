"""No secret is stored or shown, the user's code gets it, and it is no part of what a run is."""

import json
import re

import pytest
import yaml

import expt
from expt._base.masking import MASK, hidden_arguments, masked
from expt.runs.identity import environment_in_id, settings_in_id
from tests.harness import contents, result

WORD = "madeup".upper()  # a run may keep a copy of this file
FIRST, SECOND = f"{WORD}123first", f"{WORD}456second"


@pytest.fixture(autouse=True)
def _guarded(project):
    (project.folder / "conf" / "model" / "guarded.yaml").write_text("_target_: guarded.Net")
    (project.folder / "conf" / "data" / "guarded.yaml").write_text("_target_: guarded.load")


RUN = "experiment=mine", "model=guarded", "data=guarded"
FROM_VARIABLE = "+model.header='Bearer ${oc.env:HUB_TOKEN}'"


def every_way(secret):
    typed = f"+model.token={secret}", f"+data.url='https://me:{secret}@example.invalid/a'"
    variables = f"+hydra.job.env_set.HF_TOKEN={secret}", f"+hydra.job.env_set.DB='db://me:{secret}@example.invalid'"
    return *RUN, *typed, FROM_VARIABLE, *variables, "+callbacks.watch._target_=guarded.Watch"


def holding(secret, **more):
    return {"HUB_TOKEN": secret, "EXPECTED": secret[::-1], **more}


def leaks(project, *jobs):
    """The files with a secret, and the output's lines with one."""
    files = [path for path, content in contents(project.folder).items() if WORD.encode() in content + bytes(path)]
    return files + [line for job in jobs for line in (job.out + job.err).splitlines() if WORD in line]


@pytest.mark.parametrize(
    "setting",
    [
        *({name: "abcdef123456"} for name in ("eos_token", "pad_token", "cls_token", "mask_token", "scene_token")),
        *({"token": value} for value in ("cls", "<|endoftext|>", "[MASK]", "last_token", "extra_id_10", 50256)),
        {"max_tokens": 5, "tokenizer": "gpt2", "token_dim": 8, "image_key": "observation.images.top", "key": "label"},
        {"use_auth_token": True, "password": 7, "secret": None, "hf_token": "", "secret_size": "a1b2c3d4"},
        {"password_file": "a/b1", "prompt": "the password=swordfish", "url": "https://example.invalid:80/a@b?v=12"},
        {"account_key": "customer_id"},
        {"path": "hf://org/model@v1", "root": "abfs://container@account/a"},
    ],
)
def test_an_ordinary_setting_is_no_secret(setting):
    assert settings_in_id({"model": setting}) == {f"model.{name}": value for name, value in setting.items()}
    typed = [f"model.{name}={value}" for name, value in setting.items() if name != "prompt"]
    assert hidden_arguments(typed) == typed


def test_what_is_a_secret():
    names = "hf_token", "api_key", "apiKey", "db_password", "client_secret", "aws_secret_access_key", "Authorization"
    assert masked(dict.fromkeys(names, "abc")) == dict.fromkeys(names, MASK)
    assert masked(["db://me:p@ss@host/a", "https://host/a?v=2&api_key=abc", "export HF_TOKEN=abc"]) == [
        f"db://me:{MASK}@host/a",
        f"https://host/a?v=2&api_key={MASK}",
        f"export HF_TOKEN={MASK}",
    ]
    typed = ["--api-key", "abc", "+a={b:1,password:abc}", "a.secret='a b'", "a.password=${oc.env:P}"]
    shown = ["--api-key", MASK, f"+a={{b:1,password:{MASK}}}", f"a.secret={MASK}", "a.password=${oc.env:P}"]
    assert hidden_arguments(typed) == shown
    assert environment_in_id({"API_KEY": "abc", "EOS_TOKEN": "end"}) == {"EOS_TOKEN": "end"}


def test_a_run_resumes_with_rotated_secrets_and_stores_none(project):
    stopped = project.run(*every_way(FIRST), expect=143, **holding(FIRST, FAULT="train:8:SIGTERM"))
    assert not leaks(project, stopped)
    resumed = project.run(*every_way(SECOND), **holding(SECOND))
    assert "Resuming from step 8" in resumed.out
    config = yaml.safe_load((project.latest / "config.yaml").read_text())
    assert config["model"]["header"] == "Bearer ***secret:HUB_TOKEN***"
    assert config["data"]["url"] == f"https://me:{MASK}@example.invalid/a"
    assert not leaks(project, resumed, project.run("compare"))


@pytest.mark.parametrize("flags", ["--cfg job", "--cfg all --resolve", "--cfg=hydra", "--info config", "--help"])
def test_a_printed_config_has_none(project, flags):
    job = project.run(*every_way(FIRST), *flags.split(), **holding(FIRST))
    assert MASK in job.out or flags == "--help"
    assert not leaks(project, job)


def test_a_sweep_that_is_refused_leaves_none(project):
    assert not leaks(project, project.run("-m", *every_way(FIRST), "optim=adamw,none", expect=2, **holding(FIRST)))


def test_a_variable_that_is_no_secret_counts(project):
    for word in ("one1word", "two2word"):
        project.run(*RUN, "engine.epochs=1", "+model.end=${oc.env:EOS_TOKEN}", EOS_TOKEN=word)
    for word in ("one1word", "two2word"):  # which only happens to be a password too
        project.run(*RUN, "engine.epochs=1", f"+model.other={word}", DB_PASSWORD=word)
    assert len(project.runs()) == 4


def test_failures_and_refusals_do_not_quote_a_secret(project):
    failed = project.run("-m", *every_way(FIRST), expect=1, **holding(FIRST, EXPECTED="other"))
    assert f"{MASK}@example.invalid/a was refused" in result(project.runs()[0])["error"]
    unreadable = project.run(*RUN, f"+model.api_key={FIRST}(", expect=2)
    assert not leaks(project, failed, unreadable)
    assert "Put the secret there" in project.refuse(*RUN, f"+model.token={MASK}")


def test_a_stored_run_takes_its_secrets_from_the_environment_or_says_how_to_give_them(project):
    project.run(*RUN, f"+model.token={FIRST}", FROM_VARIABLE, **holding(FIRST))
    run, given = project.latest, holding(SECOND, EXPT_SECRET_MODEL_TOKEN=SECOND)
    for command in (["evaluate", run], ["rerun", run], ["export", run, "--out", "a.safetensors"]):
        assert re.search(r"EXPT_SECRET_MODEL_TOKEN.*model\.token=", project.refuse(*command, **holding(SECOND)))
    assert "variable HUB_TOKEN" in project.refuse("evaluate", run, f"model.token={SECOND}")
    jobs = [
        project.run("evaluate", run, f"model.token={SECOND}", **holding(SECOND)),
        project.run("evaluate", run, f"model.token={FIRST}", f"model.header='Bearer {WORD}789'", EXPECTED=WORD[::-1]),
        project.run("export", run, "--out", "a.safetensors", **given),
        project.run("compare"),
        project.run("rerun", run, f"model.token={SECOND}", **holding(SECOND)),
    ]
    assert "The result is the same" in jobs[-1].out
    jobs.append(project.run("predict", run, "a.npy", expect=1, **given | {"EXPECTED": "other"}))
    assert f"{MASK} was refused" in jobs[-1].err
    assert not leaks(project, *jobs)


def test_someone_elses_run_cannot_name_a_variable_to_read(project, tmp_path):
    project.run(
        "name=${oc.env:HUB_TOKEN}", "data.train_size=8", "data.num_points=16", "engine.epochs=1", HUB_TOKEN=FIRST
    )
    elsewhere = {"XDG_STATE_HOME": str(tmp_path / "other"), "HUB_TOKEN": SECOND}
    assert "EXPT_SECRET_NAME" in project.refuse("rerun", project.latest, **elsewhere)
    assert not leaks(project)


def test_a_stage_and_a_search_store_none_and_go_on_after_rotation(project):
    def search(secret):
        stage = f"ckpt.init.run={{experiment:mine,model:guarded,model.token:{secret},model.header:${{model.header}}}}"
        keys = "hydra/sweeper=search", "hydra.sweeper.n_trials=1", "optim.lr=interval(0.01,0.1)", "engine.epochs=1"
        return project.run("-m", *every_way(secret), stage, *keys, **holding(secret))

    first, second = search(FIRST), search(SECOND)
    assert "Going on with the 1 trials" in second.out
    assert len(project.runs()) == 2
    assert not leaks(project, first, second)


def test_only_its_owner_can_read_what_a_queued_job_carries(project):
    queued = project.run("-m", *every_way(FIRST), "hydra/launcher=submitit_local", **holding(FIRST))
    in_script = *every_way(FIRST), "name=script"
    project.run(*in_script, expect=-9, **holding(FIRST, SLURM_JOB_ID="7", PATH="", FAULT="train:9:SIGKILL"))
    requeued = holding(SECOND, EXPECTED=WORD[::-1], SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1", PATH="")
    project.run(*in_script, **requeued)
    assert len(result(project.latest)["attempts"]) == 2
    assert sorted((path.suffix, path.stat().st_mode & 0o777) for path in leaks(project, queued)) == [
        (".json", 0o600),
        (".pkl", 0o600),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("tracker", [["log=wandb", "log.wandb.mode=offline"], ["log=mlflow"]])
def test_a_tracker_gets_none(project, tracker):
    job = project.run(*every_way(FIRST), *tracker, **holding(FIRST, WANDB_ERROR_REPORTING="false"))
    assert [*project.latest.glob("wandb/*/*.wandb"), *project.folder.glob("mlflow.db")]
    assert not leaks(project, job)


def test_a_run_whose_stored_config_has_secrets_is_found_and_shows_none(project, monkeypatch):
    command = *RUN, f"+model.token={FIRST}", FROM_VARIABLE
    project.run(*RUN, "+model.token=null", f"+model.header='Bearer {FIRST}'", **holding(FIRST))
    config = yaml.safe_load((path := project.latest / "config.yaml").read_text())
    config["model"]["token"] = FIRST
    path.write_text(yaml.safe_dump(config))
    (project.latest / "result.json").write_text(json.dumps(result(project.latest) | {"format": 3}))
    assert "already finished" in project.run(*command, **holding(FIRST)).out
    project.run("export", project.latest, "--out", "a.safetensors", **holding(FIRST))
    project.run("rerun", project.latest, "--trust", **holding(FIRST))
    assert all(path.is_relative_to(project.latest) for path in leaks(project))
    project.run(*RUN)
    monkeypatch.setenv("HUB_TOKEN", FIRST)
    shown = project.run("compare").out + repr(expt.load_runs(project.folder / "outputs"))
    assert f"Bearer {MASK}" in shown
    assert WORD not in shown


def test_a_run_from_python_stores_none(project):
    (project.folder / "script.py").write_text(
        "import expt, guarded\n"
        "model = guarded.Net(4, 5)\n"
        f"model.token = {FIRST[::-1]!r}[::-1]\n"
        "expt.Engine(model, guarded.load(), epochs=1).fit()\n"
    )
    job = project.run("script.py", "--hf-token", FIRST)
    assert yaml.safe_load((project.runs()[0] / "config.yaml").read_text())["model"]["token"] == MASK
    assert not leaks(project, job)
