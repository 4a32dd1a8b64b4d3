"""The task for models that compute their own loss, as Hugging Face's do."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from expt._base.validation import Label, check_value
from expt.data.batches import is_graph, named_fields
from expt.data.samples import target_name
from expt.errors import ConfigError, DataError
from expt.tasks.calling import fitted, logits_of, parameters_of, rows_of, unwrapped
from expt.tasks.protocols import Output

MeanOver = Literal["auto", "samples", "tokens", "next_tokens"]


def _call_by_name(model: nn.Module, batch: Any) -> Any:
    if (fields := named_fields(batch)) is None:
        raise DataError(
            f"task=model_loss calls model(**batch), but the batch is a {type(batch).__name__}. Make each sample a dict "
            "with the names of the model's arguments."
        )
    named = dict(fields)
    if "label" in named and "labels" not in named and parameters_of(model).keys() & {"label", "labels"} == {"labels"}:
        named["labels"] = named.pop("label")  # as the hub's data sets call it
    return model(**fitted(model, ([], named))[1])


def predict_by_name(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """Compute the logits of a batch without labels, by calling `model(**batch)`."""
    if missing := [name for name, is_required in parameters_of(model).items() if is_required and name not in batch]:
        raise DataError(f"the model's forward needs {missing[0]}; give that a default, and return `logits` without it")
    return logits_of(_call_by_name(model, batch))


def _loss_of(output: Any, batch: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError(
            f"task=model_loss needs an output with a `loss` of one number, but the model's {type(output).__name__} has "
            f"none. Hugging Face's models need `labels` for that; the batch has {', '.join(named_fields(batch) or ())}."
        )
    return loss.float().reshape(())


def _count_samples(columns: list[Any]) -> int:
    return next(len(each) for each in columns if isinstance(each, list | tuple) or len(getattr(each, "shape", ())))


def _predicts_next_token(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not getattr(model.config, "is_encoder_decoder", False)


class ModelLoss:
    """The task for a model that computes its own loss, as Hugging Face's do.

    It calls `model(**batch)` and takes the output's `loss`, which must be a mean.

    Args:
        mean_over: What that loss is the mean of, so that batches add up exactly. `tokens` are the `labels` other than
            `ignore_index`, and `next_tokens` leaves out each row's first. `auto` takes `samples`, unless each sample
            has a row of whole-number labels. Then it takes `next_tokens` for a Hugging Face decoder, and else `tokens`.
        ignore_index: The label that does not count.
        extra_metrics: Metrics by name, expt's or torchmetrics'. They get the output's `logits` and the `labels`, with a
            row for each token that counts.
    """

    default_monitor = "val/loss"

    def __init__(
        self,
        *,
        mean_over: MeanOver = "auto",
        ignore_index: Label = -100,
        extra_metrics: Mapping[str, Any] | None = None,
    ) -> None:
        check_value("mean_over", mean_over, MeanOver)
        self.mean_over, self.ignore_index, self.extra_metrics = mean_over, ignore_index, extra_metrics
        self.metrics = dict(extra_metrics or {})

    def _mean_over(self, model: nn.Module, labels: Any) -> MeanOver:
        has_tokens = isinstance(labels, Tensor) and not labels.is_floating_point() and labels.shape[1:].numel() > 1
        if self.mean_over == "auto":
            if not has_tokens:
                return "samples"
            return "next_tokens" if _predicts_next_token(unwrapped(model)) else "tokens"
        if self.mean_over != "samples" and not isinstance(labels, Tensor):
            raise ConfigError(f"task.mean_over={self.mean_over} counts the batch's `labels`, but it has none.")
        return self.mean_over

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        output = _call_by_name(model, batch)
        loss, fields = _loss_of(output, batch), {k: rows_of(v) for k, v in (named_fields(batch) or {}).items()}
        labels, logits = fields.get(target_name(fields) or "labels"), logits_of(output)
        logits = logits if isinstance(logits, Tensor) and logits.ndim else None
        if (mean_over := self._mean_over(model, labels)) == "samples":
            count = batch.num_graphs if is_graph(batch) else _count_samples([labels, *fields.values()])
            return Output(loss * count, count, logits, labels)
        assert labels is not None
        skipped = int(mean_over == "next_tokens")
        counted = (labels := labels[:, skipped:]) != self.ignore_index
        tokens = counted.sum()
        summed = torch.where(tokens > 0, loss, 0.0) * tokens  # the mean of nothing is NaN
        if not self.metrics or logits is None or model.training:
            return Output(summed, tokens)
        return Output(summed, tokens, logits[:, : logits.shape[1] - skipped][counted].float(), labels[counted])
