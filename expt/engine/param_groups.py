"""`optim.groups`: which parameters get which rate and weight decay."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from torch import nn

from expt._base.patterns import matches
from expt._base.validation import Checked, NonNegativeFloat, Range, check_keys
from expt.errors import ConfigError, suggest

_RULE_KEYS: dict[str, Any] = {"match": str, "lr_scale": NonNegativeFloat, "weight_decay": NonNegativeFloat}
_NORMS = (nn.LayerNorm, nn.RMSNorm)  # the others have only vectors


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    """From input to output: the model's children, with its lists and sequences opened."""
    for child in model.children():
        is_container = isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        yield from child.children() if is_container else [child]


def _distances_from_output(model: nn.Module) -> dict[nn.Parameter, int]:
    """Norms count with the layer before them, and the model's own tokens and embeddings with the first."""
    depths: dict[nn.Parameter, int] = {}
    depth = -1
    for layer in _layers(model):
        fresh = [parameter for parameter in layer.parameters() if parameter not in depths]
        depth += not isinstance(layer, _NORMS) and any(parameter.ndim > 1 for parameter in fresh)
        depths |= dict.fromkeys(fresh, max(depth, 0))
    return {parameter: max(depth, 0) - depths.get(parameter, 0) for parameter in model.parameters()}


@dataclass(frozen=True)
class ParamGroups(Checked):
    """Each rule has `match`, a glob on parameter names or a module's name, and `lr_scale`, `weight_decay` or both.

    The first rule that matches a parameter applies. Its scale multiplies that of `layer_decay`.
    """

    decay_norms_and_biases: bool = False
    layer_decay: Annotated[float, Range(above=0, at_most=1)] | None = None
    rules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, rule in self.rules.items():
            check_keys(key := f"optim.groups.rules.{name}", rule, _RULE_KEYS, "a key of a rule")
            if "match" not in rule:
                raise ConfigError(f"{key}.match is missing. Set it to a module's name or a pattern like '*.bias'.")

    def _check_rules(self, model: nn.Module, has_weight_decay: bool) -> None:
        names = [name for name, _ in model.named_parameters()]
        for name, rule in self.rules.items():
            if "weight_decay" in rule and not has_weight_decay:
                raise ConfigError(f"optim.groups.rules.{name} sets weight_decay, which this optimizer does not have.")
            if not any(matches(parameter, rule["match"]) for parameter in names):
                modules = [module for module, _ in model.named_modules() if module]
                raise ConfigError(
                    f"optim.groups.rules.{name}.match={rule['match']} matches no parameter of the model. "
                    + suggest(rule["match"], modules + names)
                )

    def split(self, model: nn.Module, has_weight_decay: bool) -> list[dict[str, Any]]:
        """Groups for an optimizer, each with its `lr_scale`."""
        self._check_rules(model, has_weight_decay)
        distances = _distances_from_output(model)
        in_norms = {p for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters()}
        exempt: Collection[str] = getattr(
            model, "no_weight_decay", set
        )()  # timm's convention, for tokens and embeddings
        groups: dict[tuple[float, float | None], list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            rule = next((rule for rule in self.rules.values() if matches(name, rule["match"])), {})
            scale = rule.get("lr_scale", 1.0) * (self.layer_decay or 1.0) ** distances[parameter]
            small = parameter.ndim < 2 or name.rpartition(".")[2] == "bias" or parameter in in_norms
            spared = has_weight_decay and (name in exempt or (small and not self.decay_norms_and_biases))
            groups.setdefault((scale, rule.get("weight_decay", 0.0 if spared else None)), []).append(parameter)
        if not groups:
            raise ConfigError("The model has no trainable parameters.")
        return [
            {"params": parameters, "lr_scale": scale} | ({} if decay is None else {"weight_decay": decay})
            for (scale, decay), parameters in groups.items()
        ]
