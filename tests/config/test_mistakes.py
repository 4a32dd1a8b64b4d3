"""Each mistake gets exit 2 and one message, before any data is loaded and without leaving a folder."""

import pytest

MISTAKES = {
    "optim.lrr=1": "Did you mean optim.lr?",
    "+optim.lrr=1": "Did you mean optim.lr?",
    "lr=0.1": "Did you mean optim.lr?",
    "+epochs=3": "Did you mean engine.epochs?",
    "engine.epoch=3": "Did you mean engine.epochs?",
    "+engine.bach_size=3": "Did you mean engine.batch_size?",
    "engine.lr=3": "Did you mean optim.lr?",
    "optmi.lr=1": "Did you mean optim?",
    "modle=pointnet": "Did you mean model?",
    "model=pointnet3": "Did you mean model=pointnet",
    "+model.widht=3": "Did you mean model.width?",
    "+data.train.sise=3": "Did you mean data.train.size?",
    "+ckpt.init.pth=a": "Did you mean ckpt.init.path?",
    "+optim.groups.layer_decy=0.5": "Did you mean optim.groups.layer_decay?",
    "+optim.groups.rules.a={match:a,lr_scal:2}": "Did you mean optim.groups.rules.a.lr_scale?",
    "optim={lrr:1}": "Did you mean optim.lr?",
    "sweep.paralel=2": "Did you mean sweep.parallel?",
    "hydra.job.chdri=true": "Did you mean hydra.job.chdir?",
    "optim.groups.rules.a={match:a} optim.groups.rules.a.lr_scal=2": "Did you mean optim.groups.rules.a.lr_scale?",
    "data/transforms=light data.transforms.train.jitter.sigam=1": "Did you mean data.transforms.train.jitter.sigma?",
    "data/transforms=light data.transforms.train.jiter={_target_:expt.transforms.Jitter}": "train.jitter? To add it",
    "callbacks=early_stopping callbacks.early_stoping.patience=1": "Did you mean callbacks.early_stopping?",
    "optim.lrr=1 --cfg job": "Did you mean optim.lr?",
    "engine.epoch=1 --cfg job": "Did you mean engine.epochs?",
    "sweep.paralel=2 --cfg job": "Did you mean sweep.parallel?",
    "log.wandb.project=a": "Add log=wandb.",
    "lr=1 --cfg job": "Did you mean optim.lr?",
    "optim=sgd +optim.betas=[0.9,0.9]": "remove it with ~optim.betas",
    "model._target_=mine.Nett": "Did you mean mine.Net?",
    "model._target_=mien.Net": "Did you mean mine.Net?",
    "model._target_=expt.modles.PointNet": "Did you mean expt.models.PointNet?",
    "optim._target_=torch.optim.Adamw": "Did you mean torch.optim.AdamW?",
    "model._target_=Net": "like mine.Net",
    "~model._target_": "model has no _target_",
    "model.width=???": "model.width has no value",
    "~data.val.size": "data.val.size is missing",
    "model.width=${engine.epoch}": "Did you mean engine.epochs?",
    "model.width=wide": "model.width must be an integer, but it is 'wide'",
    "optim.lr=fast": "optim.lr must be a number",
    "optim.lr=-1": "Invalid learning rate",
    "optim.lr=inf": "optim.lr",
    "engine.epochs=0": "engine.epochs must be an integer >= 1 or null",
    "engine.epochs=2.5": "engine.epochs must be an integer",
    "engine.epochs=true": "engine.epochs must be an integer",
    "engine.ema=1.5": "engine.ema must be a number >= 0 and < 1",
    "engine.precision=bf61": "Did you mean engine.precision=bf16?",
    "engine.micro_batch=99": "must not exceed engine.batch_size",
    "engine=3": "engine must be a mapping",
    "seed=-1": "seed must be an integer >= 0",
    "task.label_smoothing=2": "task.label_smoothing must be",
    "sched.warmup_epochs=inf": "sched.warmup_epochs must be a number >= 0",
    "ckpt.monitor=val/accuracy": "Did you mean ckpt.monitor=val/acc?",
    "ckpt.monitor=test/acc": "not a held-out score",
    "ckpt.resume=nevr": "Did you mean never?",
    "ckpt.resume=gone/last.pt": "does not exist",
    "data.transforms=none": "Did you mean data/transforms=none?",
    "hydra.launcher=submitit_local": "Did you mean hydra/launcher=submitit_local?",
    "data/transform=none": "Did you mean data/transforms?",
    "optim/lr=1": "optim.lr",
    "data/transforms=light data.transforms.train.jiter.sigma=1": "Did you mean data.transforms.train.jitter?",
    "data/transforms=pointnext data.transforms.train.scale.low=9": "data.transforms.train.scale",
    "+data.transforms.trian={}": "Did you mean data.transforms.train?",
    "callbacks.early_stopping.patience=3": "Choose its file with callbacks=early_stopping",
    "+callbacks.patience=3": "callbacks.patience is not a callback",
    "optim.lr=0.1,0.2": "Add -m",
    "ckpt.init.path=2024": "quote it: \"ckpt.init.path='...'\"",
    "ckpt.init.path='a\x1b[2J'": r"a\x1b[2J",
    "name=a=b": "quote a value",
    "+callbacks=probe +callbacks=counting": "several as 'callbacks=[A,B]'",
    "dist.nproc=0": "dist.nproc must be",
}


@pytest.mark.parametrize("overrides", MISTAKES)
def test_mistake(project, overrides):
    message = project.refuse("experiment=mine", *overrides.split(), FAULT="data:1:raise")
    assert MISTAKES[overrides] in message
    assert len(message.splitlines()) <= 2
    assert not (project.folder / "outputs").exists()


def test_a_broken_yaml_file_is_named(project):
    (project.folder / "conf" / "model" / "mine.yaml").write_text("width: [1\n")
    assert "mine.yaml" in project.refuse("experiment=mine")


@pytest.mark.parametrize(
    ("line", "error"), [("import not_installed", "ModuleNotFoundError"), ("1 / 0", "ZeroDivisionError")]
)
def test_an_error_in_the_users_module_keeps_its_traceback(project, line, error):
    (project.folder / "activations.py").write_text(line)
    job = project.run("experiment=mine", expect=1)
    assert 'activations.py", line 1' in job.err
    assert job.err.splitlines()[-1].startswith(error)
