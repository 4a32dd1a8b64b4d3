"""`log=mlflow`, against a real store."""

import os

import pytest

import expt
from tests.harness import free_port, result, rows, wait_until

pytestmark = pytest.mark.slow
RUN = "experiment=mine", "log=mlflow", "log.every_steps=1"


def stored(project):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{project.folder / 'mlflow.db'}")
    return client, client.search_runs([client.get_experiment_by_name("expt").experiment_id])


def test_one_run_has_each_step_once_through_an_outage_and_a_kill(project):
    down = f"log.mlflow.tracking_uri='http://127.0.0.1:{free_port()}'"
    assert "MLflow failed" in project.run(*RUN, down, FAULT="train:4:SIGTERM", expect=143).err
    project.run(*RUN, FAULT="train:7:SIGTERM", expect=143)
    for later in [path for path in project.latest.glob("checkpoints/*.pt") if path.name != "step-00000006.pt"]:
        if not later.samefile(project.latest / "checkpoints" / "step-00000006.pt"):
            later.unlink()  # as after a kill, steps that MLflow has are taken again
    assert "Resuming from step 6" in project.run(*RUN).out
    client, [run] = stored(project)
    assert (run.info.status, run.info.run_name, run.data.params["model.width"]) == (
        "FINISHED",
        project.latest.name,
        "16",
    )
    for name in ("train/loss", "val/acc", "test/acc"):
        history = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name))
        assert history == [(row["step"], row[name]) for row in rows(project.latest) if name in row]
    assert client.list_artifacts(run.info.run_id, "val/confusion")
    project.run(*RUN, "ckpt.resume=never")
    assert len(stored(project)[1]) == 2


@pytest.mark.parametrize(
    ("ranks", "fault", "exit_status", "status"),
    [(1, "raise", 1, "FAILED"), (2, "raise", 1, "FAILED"), (1, "SIGTERM", 143, "KILLED")],
)
def test_the_store_knows_how_a_run_has_ended(project, ranks, fault, exit_status, status):
    project.run(*RUN, f"dist.nproc={ranks}", FAULT=f"train:3:{fault}", FAULT_RANK=str(ranks - 1), expect=exit_status)
    assert [run.info.status for run in stored(project)[1]] == [status]


def test_a_kill_while_the_store_is_made_leaves_no_half_of_it(project):
    job = project.start(*RUN, FAULT="train:3:hang", TMPDIR=str(project.folder))
    wait_until(lambda: any(path.stat().st_size > 50_000 for path in project.folder.rglob("*.db")))
    job.kill()
    job.wait()
    project.run(*RUN)
    assert [run.info.status for run in stored(project)[1]] == ["FINISHED"]


def test_a_server_that_is_down_stops_nothing(project):
    job = project.run(*RUN, f"log.mlflow.tracking_uri='http://127.0.0.1:{free_port()}'")
    assert (result(project.latest)["status"], "MLflow failed" in job.err) == ("finished", True)


def test_the_jobs_of_a_sweep_share_a_new_store(project):
    project.run("-m", *RUN, "seed=0,1", "sweep.parallel=2")
    assert [run.info.status for run in stored(project)[1]] == ["FINISHED"] * 2


def test_a_working_folder_that_a_url_would_misread_is_refused(tmp_path, monkeypatch):
    (folder := tmp_path / "why?").mkdir()
    monkeypatch.chdir(folder)
    with pytest.raises(expt.ConfigError, match=r"Set log\.mlflow\.tracking_uri"):
        expt.MLflow()
