"""expt's launcher, which stands in for Hydra's basic one and for both of submitit's.

Those run all jobs in one process, or compose a job's config again on the node. Their names, keys and syntax stay.
"""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, env_override, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override

from expt._base.compat import replace_hydra_launchers, wrap_method
from expt.config.compose import resolve
from expt.config.jobs import freeze
from expt.config.stages import Composed, as_current, with_stages
from expt.errors import ConfigError, ExptError, require
from expt.launch.freezing import frozen_launch, with_code
from expt.launch.sweep.grid import JobConfigs, refuse_too_many_jobs
from expt.launch.sweep.plan import Entry, JobRequest, SweepSettings
from expt.launch.sweep.script import check_launcher_keys
from expt.launch.sweep.sweep import Sweep, SweepStopped
from expt.runs.code import FrozenCode

_STOCK_PACKAGES = "hydra.", "hydra_plugins.hydra_submitit_launcher."
_SEARCHES = "expt.Search", "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"
_CLUSTERS = {"BasicLauncher": None, "LocalLauncher": "local", "SlurmLauncher": "slurm"}  # as submitit calls them


def _cluster_of(target: str) -> str | None:
    return _CLUSTERS.get(target.rpartition(".")[2]) if target.startswith(_STOCK_PACKAGES) else None


def _settings(config: DictConfig) -> SweepSettings:
    node = config.get("sweep", {})
    return SweepSettings.of(resolve(node) if isinstance(node, DictConfig) else node)


def refuse_sweep_settings(composed: DictConfig) -> None:
    """Without -m Hydra ignores its launcher, and a job meant for the cluster would train on the login node."""
    hydra = HydraConfig.get()
    ignored = _settings(composed).changed()
    if _cluster_of(hydra.launcher._target_) and "SLURM_JOB_ID" not in os.environ:
        ignored.append(f"The launcher {hydra.runtime.choices['hydra/launcher']}")
    if ignored and hydra.mode == RunMode.RUN:
        raise ConfigError(f"{ignored[0]} applies only to a sweep. Add -m, also for a single job.")


class SweepLauncher(Launcher):
    sweep: ClassVar[Sweep]

    def __init__(self, **keys: Any) -> None:
        """The keys are read from each job's own config."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config
        self.sweep.status.settings = _settings(config)
        self._searches = not config.hydra.sweeper._target_.endswith(".BasicSweeper")
        refuse_too_many_jobs(hydra_context.config_loader, config, is_grid=not self._searches)
        self._configs = JobConfigs(hydra_context.config_loader, config)
        self._stages: Composed = {}
        self._code: FrozenCode | None = None

    def _request(self, config: DictConfig, own: DictConfig, number: int, label: str) -> JobRequest:
        """`own` is `config` without Hydra's keys."""
        hydra = config.hydra
        with as_current(config), flag_override(hydra, ["struct", "readonly"], [False, False]):
            hydra.job.id = hydra.job.num = number
            hydra.runtime.output_dir = str(Path(str(hydra.sweep.dir), str(hydra.sweep.subdir)).absolute())
        with as_current(config), env_override(dict(hydra.job.env_set)):
            keys = resolve(hydra.launcher)
            if (parallel := self.sweep.status.settings.parallel) > 1 and "array_parallelism" in keys:
                keys["array_parallelism"] = parallel
            if cluster := _cluster_of(keys["_target_"]):
                check_launcher_keys(keys, cluster)
            job = with_stages(freeze(own), self._stages)
        if self._code is None and not self.sweep.status.settings.dry_run:
            self._code = self.sweep.resources.enter_context(frozen_launch(job.placement))
        return JobRequest(with_code(job, self._code), label, keys)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        setup_globals()
        hydra = self._config.hydra
        folder = Path(str(hydra.sweep.dir)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        lines: Any = OmegaConf.to_container(hydra.overrides.task)  # unresolved: they may refer to a swept key
        typed = OverridesParser.create().parse_overrides(lines)
        fixed = {override.get_key_element() for override in typed if not override.is_sweep_override()}
        labels = [" ".join(o for o in each if o.partition("=")[0] not in fixed) for each in job_overrides]
        requests, configs = [], []
        labels = [re.sub(r"(^| )\+\+(?=data\.)", r"\1", label) for label in labels]  # as they were typed
        for number, (overrides, label) in enumerate(zip(job_overrides, labels, strict=True), initial_job_idx):
            config, own = self._configs.compose(overrides)
            requests.append(self._request(config, own, number, label))
            # A copy takes longer than all the rest, and only these look at it.
            configs.append(copy.deepcopy(config) if hydra.callbacks or self._searches else config)
        for config in configs:
            self._context.callbacks.on_job_start(config=config, task_function=self._task)
        direction = getattr(hydra.sweeper.get("direction"), "name", hydra.sweeper.get("direction"))
        entries = self.sweep.run(
            requests,
            _cluster_of(hydra.launcher._target_),
            folder,
            direction if isinstance(direction, str) else None,
            self._searches,
        )
        return list(map(self._job_return, configs, entries))

    def _job_return(self, config: DictConfig, entry: Entry) -> JobReturn:
        """A failed job is a job without a value: told more, a sweeper would drop the batches to come."""
        answer = JobReturn(list(config.hydra.overrides.task), config, config, str(entry.folder), config.hydra.job.name)
        answer.status, answer.return_value = JobStatus.COMPLETED, entry.value
        told = copy.copy(answer)
        if entry.failure:
            told.status, told.return_value = JobStatus.FAILED, ExptError(entry.failure.summary)
        self._context.callbacks.on_job_end(config=config, job_return=told)
        return answer


def _sweeper(stock: Callable[..., Sweeper], plugins: Plugins, *, config: DictConfig, **context: Any) -> Sweeper:
    """Hydra takes a sweeper only from `hydra_plugins`, where it would change every other Hydra app too."""
    if config.hydra.sweeper is None or config.hydra.sweeper.get("_target_") not in _SEARCHES:
        return stock(plugins, config=config, **context)
    require("optuna", "A search", "optuna")
    from expt.launch.sweep.search import Search

    search = Search()
    search.setup(config=config, **context)
    return search


def _validate_batch(stock: Callable[..., None], sweeper: Sweeper, batch: Sequence[Sequence[str]]) -> None:
    """Sweepers compose every job only to find errors early, which this launcher does anyway."""
    if not isinstance(getattr(sweeper, "launcher", None), SweepLauncher):
        stock(sweeper, batch)


@contextlib.contextmanager
def sweeping() -> Iterator[None]:
    """If Hydra runs a sweep within the block, it goes through this launcher and ends with its table."""
    SweepLauncher.sweep = sweep = Sweep()
    launchers = [each for each in Plugins.instance().discover(Launcher) if not issubclass(each, SweepLauncher)]
    stock = [each for each in launchers if each.__module__.startswith(_STOCK_PACKAGES) and each.__name__ in _CLUSTERS]
    replace_hydra_launchers(stock, SweepLauncher, Plugins.instance().register)
    wrap_method(Sweeper, "validate_batch_is_legal", _validate_batch)
    wrap_method(Plugins, "instantiate_sweeper", _sweeper)
    with contextlib.suppress(SweepStopped), sweep.resources:
        yield
    sweep.conclude()
