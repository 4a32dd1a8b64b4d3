"""The task of predicting numbers, and its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from expt._base.validation import PositiveAmount, check_value
from expt.tasks.calling import call_model, one_tensor, shaped_like, target_of
from expt.tasks.metrics import precise
from expt.tasks.protocols import Output

Loss = Literal["mse", "mae", "huber"]


@dataclass(frozen=True)
class MAE:
    """A metric: the mean absolute error.

    Targets of shape (samples, k) are k outputs, whose scores are averaged.
    """

    higher_is_better: ClassVar[bool] = False

    def sums(self, prediction: Tensor, target: Tensor) -> Tensor:
        outputs = target.shape[1] if target.ndim == 2 else 1
        y = precise(target).reshape(-1, outputs)
        errors = precise(shaped_like(target, prediction, "This metric needs one for each.")).reshape(y.shape) - y
        terms = [torch.ones_like(y), errors.abs(), errors.square(), y, y.square(), (y - y[:1]).abs()]
        return torch.stack(terms).sum(dim=1)

    def score(self, sums: Tensor) -> Tensor:
        return (sums[1] / sums[0]).mean()


class RMSE(MAE):
    """A metric: the root of the mean squared error. Several outputs are averaged, as by `MAE`."""

    def score(self, sums: Tensor) -> Tensor:
        return (sums[2] / sums[0]).sqrt().mean()


class R2(MAE):
    """A metric: the share of the targets' variance that the predictions explain.

    For constant targets it is 1 if they are met, and else 0. It is NaN where the targets vary by less than a millionth
    of their size, as its sums then hold only rounding.
    """

    higher_is_better = True

    def score(self, sums: Tensor) -> Tensor:
        count, _, squared_errors, total, squares, variation = sums
        spread = squares - total.square() / count
        without_spread = torch.where(variation == 0, (squared_errors == 0).to(sums), torch.nan)
        return torch.where(spread > 1e-12 * squares, 1 - squared_errors / spread, without_spread).mean()


class Regression:
    """The task of predicting numbers, with the scores `mae`, `rmse` and `r2`.

    The model's output is compared with the target as it is, in the target's own units. Both have the same shape, such
    as (samples,) or (samples, outputs).

    Args:
        loss: `mse`, `mae` or `huber`, for the squared, absolute or Huber error of each value.
        huber_delta: The error from which Huber's loss grows in a line.
        extra_metrics: Further metrics by name, expt's or torchmetrics'.
    """

    default_monitor = "val/mae"
    needs_fp32 = True  # bf16 has three digits, which is the precision of the answer here

    def __init__(
        self, *, loss: Loss = "mse", huber_delta: PositiveAmount = 1.0, extra_metrics: Mapping[str, Any] | None = None
    ) -> None:
        check_value("loss", loss, Loss)
        self.loss, self.huber_delta, self.extra_metrics = loss, huber_delta, extra_metrics
        self.metrics = {"mae": MAE(), "rmse": RMSE(), "r2": R2(), **(extra_metrics or {})}

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        target, output = target_of(batch), one_tensor(call_model(model, batch), "Regression")
        target = target[:, 0] if target.shape[1:] == (1,) else target
        prediction = shaped_like(target, output, "Regression needs one output for each value.")
        errors = prediction - target.to(prediction.dtype)
        if self.loss == "huber":
            losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), "none", self.huber_delta)
        else:
            losses = errors.square() if self.loss == "mse" else errors.abs()
        values = {"mae": errors.detach().abs().mean()} if model.training else {}
        return Output(losses.sum(), losses.numel(), prediction, target, values)
