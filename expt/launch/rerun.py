"""`expt rerun`: training a stored run again, from its own config and code, and what came out differently."""

import copy
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from expt._base.files import expanded, short_path
from expt._base.processes import usable_cores
from expt._base.tables import printable
from expt._base.yaml_limits import check_yaml
from expt.config.jobs import Job
from expt.config.placement import Placement
from expt.config.stored import Overrides
from expt.config.targets import import_from
from expt.dist.environment import world_size
from expt.errors import ConfigError
from expt.runs.attempt import is_own
from expt.runs.code import CODE_FOLDER, FrozenCode, hash_of, kept_source, source_at
from expt.runs.describe import is_described
from expt.runs.folder import code_of
from expt.runs.identity import RESUME_MODES, differences, is_location
from expt.runs.records import CONFIG_FILE, read_config, read_result
from expt.runs.sources import is_installed, paths_of


def _read(run: str) -> tuple[Path, dict[str, Any], dict[str, Any]]:
    folder = expanded(run).resolve()
    if (record := read_result(folder)) is None or not (folder / CONFIG_FILE).is_file():
        raise ConfigError(f"{run} holds no run. Give a run's folder, such as outputs/latest.")
    if record["status"] != "finished":
        raise ConfigError(f"{run} has not finished, so it has no result to compare with. Run its own command first.")
    check_yaml(content := (folder / CONFIG_FILE).read_bytes(), CONFIG_FILE)
    try:
        config = yaml.safe_load(content)
        if is_described(config):
            raise ConfigError(f"{run} was made by a script's expt.Engine. Run that script again, with another folder.")
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise ConfigError(f"{folder / CONFIG_FILE} is damaged, so the run cannot be repeated.") from error
    return folder, record, config


def _check_trust(folder: Path, record: dict[str, Any], config: dict[str, Any], code: FrozenCode) -> None:
    """Before anything is imported or any variable is set. A copy that equals today's file is the user's own."""
    foreign = [path for path, digest in code.files.items() if hash_of(source_at(Path(path)) or b"") != digest]
    if (brought := [*foreign, *record.get("environment", {})]) and not is_own(code_of(record)):
        names = ", ".join(ascii(str(short_path(Path(each)))) for each in brought)
        raise ConfigError(
            f"{folder} was not made by you on this machine, and comes with code or variables of its own: {names}\n"
            "Nothing was imported or run. If you trust its author, add --trust."
        )
    if not is_own(config):
        from expt.config.trust import foreign_targets, refusal  # which imports torch

        if targets := list(foreign_targets(config, for_training=True)):
            raise refusal(folder, targets)


def _place_of(name: str) -> Path:
    """Where the recorded file is, or would be: in its package, wherever that is imported from."""
    places = list(paths_of(name, Path.cwd())) if name.endswith(".py") else []
    top, _, rest = name.partition("/")
    packages = [each.parent / rest for each in paths_of(f"{top}/__init__.py", Path.cwd()) if rest and each.is_file()]
    return next(itertools.chain(filter(Path.is_file, places), packages), Path.cwd() / name)


def _stored_code(folder: Path, record: dict[str, Any]) -> FrozenCode:
    """A file that is not stored will do if it is unchanged. An installed library's is only compared afterwards."""
    hashes = code_of(record)["files"]
    stores = [parent / CODE_FOLDER for parent in folder.parents]  # the run may have been moved into a subfolder
    store = max(stores, key=lambda store: sum(kept_source(store, each) is not None for each in hashes.values()))
    files, lost = {}, []
    for name, digest in hashes.items():
        path = _place_of(name)
        if kept_source(store, digest) is not None:
            files[str(path)] = digest
        elif not is_installed(path) and hash_of(source_at(path) or b"") != digest:
            lost += [name] * (name in record["sources"] or path.is_file())
    if lost:
        raise ConfigError(
            f"{printable(', '.join(lost))} is not here as the run had it, and {store} has no copy. Bring that folder "
            "along with the run, or restore the code; the run's result.json names its git commit."
        )
    return FrozenCode(store, files)


def _new_folder(folder: Path) -> Path:
    """An unfinished rerun goes on."""
    run = folder.parent.parent if folder.parent.name == "previous" else folder
    name = run.name + (f"-previous-{folder.name}" if run != folder else "")
    folders = (run.with_name(f"{name}-rerun-{number}") for number in itertools.count(1))
    return next(each for each in folders if (read_result(each) or {}).get("status") != "finished")


