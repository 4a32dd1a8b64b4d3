"""Which parts of a config make a run what it is, and the id that they hash to."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

# Keys, with everything below them, that can change neither weights nor scores.
OUTSIDE_ID = (
    "engine.workers",
    "engine.compile",
    "engine.keep_freed_memory",
    "engine.checkpoint_activations",
    "dist.*",  # except sync_batchnorm
    "log",
    "ckpt._target_",
    "ckpt.every_*",
    "ckpt.keep",
    "ckpt.sharded",
    "ckpt.init.run",  # which counts by the id of the run that it names, in the place of ckpt.init.path
    "ckpt.milestone_epochs",
)
# The same, for arguments of one target only: a user's own `data.url` may well name other data.
OUTSIDE_ID_BY_TARGET = {
    "expt.data.ModelNet": ("download", "url", "sha256"),
    "expt.data.FashionMNIST": ("download", "url"),
}

# Variables of hydra.job.env_set that say where a run goes or who may start it, as `dist` and `log` do.
OUTSIDE_ID_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    *("NCCL_*", "GLOO_*", "MASTER_*", "WANDB_*"),
    *("*_TOKEN", "*_API_KEY", "*_ACCESS_KEY*", "*SECRET*", "*PASSWORD*", "*_PROXY"),
)
_SPECIAL_TOKENS = tuple(f"{name}_TOKEN" for name in ("BOS", "EOS", "PAD", "UNK", "SEP", "CLS", "MASK", "STOP"))

# A key added after a release is entered here with the value that keeps the old behaviour. It is left
# out of the hash at that value, so that stored runs keep their ids. An argument of a target is entered
# as "target:argument".
NEUTRAL_VALUES: dict[str, Any] = {
    "ckpt.save_frozen": True,
    "dist.sync_batchnorm": False,
    "engine.drop_last": False,
    "engine.ema_end": None,
    "engine.overfit_batch": False,
    "optim.extra": {},
    "optim.groups.backbones": [],
    "optim.groups.weight_decay_end": None,
    "expt.data.CloudFolder:balanced": False,
    "expt.data.CloudFolder:feature_scales": "auto",
    "expt.data.CloudFolder:labelled": True,
    "expt.data.ImageFolder:balanced": False,
    "expt.data.ImageFolder:labelled": True,
    "expt.data.ImageFolder:pixel_range": "auto",
    "expt.data.Parts:balanced": False,
    "expt.data.Parts:feature_scales": "auto",
    "expt.data.Parts:label_map": None,
    "expt.tasks.Segmentation:lovasz_weight": 0,
    "expt.tasks.classification.Classification:extra_metrics": None,
    "expt.tasks.segmentation.Segmentation:extra_metrics": None,
}

RESUME_MODES = ("auto", "never", "always")
WEIGHTS_KEYS = ("ckpt.init.path", "ckpt.resume")  # they count by their file's content
_LOCATION = re.compile(r"data\.(?!transforms\.)(.*[._])?(root|path|dir|folder|file)")
LENGTH_KEYS = ("engine.epochs", "engine.max_steps")
# Mappings that mean the same empty as left out. A left-out `data.transforms.test` stands for `val`, and a user's
# class may read the names of a mapping's keys.
_SAME_IF_EMPTY = ("optim.groups.rules", *(f"data.transforms.{name}" for name in ("train", "val", "vote", "batch")))
_ABSENT = object()


def _normalised(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list | tuple):
        return [_normalised(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _normalised(item) for key, item in value.items()}
    return value


@functools.cache
def _is_outside_id(key: str) -> bool:
    return key != "dist.sync_batchnorm" and any(fnmatchcase(key, pattern) for pattern in OUTSIDE_ID)


def is_location(key: str) -> bool:
    return _LOCATION.fullmatch(key) is not None


def starting_points(config: Mapping[str, Any]) -> list[str]:
    """The paths of the weights that a run starts from."""
    ckpt = config.get("ckpt") or {}
    paths = (ckpt.get("init") or {}).get("path"), ckpt.get("resume")
    return [path for path in paths if isinstance(path, str) and path not in RESUME_MODES]


def environment_in_id(variables: Mapping[str, str]) -> dict[str, str]:
    def counts(name: str) -> bool:
        return name in _SPECIAL_TOKENS or not any(fnmatchcase(name, each) for each in OUTSIDE_ID_VARIABLES)

    return {name: variables[name] for name in sorted(variables) if counts(name.upper())}


def environment_settings(variables: Mapping[str, str]) -> dict[str, str]:
    return {f"hydra.job.env_set.{name}": value for name, value in variables.items()}


def _order_matters(key: str, mapping: Mapping[str, Any]) -> bool:
    """It does for rules, and for a mapping of built objects, such as transforms or layers. Callbacks only observe."""
    holds_objects = any(isinstance(item, Mapping) and "_target_" in item for item in mapping.values())
    return key in ("optim.groups.rules", "ckpt.init.rules") or (
        holds_objects and "_target_" not in mapping and key not in ("callbacks", "optim.extra")
    )


def settings_in_id(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values that identify a run, by their override names."""
    settings: dict[str, Any] = {}
    target = config.get("_target_")
    for name, value in config.items():
        key = f"{prefix}{name}"
        neutral = NEUTRAL_VALUES.get(key, NEUTRAL_VALUES.get(f"{target}:{name}", _ABSENT))
        if (
            _is_outside_id(key)
            or (key == "data.root" and str(target).startswith("expt.data."))  # where expt keeps a standard data set
            or name in OUTSIDE_ID_BY_TARGET.get(str(target), ())
            or (key == "ckpt.resume" and value in RESUME_MODES)
            or value == neutral
        ):
            continue
        if isinstance(value, str) and value and "://" not in value and is_location(key):
            value = str(PurePosixPath(value))  # k, k/ and ./k
        if not isinstance(value, Mapping) or (not value and prefix and key not in _SAME_IF_EMPTY):
            settings[key] = _normalised(value)
            continue
        settings |= settings_in_id(value, f"{key}.")
        numbers_classes = key == "data.label_map" and str(target).startswith("expt.data.")
        if len(value) > 1 and (numbers_classes or _order_matters(key, value)):
            settings[f"{key} (order)"] = list(map(str, value))
    return settings


