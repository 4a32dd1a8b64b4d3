"""A file under the name best.pt is tested, resumed or evaluated only if it is this run's best."""

import shutil

import pytest

import expt
from tests.harness import result
from tests.small import Interrupts, fit, sgd

KEEPING = {"ckpt": expt.Checkpoints(milestone_epochs=1, monitor="val/loss"), "epochs": 4}


def replace_best(folder, source):
    (folder / "checkpoints/best.pt").unlink()  # it is a link to other files
    shutil.copy(source, folder / "checkpoints/best.pt")


@pytest.fixture(params=["stale", "foreign"])
def intruder(request, tmp_path):
    """Puts a wrong file in place of best.pt, and returns what is wrong with it."""

    def intrude(folder):
        if request.param == "stale":
            replace_best(folder, min(folder.glob("checkpoints/epoch-*.pt")))
            return "best.pt is of step 5, where step"
        replace_best(folder, tmp_path / "other/checkpoints/best.pt")
        return "best.pt is a checkpoint of another run"

    fit(tmp_path / "other", optim=sgd(0.01), **KEEPING)
    return intrude


def test_a_resume_refuses_it_and_goes_on_once_it_is_moved_away(tmp_path, intruder):
    arguments = KEEPING | {"callbacks": {"stop": Interrupts([17])}}
    with pytest.raises(expt.Interrupted):
        fit(run := tmp_path / "run", **arguments)
    with pytest.raises((expt.ConfigError, expt.DataError), match=intruder(run)):
        fit(run, **arguments)
    (run / "checkpoints/best.pt").unlink()
    assert fit(run, **arguments).metrics == fit(tmp_path / "unbroken", **KEEPING).metrics


def test_it_is_not_tested_if_it_arrives_while_the_run_trains(tmp_path, intruder):
    class Intrudes:
        def __init__(self):
            self.higher_is_better = {"val/early": True}

        def on_evaluation(self, run, metrics):
            run.log("val/early", -abs(run.step - 10))
            if run.step == 20:
                intruder(tmp_path / "run")

    ckpt = expt.Checkpoints(milestone_epochs=1, monitor="val/early")
    with pytest.raises(expt.DataError, match="so it was not tested"):
        fit(tmp_path / "run", ckpt=ckpt, epochs=4, callbacks={"intrudes": Intrudes()})
    assert result(tmp_path / "run")["status"] == "failed"


def test_nothing_reads_it_from_a_finished_run(tmp_path, intruder):
    fit(run := tmp_path / "run", **KEEPING)
    cause, initial = intruder(run), expt.Checkpoints(init=expt.InitialWeights(path=str(run)))
    for read in (
        lambda: fit(run, **KEEPING),
        lambda: expt.evaluate(run),
        lambda: expt.Predictor(run),
        lambda: expt.load_model(run),
        lambda: fit(tmp_path / "tuned", ckpt=initial),
    ):
        with pytest.raises(expt.DataError, match=cause):
            read()
