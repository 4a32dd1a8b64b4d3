"""Tasks that answer yes or no, to one question or to several. Their metrics take probabilities, and 0 or 1."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from expt._base.transfers import on_host
from expt._base.validation import Fraction, PositiveAmount
from expt.errors import ConfigError, DataError
from expt.tasks.calling import call_model, one_tensor, shaped_like, target_of
from expt.tasks.class_axis import with_classes_second
from expt.tasks.metrics import Gathered, Mean, precise
from expt.tasks.protocols import Output


def _by_label(values: Tensor, has_labels: bool) -> Tensor:
    """Arrange answers as (labels, answers)."""
    return values.movedim(1, 0).flatten(1) if has_labels else values.reshape(1, -1)


def _is_right(threshold: float, has_labels: bool, probabilities: Tensor, target: Tensor) -> Tensor:
    hits = (probabilities > threshold) == target.bool()
    return hits.all(dim=1) if has_labels else hits


@dataclass(frozen=True)
class _F1:
    """A metric: the mean F1 of the labels, or with `pools` that of all their answers. It is 0 without any yes."""

    threshold: float
    has_labels: bool
    pools: bool = False
    higher_is_better: ClassVar[bool] = True

    def sums(self, prediction: Tensor, target: Tensor) -> Tensor:
        said, true = (_by_label(each, self.has_labels) for each in (prediction > self.threshold, target.bool()))
        return torch.stack([2 * (said & true).sum(dim=1), said.sum(dim=1) + true.sum(dim=1)])

    def score(self, sums: Tensor) -> Tensor:
        sums = sums.sum(dim=1) if self.pools else sums
        return (sums[0] / sums[1].clamp(min=1)).mean()


def _counts_above(probabilities: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Count the true and the false positives at each distinct threshold, from the highest down."""
    ranked, order = probabilities.sort(descending=True)
    ends = ranked.unique_consecutive(return_counts=True)[1].cumsum(0)
    true = target[order].double().cumsum(0)[ends - 1]
    return true, ends - true


def _auroc(true: Tensor, false: Tensor) -> Tensor:
    from_origin = partial(nn.functional.pad, pad=(1, 0))
    return torch.trapezoid(from_origin(true), from_origin(false)) / (true[-1] * false[-1])


def _average_precision(true: Tensor, false: Tensor) -> Tensor:
    return (true.diff(prepend=true.new_zeros(1)) * true / (true + false)).sum() / true[-1]


def _ranking(area: Callable[[Tensor, Tensor], Tensor], has_labels: bool, prediction: Tensor, target: Tensor) -> Tensor:
    """Average the area under a curve over the labels for which it is defined."""
    if isinstance(prediction, list):  # masks of varying sizes, without their batch axis
        columns = ([_by_label(row[None], has_labels) for row in side] for side in (prediction, target))
        prediction, target, has_labels = *(torch.cat(side, dim=1).T for side in columns), True
    if prediction.isnan().any():
        return torch.tensor(torch.nan)
    labels = zip(_by_label(prediction, has_labels), _by_label(target, has_labels), strict=True)
    return torch.stack([area(*_counts_above(*label)) for label in labels]).nanmean()


class Binary:
    """The task of answering yes or no, with the scores `acc`, `f1`, `auroc` and `ap`.

    The model gives one logit for each answer, or two, of no and of yes. Targets are 0 and 1, or probabilities.

    Args:
        threshold: The probability above which the answer is yes.
        pos_weight: Multiplies the loss of the targets that are yes.
        ranking: Whether to report `auroc` and `ap`, for which evaluation keeps every probability in memory.
        extra_metrics: Further metrics by name, expt's or torchmetrics'. They get probabilities.
    """

    default_monitor = "val/acc"
    _has_labels = False

    def __init__(
        self,
        *,
        threshold: Fraction = 0.5,
        pos_weight: PositiveAmount | Sequence[PositiveAmount] | None = None,
        ranking: bool = True,
        extra_metrics: Mapping[str, Any] | None = None,
    ) -> None:
        self.threshold, self.pos_weight, self.ranking = threshold, pos_weight, ranking
        self.extra_metrics, has_labels = extra_metrics, self._has_labels
        self.metrics: dict[str, Any] = {
            "acc": Mean(partial(_is_right, threshold, has_labels), True),
            "f1": _F1(threshold, has_labels),
        }
        if has_labels:
            self.metrics["micro_f1"] = _F1(threshold, True, pools=True)
            self.metrics["label_acc"] = Mean(partial(_is_right, threshold, False), True)
        if ranking:
            self.metrics["auroc"] = Gathered(partial(_ranking, _auroc, has_labels), True)
            self.metrics["ap"] = Gathered(partial(_ranking, _average_precision, has_labels), True)
        self.metrics |= extra_metrics or {}

    def _logits_and_target(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        target = target[:, 0] if target.shape[1:] == (1,) else target
        if target.ndim == 2:
            raise DataError(f"Each sample has {target.shape[1]} targets. For several labels, use task=multilabel.")
        if output.shape[1:2] == (2,) and output.numel() == 2 * target.numel():
            output = output[:, 1] - output[:, 0]
        return shaped_like(target, output, "task=binary needs one logit for each target, or two."), target

    def _pos_weight(self, logits: Tensor) -> Tensor | None:
        if self.pos_weight is None:
            return None
        weights, labels = torch.tensor(self.pos_weight, dtype=logits.dtype), logits.shape[1] if self._has_labels else 1
        if weights.ndim and len(weights) != labels:
            raise ConfigError(f"task.pos_weight has {len(weights)} entries. Give one, or one for each of {labels}.")
        return weights.reshape(-1, *[1] * (logits.ndim - 2)).to(logits.device, non_blocking=logits.is_cuda)

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        output, target = one_tensor(call_model(model, batch), type(self).__name__), target_of(batch)
        if self._has_labels:
            output, target = with_classes_second(model, batch, *self._logits_and_target(output, target))
        elif output.numel() == 2 * target.numel():
            output, target = with_classes_second(model, batch, output, target)
        logits, target = self._logits_and_target(output, target)
        seen, target = on_host(target).to(logits.dtype), target.to(logits.dtype)
        if len(wrong := seen[~((seen >= 0) & (seen <= 1))]):
            raise DataError(
                f"A target is {float(wrong[0]):g}, but this task takes 0 for no and 1 for yes. Change the labels; "
                "for more than two classes, use task=classification."
            )
        loss = nn.functional.binary_cross_entropy_with_logits(
            logits, target, reduction="sum", pos_weight=self._pos_weight(logits)
        )
        probabilities, answers = precise(logits.detach()).sigmoid(), (target > 0.5).long()
        hits = _is_right(self.threshold, self._has_labels, probabilities, answers)
        values = {"acc": hits.float().mean()} if model.training else {}
        return Output(loss, logits.numel(), probabilities, answers, values)


class Multilabel(Binary):
    """The task of answering yes or no for each of several labels.

    The model gives logits (samples, labels), and a target has a 0 or a 1 for each label. The scores are `f1`,
    `micro_f1`, `acc` (every label right), `label_acc`, `auroc` and `ap`.

    Args:
        pos_weight: Multiplies the loss of the targets that are yes. It may be a list, with a number for each label.
    """

    default_monitor = "val/f1"
    _has_labels = True

    def _logits_and_target(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if target.ndim < 2:
            raise DataError(
                "Each sample has one number as its target, but task=multilabel needs a 0 or a 1 for each label. "
                "For one answer use task=binary, and for one class of several task=classification."
            )
        return shaped_like(target, output, "task=multilabel needs a logit for each label."), target