def _digest(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode()).hexdigest()[:10]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each identifying key on which two configs differ, the change as text."""
    return changed_settings(settings_in_id(old), settings_in_id(new))


def changed_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    def show(settings: Mapping[str, Any], key: str) -> str:
        return json.dumps(settings[key], default=repr, ensure_ascii=False) if key in settings else "(not set)"

    shown = {key: (show(before, key), show(after, key)) for key in sorted({*before, *after})}
    return {key: f"{was} -> {now}" for key, (was, now) in shown.items() if was != now}


def changed_sources(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """The names of the files that differ, as text."""
    return ", ".join(sorted(name for name in {*old, *new} if old.get(name) != new.get(name)))


@dataclass(frozen=True)
class RunSpec:
    """What a run is made from: its resolved config, and hashes of the user's source files by name."""

    config: dict[str, Any]
    sources: dict[str, str] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)  # the option of each config group, which only labels the run
    constructors: dict[str, Any] = field(default_factory=dict)  # of a run made from Python: see `runs/describe.py`
    weights: dict[str, str] = field(default_factory=dict)  # the digests of the files that WEIGHTS_KEYS name
    environment: dict[str, str] = field(default_factory=dict)
    project: Path | None = None  # the folder of the user's code. That of a run made from Python is not watched
    stored_id: str | None = None  # of the stored run that this one was found to be

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return settings_in_id(self.config) | self.weights | environment_settings(self.environment)

    @functools.cached_property
    def id(self) -> str:
        return self.stored_id or _digest(self.settings)

    @property
    def second_id(self) -> str:
        return _digest(self.settings | {"(taken)": True})

    @property
    def id_without_seed(self) -> str:
        of_stage = {key: value.rpartition(":")[2] for key, value in self.weights.items()}
        return _digest(self.settings | of_stage | {"seed": None})

    @property
    def id_without_length(self) -> str:
        ignored = (*LENGTH_KEYS, "ckpt.resume")
        return _digest({key: value for key, value in self.settings.items() if key not in ignored})
