"""One rank of one job, from its resolved config to its score: join, check, open the folder, build, train."""

import contextlib
import dataclasses
import logging
import shlex
import signal
from typing import Any

from torch import nn

from expt.config.build import build, build_data, build_model, build_parts
from expt.config.check import checked, checked_dist
from expt.config.jobs import Job
from expt.config.overrides import as_override
from expt.config.sources import source_hashes
from expt.config.trust import remember_as_own
from expt.data.splits import Splits
from expt.dist import slurm
from expt.dist.collectives import broadcast
from expt.dist.group import Ended, join, leave, on_failure, patient
from expt.dist.launchers import rank
from expt.dist.quiet import one_voice
from expt.dist.signals import stop_at_once_outside_training
from expt.engine.holding import holding
from expt.engine.parts import Parts
from expt.engine.training import plan_timeline, profile_finished, train
from expt.failure import Failure
from expt.log.messages import messages_to_console
from expt.log.summary import show_result
from expt.paths import short_path
from expt.runs.attempt import command_to_go_on
from expt.runs.folder import RunFolder
from expt.runs.identity import Recipe, changed_sources
from expt.runs.opening import open_run, shorter_twin
from expt.terminal import print_line
from expt.timeline import Timeline

log = logging.getLogger(__name__)


def run_job(job: Job) -> float | None:
    """Returns the best value of `ckpt.monitor`. Any failure is shown, and becomes a SystemExit."""
    job.enter()
    try:
        with on_failure(lambda failure: _conclude(job, failure)), one_voice():
            stop_at_once_outside_training()
            if job.work is not None:
                job.work()
                return None
            join(build(checked_dist(job.config), "dist"), str(job.number), job.placement.working_folder)
            return _run(broadcast(job))  # ${now:} and the environment may differ between the ranks
    except Ended:
        raise
    except BaseException as error:  # noqa: BLE001
        raise SystemExit(Failure.of(error).status) from None
    finally:
        leave()


def _run(job: Job) -> float | None:
    with patient():  # the user's modules are imported here
        config, placement = checked(job.config), job.placement
        parts = build_parts(config, config["seed"] or 0)
    parts.ckpt.spell_out_paths(config["ckpt"])
    recipe = Recipe(config, source_hashes(config), placement.choices)
    opening = open_run(placement.folder(config["name"], recipe.id), recipe, parts.ckpt.resume, placement.in_sweep)
    with messages_to_console(parts.log.level), holding(opening) as run:
        run.links_latest = placement.exact is None
        if job.report and rank() == 0:
            job.report.note(folder=str(run.path), failure=None)
        if run.finished:
            if parts.log.profile_steps:
                profile_finished(*_build(config, parts, run.seed), run)
            run.link_as_latest()
            show_result(run.result, "This run had already finished")
            log.info("To train it again, add ckpt.resume=never.")
            return run.result.metrics.get(parts.monitor.name)
        if job.sources is not None and (edited := changed_sources(job.sources, recipe.sources)):
            log.warning("Code was edited after the sweep was launched: %s. This job runs the new code.", edited)
        if not run.has_checkpoints and rank() == 0:
            parts.ckpt.check_files()
        if rank() == 0:
            remember_as_own(config)
        model, data, parts, timeline = _build(config, parts, run.seed)
        if not (run.attempts or parts.ckpt.continues or placement.in_sweep):
            _mention_shorter_twin(run, timeline.total_steps)
        return train(model, data, parts, timeline, run).metrics.get(parts.monitor.name)


def _build(config: dict[str, Any], parts: Parts, seed: int) -> tuple[nn.Module, Splits, Parts, Timeline]:
    with patient():
        if config["seed"] is None:  # it has been drawn since
            parts = build_parts(config, seed)
        data = build_data(config, seed)
        model = build_model(config, data, parts.transforms, seed)
    return model, data, parts, plan_timeline(data, parts)


def _mention_shorter_twin(run: RunFolder, total_steps: int) -> None:
    if not run.is_view and (twin := shorter_twin(run, total_steps)) is not None:
        command = f"{command_to_go_on()} {shlex.quote(as_override('ckpt.resume', str(short_path(twin))))}"
        run.notices.append(f"A stored run differs from this one only in length. To continue it instead:\n  {command}")


def _conclude(job: Job, failure: Failure) -> None:
    if rank() and (failure.is_interruption or failure.is_refusal):  # before the ranks have met; rank 0 says the same
        return
    failure.show()
    if job.report:
        with contextlib.suppress(OSError):  # the disk may be full
            job.report.note(failure=dataclasses.asdict(failure))
    if failure.is_interruption:
        try:
            _requeue_if_due(job, failure.status - 128)
        except slurm.SlurmError as error:
            Failure.of(error).show()


def _requeue_if_due(job: Job, received: int) -> None:
    """SLURM requeues a preempted job only if it has to kill it, and this one is about to exit by itself."""
    state = slurm.own_state()
    due = state == "preempted" or (state == "running" and job.requeues is not None and received == signal.SIGTERM)
    if state == "running" and received == signal.SIGUSR2 and job.report and job.requeues:  # the time limit is near
        done = job.report.read().get("requeues", 0)
        if due := done < job.requeues:
            job.report.note(requeues=done + 1)
    if due:
        print_line(f"Requeueing SLURM job {slurm.own_job()}.")
        slurm.requeue()
