"""`optim.groups`: which parameters get which rate and weight decay."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from torch import nn

from expt._base.trees import matches, select
from expt._base.validation import Checked, NonNegativeFloat, Range, check_keys
from expt.dist.collectives import is_sharded
from expt.errors import ConfigError, suggest

_RULE_KEYS: dict[str, Any] = {"match": str, "lr_scale": NonNegativeFloat, "weight_decay": NonNegativeFloat}
_NORMS = (nn.LayerNorm, nn.RMSNorm)  # the others have only vectors
_STACKS = (nn.Sequential, nn.ModuleList)
_STAGES = ("blocks", "layers")  # what the libraries call a stage's list
_LIBRARIES = ("transformers", "timm")


def _is_library_backbone(module: nn.Module) -> bool:
    is_theirs = any(kind.__module__.partition(".")[0] in _LIBRARIES for kind in type(module).__mro__)
    return is_theirs and any(isinstance(part, _STACKS) for part in module.modules())


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Open a backbone down to the members of its lists and sequences. Stages, which list blocks, are opened too."""
    for child in module.children():
        if isinstance(module, _STACKS):
            is_opened = isinstance(child, _STACKS) or any(isinstance(getattr(child, n, None), _STACKS) for n in _STAGES)
        else:
            is_opened = any(isinstance(part, _STACKS) and len(part) > 1 for part in child.modules())
        yield from _blocks(child) if is_opened else [child]


def _layers(model: nn.Module, backbones: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The model's children from input to output, with its lists, sequences and backbones opened."""
    if model in backbones:
        yield from _blocks(model)
        return
    for child in model.children():
        is_container = isinstance(child, (*_STACKS, nn.ModuleDict)) and child not in backbones
        for layer in child.children() if is_container else [child]:
            yield from _layers(layer, backbones) if any(part in backbones for part in layer.modules()) else [layer]


def _distances_from_output(model: nn.Module, patterns: Sequence[str]) -> dict[nn.Parameter, int]:
    """How many layers lie between each parameter and the output. `patterns` name the user's own backbones.

    Norms count with the layer before them, and the model's own tokens and embeddings with the first.
    """
    backbones = {module for name, module in model.named_modules() if any(matches(name, each) for each in patterns)}
    backbones |= set(filter(_is_library_backbone, model.modules()))
    depths: dict[nn.Parameter, int] = {}
    depth, before = -1, None
    for layer in _layers(model, backbones):
        fresh = [parameter for parameter in layer.parameters() if parameter not in depths]
        # A backbone's embeddings of tokens and of their places lie side by side.
        is_beside = bool(backbones) and isinstance(before, nn.Embedding) and isinstance(layer, nn.Embedding)
        if not (is_beside or isinstance(layer, _NORMS)) and any(parameter.ndim > 1 for parameter in fresh):
            depth += 1
        before = layer
        depths |= dict.fromkeys(fresh, max(depth, 0))
    return {parameter: max(depth, 0) - depths.get(parameter, 0) for parameter in model.parameters()}


@dataclass(frozen=True)
class ParamGroups(Checked):
    """Which parameters get which learning rate and weight decay. These are the `optim.groups` keys.

    Args:
        decay_norms_and_biases: Whether biases and the parameters of norms get weight decay too.
        layer_decay: Each layer's rate, as a share of the next layer's. None gives all layers the same rate.
        rules: Rules by name. Each has `match`, a module's name or a glob on parameter names, and `lr_scale`,
            `weight_decay` or both. The first rule that matches a parameter applies. Its scale multiplies that of
            `layer_decay`.
        backbones: Modules of your own whose blocks count as layers for `layer_decay`, as those of Hugging Face's and
            timm's networks do.
        weight_decay_end: The optimizer's weight decay goes to this value by the last step, along half a cosine.

    Raises:
        ConfigError: A rule has no `match`, or has an unknown key.

    Example:
        groups = expt.ParamGroups(layer_decay=0.75, rules={"head": {"match": "head", "lr_scale": 10}})
    """

    decay_norms_and_biases: bool = False
    layer_decay: Annotated[float, Range(above=0, at_most=1)] | None = None
    rules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    backbones: Sequence[str] = ()
    weight_decay_end: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, rule in self.rules.items():
            check_keys(key := f"optim.groups.rules.{name}", rule, _RULE_KEYS, "a key of a rule")
            if "match" not in rule:
                raise ConfigError(f"{key}.match is missing. Set it to a module's name or a pattern like '*.bias'.")

    def check(self, model: nn.Module, names: Collection[str], have_weight_decay: Collection[str]) -> None:
        """Refuse a rule that matches none of the parameters `names`, or sets a weight decay that none can have."""
        select(names, self.backbones, "optim.groups.backbones")
        for name, rule in self.rules.items():
            if not (matched := [parameter for parameter in names if matches(parameter, rule["match"])]):
                modules = [module for module, _ in model.named_modules() if module]
                raise ConfigError(
                    f"optim.groups.rules.{name}.match={rule['match']} matches no parameter of the model. "
                    + suggest(rule["match"], [*modules, *names])
                )
            if "weight_decay" in rule and not any(parameter in have_weight_decay for parameter in matched):
                raise ConfigError(f"optim.groups.rules.{name} sets weight_decay, which this optimizer does not have.")

    def split(
        self, model: nn.Module, parameters: Mapping[str, nn.Parameter], has_weight_decay: bool
    ) -> list[dict[str, Any]]:
        """Group these `parameters` for an optimizer, and give each group its `lr_scale`."""
        distances = _distances_from_output(model, self.backbones) if self.layer_decay else {}
        in_norms = {p for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters()}
        # timm's convention, for tokens and embeddings.
        exempt: Collection[str] = getattr(model, "no_weight_decay", set)()
        groups: dict[tuple[float, float | None, bool], list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            rule = next((rule for rule in self.rules.values() if matches(name, rule["match"])), {})
            scale = rule.get("lr_scale", 1.0) * (self.layer_decay or 1.0) ** distances.get(parameter, 0)
            small = parameter.ndim < 2 or name.rpartition(".")[2] == "bias" or parameter in in_norms
            spared = name in exempt or (small and not self.decay_norms_and_biases)
            decay = rule.get("weight_decay", 0.0 if spared else None) if has_weight_decay else None
            groups.setdefault((scale, decay, is_sharded(parameter)), []).append(parameter)
        return [
            {"params": members, "lr_scale": scale} | ({} if decay is None else {"weight_decay": decay})
            for (scale, decay, _), members in groups.items()
        ]
