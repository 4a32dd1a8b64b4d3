"""One optimizer step: accumulate, unscale, clip, then update or skip."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from expt.dist.collectives import all_sum, broadcast
from expt.dist.launchers import rank, world_size
from expt.engine.averages import Value, read_back
from expt.engine.finite import BufferGuard
from expt.engine.forward import Forward
from expt.engine.gradients import Gradients
from expt.engine.parts import Parts
from expt.engine.profiler import Profiler
from expt.engine.reader import Batch
from expt.engine.state import TrainState
from expt.seeding import Draw, derive_seed


@dataclass
class Outcome:
    loss: float  # the mean
    grad_norm: float  # before clipping
    buffers: float  # zero, or NaN if one is not finite
    terms: list[tuple[str, float, float]]  # names, sums and weights, to be logged
    applied: bool = False
    overflowed: bool = False  # only fp16's loss scale was too high, which is how it finds its level

    def culprit(self) -> str:
        """What was not finite in a step that was not applied."""
        if not math.isfinite(self.loss):
            return "the loss"
        return "a buffer" if math.isfinite(self.grad_norm) else "a gradient"


class Stepper:
    def __init__(self, state: TrainState, parts: Parts, forward: Forward, seed: int, profiler: Profiler) -> None:
        self._parts, self._forward, self._seed, self._profiler = parts, forward, seed, profiler
        self._optimizer, self._strategy, self._ema = state.optimizer, state.strategy, state.ema
        self._scaler = state.precision.scaler
        self._gradients = Gradients(state.optimizer.parameters, parts.settings, parts.create_graph)
        self._guard = BufferGuard(state.model)

    def __call__(self, batch: Batch, step: int, rate: float) -> Outcome:
        self._profiler.enter("optimizer")
        self._optimizer.set_rate(rate)
        self._guard.remember()
        outcome = self._compute_gradients(batch, step)
        # All ranks have the same three numbers, and so skip together.
        outcome.applied = math.isfinite(outcome.loss + outcome.grad_norm + outcome.buffers)
        if outcome.applied:
            self._update(batch, step, outcome.loss)
            self._profiler.enter("communication")
            self._strategy.share_buffers()
            self._profiler.enter("optimizer")
            if self._ema is not None:
                self._ema.update()
        else:
            self._guard.restore()
            outcome.overflowed = self._scaler.get_scale() > 1 and math.isfinite(outcome.loss)
        self._scaler.update()
        return outcome

    def _update(self, batch: Batch, step: int, loss: float) -> None:
        if not self._parts.needs_closure:
            self._optimizer.step()
            return
        known = [loss]

        def closure() -> Any:
            return torch.tensor(known.pop() if known else self._compute_gradients(batch, step).loss)

        self._optimizer.inner.step(closure)

    def _compute_gradients(self, batch: Batch, step: int) -> Outcome:
        self._gradients.clear()
        total, weight, logged = self._accumulate(batch, step)
        self._profiler.enter("communication")
        sums = self._over_ranks([total, weight, self._guard.alarm()])
        self._profiler.enter("optimizer")
        self._scaler.unscale_(self._optimizer.inner)
        # The one wait for the device in a step. The rest is arithmetic in Python, which is faster on single numbers.
        loss, all_weight, buffers, *rest = read_back([*sums, *[each[1] for each in logged], *self._gradients.norms()])
        divisor = all_weight if all_weight > 0 else 1.0  # a batch may hold only ignored labels
        factor = batch.size * world_size() / divisor  # the ranks' gradients were averaged
        grad_norm = self._gradients.rescale_and_clip(factor, rest[len(logged) :])
        terms = [(name, mean * samples, float(samples)) for (name, _, samples), mean in zip(logged, rest, strict=False)]
        terms = terms if rank() else [("loss", loss, all_weight), *terms, ("grad_norm", grad_norm, 1.0)]
        return Outcome(loss / divisor, grad_norm, buffers, terms)

    def _accumulate(self, batch: Batch, step: int) -> tuple[Value, Value, list[tuple[str, Value, int]]]:
        """This rank's passes. Returns their summed loss and weight, and the task's values with their sample counts."""
        passes = list(zip(batch.numbers, batch.parts, strict=True))
        if self._strategy.trains_in_step:
            self._profiler.enter("communication")
            passes += _stand_in(batch)
        if not passes:
            self._profiler.enter("communication")
            self._scaler.scale(torch.zeros((), device=self._parts.device))  # which is what sets the scaler up
            self._strategy.sit_out()
        total: Value = 0.0
        weight: Value = 0.0
        logged: list[tuple[str, Value, int]] = []
        for index, (number, part) in enumerate(passes):
            counts = index < len(batch.parts)
            with self._strategy.accumulating(is_last=index == len(passes) - 1):
                self._profiler.enter("forward")
                output = self._forward(part, derive_seed(self._seed, Draw.TRAIN_FORWARD, step, number))
                self._profiler.enter_backward(output.loss)
                # The true divisor is known only after the last micro-batch; this one keeps fp16 in range.
                self._backward(self._scaler.scale(output.loss), 1 / batch.size if counts else 0.0)
            if counts:
                loss = output.loss.detach().float()
                total, weight = (total + loss, weight + output.weight) if index else (loss, output.weight)
                logged += [(name, value, len(batch.samples[number])) for name, value in output.values.items()]
        return total, weight, logged

    def _backward(self, loss: Tensor, share: float) -> None:
        start = torch.full_like(loss, share)  # anew each time, as it may become a parameter's gradient
        if not self._parts.create_graph:
            loss.backward(start)
            return
        with warnings.catch_warnings():  # of a reference cycle, which clearing the gradients breaks
            warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph")
            loss.backward(start, create_graph=True)

    def _over_ranks(self, own: list[Value]) -> list[Value]:
        if world_size() == 1:
            return own
        tensors = [torch.as_tensor(each, dtype=torch.float32, device=self._parts.device) for each in own]
        return list(all_sum(torch.stack([each.detach().reshape(()) for each in tensors])))


def _stand_in(batch: Batch) -> list[tuple[int, Any]]:
    """For a rank that is a micro-batch short: rank 0's last, which is non-finite only if the step is anyway."""
    if len(batch.samples) % world_size() == 0:
        return []
    last = broadcast([] if rank() else [(batch.numbers[-1], batch.parts[-1])])
    return last if rank() >= len(batch.samples) % world_size() else []
