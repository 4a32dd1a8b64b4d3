"""Scoring a split: sums over every sample, added across the ranks and divided once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from expt._base.seeding import Draw, derive_seed
from expt.data.loader import Loader, MicroBatch
from expt.dist.collectives import all_gather_objects, all_reduce_max, broadcast
from expt.dist.environment import rank
from expt.engine.averages import Averages
from expt.engine.train_module import EvalModule
from expt.errors import ConfigError, DataError
from expt.log.reporter import class_labels
from expt.tasks.metrics import Gathered
from expt.tasks.protocols import Metric, Output, metrics_of


@dataclass
class Scores:
    values: dict[str, float] = field(default_factory=dict)
    matrices: dict[str, Tensor] = field(default_factory=dict)

    def add(self, name: str, score: Tensor, class_names: Sequence[str]) -> None:
        if score.ndim == 0:
            self.values[name] = float(score)
        elif score.ndim == 1:
            labels = class_labels(class_names, len(score))
            self.values |= {f"{name}/{label}": value for label, value in zip(labels, score.tolist(), strict=True)}
        else:
            self.matrices[name] = score


class _MetricSums:
    """What this rank's batches add to the scores."""

    def __init__(self, metrics: Mapping[str, Metric | Gathered]) -> None:
        self.samples = 0
        self._metrics, self._averages = metrics, Averages()
        self._sums: dict[str, Tensor] = {}
        self._keeps_outputs = any(isinstance(metric, Gathered) for metric in metrics.values())
        self._outputs: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, batch: MicroBatch, output: Output) -> None:
        self.samples += (size := len(batch.indices))
        self._averages.add("loss", output.loss, output.weight)
        for name, value in output.values.items():
            self._averages.add(name, value * size, size)
        if self._metrics and output.prediction is None:
            raise ConfigError("The task has metrics, so its Output needs a prediction and a target.")
        if self._keeps_outputs:
            self._outputs[batch.number] = output.prediction.cpu(), output.target.cpu()
        for name, metric in self._metrics.items():
            if not isinstance(metric, Gathered):
                part = metric.sums(output.prediction, output.target)
                if part.is_floating_point() and part.device.type != "mps":  # which has no float64
                    part = part.double()
                self._sums[name] = self._sums[name] + part if name in self._sums else part

    def scores(self) -> dict[str, Tensor]:
        """Of all ranks' batches; empty if there were none."""
        scores = {name: torch.tensor(value, dtype=torch.float64) for name, value in self._averages.take().items()}
        sums = all_gather_objects({name: total.cpu().double() for name, total in self._sums.items()})
        outputs = dict(item for each in all_gather_objects(self._outputs) for item in each.items())
        columns = [torch.cat(column) for column in zip(*(outputs[number] for number in sorted(outputs)), strict=True)]
        for name, metric in self._metrics.items() if scores else ():
            if isinstance(metric, Gathered):
                scores[name] = torch.as_tensor(metric.function(*columns), dtype=torch.float64)
            else:
                scores[name] = metric.score(torch.stack([each[name] for each in sums if each]).sum(dim=0))
        return scores


def evaluate(
    module: EvalModule,
    loader: Loader,
    split: str,
    class_names: Sequence[str],
    after_batch: Callable[[str, int], None],
    on_output: Callable[[MicroBatch, Output], None] | None = None,
) -> Scores:
    """Scores under `split/`, and those of the averaged weights under `split_ema/`. All ranks get the same.

    `after_batch` gets that prefix and the count of this rank's samples so far, equally often on every rank.
    """
    scores = Scores()

    def score(prefix: str) -> None:
        sums = _MetricSums(metrics_of(module.task))
        for batch in _in_lockstep(loader.evaluation(split), pads=module.strategy.is_sharded):
            if batch is not None:
                output = module.forward(batch.data, derive_seed(0, Draw.EVAL_FORWARD, batch.number))
                if not batch.is_padding:
                    sums.add(batch, output)
                    if on_output is not None:
                        on_output(batch, output)
            after_batch(prefix, sums.samples)
        if not (found := broadcast(sums.scores())):  # a user's metric need not give every rank the same
            raise DataError(f"The {split} split is a stream that gave no samples. Its __iter__ must start it anew.")
        for name, value in found.items():
            scores.add(f"{prefix}/{name}", value, class_names)

    with module.evaluating():
        score(split)
        if module.ema is not None:
            with module.ema.applied():
                score(f"{split}_ema")
    return scores


def _in_lockstep(batches: Iterator[MicroBatch], pads: bool) -> Iterator[MicroBatch | None]:
    """As many on every rank. One that has run out gets None or, if the others need it to take part, padding."""
    while True:
        batch = next(batches, None)
        source, some_lack = all_reduce_max([-1 if batch is None else rank(), batch is None])
        if source < 0:
            return
        padding = broadcast(batch and replace(batch, is_padding=True), source) if pads and some_lack else None
        yield batch or padding
