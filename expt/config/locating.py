"""From a checked config to its run: its spec and its folder, which may be those of a run whose data has moved."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from expt._base.files import expanded
from expt.ckpt.resume import last_checkpoint, notes_on_data, stored_fingerprint
from expt.ckpt.settings import Checkpoints
from expt.config.build import build, build_data
from expt.config.check import checked
from expt.config.jobs import Job
from expt.config.targets import locate, target_nodes
from expt.data.fingerprint import data_changes, fingerprint, have_same_samples
from expt.data.protocol import settled
from expt.data.splits import Splits
from expt.dist.collectives import from_rank_zero
from expt.dist.group import no_timeout
from expt.errors import DataError
from expt.runs.definitions import definition_hash
from expt.runs.finding import Found, Neighbours, Stored, find_run, movable_key
from expt.runs.identity import RunSpec, environment_in_id
from expt.runs.sources import source_hashes

log = logging.getLogger(__name__)


class Locator:
    """It keeps what it has read for the other jobs of a sweep. All ranks must call it: it may build the data."""

    def __init__(self, has_data: bool = True) -> None:
        self._has_data = has_data  # a login node may not see the disks of the nodes
        self._neighbours = Neighbours()
        self._source_hashes = functools.cache(source_hashes)
        self._verdicts: dict[str, bool] = {}
        self._stages: dict[str, Found] = {}

    def locate(self, job: Job, config: dict[str, Any], ckpt: Checkpoints) -> Found:
        """`config` is the job's, checked. It gets absolute paths for `ckpt`.

        A stage counts by its id, which is known before it is trained, and its code counts as this run's too.
        """
        ckpt.resolve_paths(config["ckpt"])
        placement, modules, sources = job.placement, set[str](), dict[str, str]()
        for key, node in target_nodes(config):
            modules |= {
                node["_target_"],
                getattr(target := locate(node["_target_"], key), "__module__", "") or "builtins",
            }
            sources |= {node["_target_"]: definition_hash(target)} if node["_target_"].startswith("__main__.") else {}
        weights = from_rank_zero(ckpt.digests)
        if job.stage is not None:
            stage = self._locate_stage(job.stage)
            config["ckpt"]["init"]["path"] = str(stage.folder)
            weights["ckpt.init.path"] = f"run:{stage.spec.id}:{stage.spec.id_without_seed}"
            sources |= stage.spec.sources
        spec = RunSpec(
            config,
            self._source_hashes(frozenset(modules)) | sources,
            placement.choices,
            weights=weights,
            environment=environment_in_id(job.environment),
            project=placement.working_folder,
        )
        if job.run is not None:
            return Found(job.run[0], replace(spec, stored_id=job.run[1]))
        folder_of = functools.partial(placement.folder, config["name"])
        found = from_rank_zero(lambda: find_run(spec, folder_of, self._neighbours))
        return self._follow_data(found) if found.elsewhere else found

    def _locate_stage(self, job: Job) -> Found:
        if (key := repr([job.config, job.run, job.stage])) not in self._stages:
            with env_override(job.environment):
                config = checked(job.config)
            self._stages[key] = self.locate(job, config, build(config["ckpt"], "ckpt"))
        return self._stages[key]

    def _follow_data(self, found: Found) -> Found:
        config = found.spec.config
        name = movable_key(config).removeprefix("data.")
        if not (self._has_data or expanded(str(config["data"][name])).exists()):
            return found
        data_for = functools.lru_cache(1)(functools.partial(build_data, config))
        for stored in found.elsewhere:
            if (then := from_rank_zero(functools.partial(stored_fingerprint, stored.folder))) is None:
                continue
            if (question := repr([config["data"], stored.config["data"], then])) not in self._verdicts:
                with no_timeout():
                    seed = stored.record["seed"]
                    data = as_begun(data_for(seed), config, seed, last_checkpoint(stored.folder))
                    self._verdicts[question] = _is_same_data(data, config, stored, then)
            if self._verdicts[question]:
                notice = (
                    f"The data in {config['data'][name]} has the fingerprint of that in {stored.config['data'][name]}, "
                    f"so this is the run {stored.folder.name}. If it is other data, add name=LABEL."
                )
                return replace(found.adopt(stored), warnings=[notice])
        return found


def as_begun(data: Splits, config: dict[str, Any], seed: int, checkpoint: Path) -> Splits:
    """`data`; or the same files with each `auto` as it turned out for `checkpoint`, if that gives its data."""
    if not data.settings or (notes := from_rank_zero(lambda: notes_on_data(checkpoint))) is None:
        return data
    summary, stored = notes
    target = locate(config["data"]["_target_"], "data")
    then, now = (settled(config["data"], settings, target) for settings in (stored, data.settings))
    if not (changed := {name: value for name, value in then.items() if value != now.get(name, value)}):
        return data
    try:
        old = build_data(config | {"data": config["data"] | changed}, seed)
    except DataError:  # the files no longer allow it, and their fingerprint will say that they have changed
        return data
    if from_rank_zero(lambda: data_changes(summary, fingerprint(old))):
        return data
    log.warning(
        "The run keeps %s, as it began. One that starts afresh (ckpt.resume=never) would have %s.",
        *(" and ".join(f"data.{name}={each[name]}" for name in changed) for each in (then, now)),
    )
    return old


def _is_same_data(data: Splits, config: dict[str, Any], stored: Stored, then: dict[str, Any]) -> bool:
    """A fingerprint reads no training sample. So where the old data is still there, it is compared too."""

    def matches(data: Splits, config: dict[str, Any]) -> bool:
        return from_rank_zero(lambda: not data_changes(then, fingerprint(data, config["data"].get("path"))))

    if not matches(data, config):
        return False
    roots = [str(each["data"].get("root")) for each in (config, stored.config)]
    is_there = [expanded(root).exists() for root in roots]
    if movable_key(config) != "data.root" or from_rank_zero(lambda: is_there == [True, False]):
        return True
    old_config = config | {"data": config["data"] | {"root": stored.config["data"]["root"]}}
    try:
        old = build_data(old_config, stored.record["seed"])
    except Exception as error:  # noqa: BLE001 (what is left there can make the user's code raise anything)
        log.debug("There is no data in %s any more: %r", roots[1], error)
        return True
    return not matches(old, old_config) or from_rank_zero(lambda: have_same_samples(data, old))