def plan_rerun(run: str, overrides: Sequence[str], trust: bool) -> tuple[Path, Job]:
    """The stored run's folder, and the job that repeats it on as many ranks and threads."""
    folder, record, stored = _read(run)
    hardware = record["attempts"][-1]["hardware"]
    if type(threads := hardware["threads"]) is int and threads <= usable_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # before torch is imported
    import_from(Path.cwd())
    code = _stored_code(folder, record)
    if not trust:
        _check_trust(folder, record, stored, code)
    config = copy.deepcopy(stored)
    config["dist"]["nproc"] = hardware["ranks"] if world_size() == 1 else 1
    config["log"] |= dict.fromkeys(config["log"].keys() & {"wandb", "mlflow"})
    config = Overrides.parse(overrides).applied_to(config)
    for key in (key for key in differences(stored, config) if not is_location(key)):
        raise ConfigError(f"With another {key} it would be another run. Only dist and the data's paths may change.")
    config["seed"] = record["seed"]
    if config["ckpt"].get("resume") in RESUME_MODES:
        config["ckpt"]["resume"] = "auto"
    if config["ckpt"].get("init", {}).get("run"):  # it starts from the stage as that is stored
        config["ckpt"]["init"]["run"] = None
    target = _new_folder(folder)
    placement = Placement(Path.cwd(), target.parent, target, record.get("choices", {}), in_sweep=False)
    settled: dict[str, Any] = {"environment": record.get("environment", {}), "run": (target, record["id"])}
    return folder, Job(config, placement, code=code, changed_keys=None, **settled)


def _weight_differences(first: Path, second: Path) -> Iterator[str]:
    import torch

    from expt.ckpt.resume import last_checkpoint
    from expt.ckpt.store import read_checkpoint

    old, new = (read_checkpoint(last_checkpoint(each))["model"] for each in (first, second))
    forms = [{k: v.shape for k, v in each.items() if isinstance(v, torch.Tensor)} for each in (old, new)]
    if forms[0] != forms[1]:
        yield "the weights have other names or shapes"
        return
    pairs = [(old[name].to_dense(), new[name].to_dense()) for name in forms[0]]
    if unequal := [(a, b) for a, b in pairs if not ((a == b) | (a.isnan() & b.isnan())).all()]:
        largest = max(float((a.cdouble() - b.cdouble()).abs().max()) for a, b in unequal)
        yield f"the last weights differ in {len(unequal)} of {len(pairs)} tensors, by up to {largest:.2g}"


def _changes(old: dict[str, Any], new: dict[str, Any], names: Sequence[str]) -> list[str]:
    return [f"{name}: {old.get(name)} -> {new.get(name)}" for name in names if old.get(name) != new.get(name)]


def describe_rerun(first: Path, second: Path) -> str:
    old, new = (read_result(each) or {} for each in (first, second))
    scores = _changes(old["metrics"], new["metrics"], list(old["metrics"] | new["metrics"]))
    found = [*_weight_differences(first, second), *_changes(old, new, ["step", "best_step"]), *scores[:12]]
    then, now = old["attempts"][-1], new["attempts"][-1]
    shared = [name for name in then.get("versions", {}) if name in now["versions"]]
    versions = _changes(then.get("versions", {}), now["versions"], shared)
    others = _changes(then["hardware"], now["hardware"], ["device", "name", "threads", "ranks"])
    others += [f"the code in {name}" for name, digest in new["sources"].items() if old["sources"].get(name) != digest]
    if old.get("data") and old["data"].get("whole") != new["data"].get("whole"):
        others.append("the data")
    digests = {key: digest for key, digest in old.get("weights", {}).items() if not digest.startswith("run:")}
    others += [f"the file of {key}" for key, digest in digests.items() if new["weights"].get(key) != digest]
    if "stage_began" in old:
        stage = read_result(Path(read_config(first)["ckpt"]["init"]["path"]))
        if stage and stage["attempts"][0]["started"] != old["stage_began"]:
            others.append("the run that it starts from, which has been trained anew")
    sections = {
        f"The result differs from that of {short_path(first)}:": found,
        "Library versions that differ:": versions,
        "What else differs:": others,
    }
    lines = (
        [] if found else [f"The result is the same as that of {short_path(first)}: weights and scores, bit for bit."]
    )
    for heading, items in sections.items():
        lines += [heading, *(f"  {printable(item)}" for item in items)] if items else []
    return "\n".join([*lines, *["No library's version differs."] * (not versions)])
