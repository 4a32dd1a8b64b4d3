"""The task for a model that computes its own loss, and the trial that finds out what that loss is the mean of."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from expt._base.compat import ctc_frames
from expt._base.seeding import Draw, derive_seed, seed_globals
from expt._base.validation import Label, check_value
from expt.data.batches import is_graph, named_fields
from expt.data.samples import target_name
from expt.dist.collectives import is_sharded
from expt.dist.environment import world_size
from expt.errors import ConfigError, DataError, ExptError
from expt.tasks.calling import call_by_name, device_of, leaving_no_trace, logits_of, rows_of, unwrapped
from expt.tasks.metrics import Labelling
from expt.tasks.protocols import Output

MeanOver = Literal["auto", "samples", "tokens", "next_tokens", "nothing"]
Fields = dict[str, Any]
Group = tuple[Any, Sequence[Any]]  # a batch, and its samples as batches of their own if those are at hand
Within = Callable[[Callable[[], Any]], Any]  # makes a call of the model as the run's strategy needs it
_USUAL_PADDING = (-100, 0, -1, 1, 255)
_REPEATS = 8  # of a loss that is drawn at random
_ASK = (
    "Say what it is the mean of: task.mean_over=samples, tokens or next_tokens, or nothing if it is a sum. If it is "
    "none of those, scores will vary with the size of a batch, unless you write a task that sums the loss."
)


def _fields_of(batch: Any) -> Fields:
    return {name: rows_of(value) for name, value in (named_fields(batch) or {}).items()}


def _labels_name(fields: Fields) -> str:
    return target_name(fields) or "labels"


def _loss_of(output: Any, batch: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError(
            f"task=model_loss needs an output with a `loss` of one number, but the model's {type(output).__name__} has "
            f"none. Hugging Face's models need `labels` for that; the batch has {', '.join(named_fields(batch) or ())}."
        )
    return loss.float().reshape(())


def _count_samples(batch: Any) -> int:
    if is_graph(batch):
        return int(batch.num_graphs)
    fields = _fields_of(batch)
    columns: list[Any] = [fields.get(_labels_name(fields)), *fields.values()]
    return next(len(each) for each in columns if isinstance(each, list | tuple) or len(getattr(each, "shape", ())))


@dataclass(frozen=True)
class _Divisor:
    """What a model divides its summed loss by: the samples, or the entries of a `field` that are not `ignored`."""

    field: str | None = None
    ignored: int = -100
    skipped: int = 0  # at the start of each row
    is_sum: bool = False  # it does not divide at all

    def of(self, batch: Any) -> Tensor | int:
        if self.field is None:
            return _count_samples(batch)
        if not isinstance(values := _fields_of(batch).get(self.field), Tensor):
            raise ConfigError(f"task.mean_over counts the batch's `{self.field}`, but it has none.")
        values = values[:, self.skipped :] if self.skipped else values
        is_unsigned = values.dtype in (torch.uint8, torch.bool)  # in which a negative number would wrap around
        return ((values.long() if is_unsigned else values) != self.ignored).sum()


@dataclass(frozen=True)
class _Layout:
    """How the logits lie beside the labels."""

    class_axis: int = -1
    shift: int = 0  # 1 where each token's logits are those of the next label

    def aligned(self, logits: Any, labels: Any) -> tuple[Tensor, Tensor] | None:
        """The logits with their classes last, and the labels that they predict. None if their shapes do not fit."""
        if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)) or labels.is_floating_point():
            return None
        if logits.ndim < 2 + self.shift or (logits := logits.movedim(self.class_axis, -1)).shape[:-1] != labels.shape:
            return None
        return (logits[:, :-1], labels[:, 1:]) if self.shift else (logits, labels)


@dataclass(frozen=True)
class _Pass:
    """A batch as the model was given it, with the model's loss and its logits."""

    batch: Any
    loss: float
    logits: Any = None


def _sliced(batch: Any, row: int) -> Fields:
    """One sample of a batch, as a batch. It keeps its padding, and whatever the collate function drew."""
    size = _count_samples(batch)
    return {
        name: value[row : row + 1] if _has_rows(value, size) else value for name, value in _fields_of(batch).items()
    }


def _has_rows(value: Any, size: int) -> bool:
    return len(value) == size if isinstance(value, list | tuple) else getattr(value, "shape", ())[:1] == (size,)


def _can_be_sliced(batch: Any, size: int) -> bool:
    sized = [each for each in _fields_of(batch).values() if isinstance(each, Tensor | list | tuple | Mapping)]
    return not is_graph(batch) and all(_has_rows(each, size) or getattr(each, "ndim", 1) == 0 for each in sized)


def _misfit(divisor: _Divisor, whole: _Pass, parts: Sequence[_Pass]) -> float:
    """How far the loss of a batch is from what its parts add up to, as a share of it."""
    counts = [1 if divisor.is_sum else int(divisor.of(part.batch)) for part in parts]
    total = sum(part.loss * count for part, count in zip(parts, counts, strict=True) if count)
    error = abs(total / (1 if divisor.is_sum else max(1, sum(counts))) - whole.loss)
    return math.inf if math.isnan(error) else error / (abs(whole.loss) or 1.0)


def _leeway(whole: _Pass, parts: Sequence[_Pass]) -> float:
    """The misfit that is small beside how the parts differ, or beside the rounding of a loss near zero."""
    losses = [part.loss for part in parts if math.isfinite(part.loss)] or [0.0]
    return (0.005 * (max(losses) - min(losses)) + 2e-7) / (abs(whole.loss) or 1.0)


def _cross_entropies(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    counted = (labels >= 0) & (labels < logits.shape[-1]) & (labels != ignored)
    return nn.functional.cross_entropy(logits[counted].float(), labels[counted].long(), reduction="none")


@contextlib.contextmanager
def _without_zero_layers(model: nn.Module) -> Iterator[None]:
    """Fill the layers that start at zero for a moment. They would give all samples one loss, which tells nothing."""
    zeros = [p for p in model.parameters() if p.ndim > 1 and p.is_floating_point() and not (is_sharded(p) or p.any())]
    seed_globals(0, device_of(model))
    kept = [each.clone() for each in zeros]
    try:
        for each in zeros:
            each.normal_(std=0.1)
        yield
    finally:
        for each, values in zip(zeros, kept, strict=True):
            each.copy_(values)


@contextlib.contextmanager
def _forgetting(model: nn.Module) -> Iterator[None]:
    """Put back the attributes and buffers that a pass replaces, such as the state of a recurrent layer."""
    kept = [(each, dict(vars(each)), dict(each.named_buffers(recurse=False))) for each in model.modules()]
    try:
        yield
    finally:
        for module, attributes, buffers in kept:
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                setattr(module, name, buffer)


class _Trial:
    """Compares the loss of batches with the losses of their samples. `run(batch, seed)` makes one pass."""

    def __init__(self, model: nn.Module, run: Callable[[Any, int], _Pass], ignore_index: int) -> None:
        self._model, self._run, self._ignore_index = model, run, ignore_index
        types = {each.dtype for each in model.parameters() if each.is_floating_point()}
        self._rounding = max((torch.finfo(each).eps for each in types - {torch.float64}), default=1.2e-7)
        self._noise = max(2e-5, self._rounding)

    def divisors(self, batch: Any, shift: int) -> list[_Divisor]:
        """All that a loss on such batches may be divided by. Of those that fit equally, the first is the likeliest."""
        fields = {name: each for name, each in _fields_of(batch).items() if isinstance(each, Tensor) and each.ndim}
        labels = _labels_name(fields)
        found = [
            _Divisor(name, ignored, skipped)
            for name in sorted(fields, key=lambda name: (name != labels, "mask" not in name))
            for ignored in ((0, 1) if "mask" in name else dict.fromkeys((self._ignore_index, *_USUAL_PADDING)))
            for skipped in ((shift, 1 - shift) if fields[name].ndim == 2 else (0,))
            if name == labels or ignored == self._ignore_index or not fields[name].is_floating_point() or "mask" in name
        ]
        first = found[:1] if labels in fields else []
        return [*first, _Divisor(), *found[len(first) :], _Divisor(is_sum=True)]

    def layout(self, passes: Sequence[_Pass]) -> _Layout | None:
        """The layout in which the cross-entropy of single samples is the model's loss, if there is one."""

        def misfit(layout: _Layout, each: _Pass) -> float:
            fields = _fields_of(each.batch)
            if (pair := layout.aligned(each.logits, fields.get(_labels_name(fields)))) is None:
                return math.inf
            losses = _cross_entropies(*pair, self._ignore_index)
            return min(abs(float(loss) / each.loss - 1) for loss in (losses.sum() / max(1, len(losses)), losses.sum()))

        passes = [each for each in passes if math.isfinite(each.loss) and each.loss]
        layouts = [_Layout(), _Layout(shift=1), _Layout(class_axis=1), _Layout(class_axis=1, shift=1)]
        misfits = {layout: max((misfit(layout, each) for each in passes), default=math.inf) for layout in layouts}
        best = min(layouts, key=misfits.__getitem__)
        return best if misfits[best] < self._noise else None

    def find(self, groups: Sequence[Group], shift: int) -> tuple[_Divisor, _Layout | None]:
        """Find the divisor and the layout. `shift` is the likelier one."""
        wholes = [replace(self._run(batch, 0), logits=None) for batch, _ in groups]
        again = self._run(groups[0][0], 1).loss
        is_random = abs(again - wholes[0].loss) > self._noise * abs(again)
        sizes = [len(singles) or _count_samples(batch) for batch, singles in groups]
        readings = [[singles for _, singles in groups]] if groups[0][1] else []
        if all(_can_be_sliced(whole.batch, size) for whole, size in zip(wholes, sizes, strict=True)):
            # A model's answer may depend on its padding, which a slice keeps.
            readings.append([[_sliced(w.batch, row) for row in range(n)] for w, n in zip(wholes, sizes, strict=True)])
        for reading in reversed(readings):
            parts, layout = self._passes_of(reading)
            divisors = self.divisors(wholes[0].batch, layout.shift if layout else shift)
            if layout is not None:
                name = _labels_name(_fields_of(wholes[0].batch))
                divisors = [each for each in divisors if each.field != name or each.skipped == layout.shift]
            choose = self._of_random_loss if is_random else self._best_fit
            if (divisor := choose(divisors, wholes, parts)) is not None:
                return divisor, layout
        cause = "is drawn at random" if is_random else "on a batch is no mean or sum of its losses on the samples"
        raise ConfigError(f"task=model_loss cannot find out what the model averages over: its loss {cause}. {_ASK}")

    def _passes_of(self, reading: Sequence[Sequence[Any]]) -> tuple[list[list[_Pass]], _Layout | None]:
        parts, layout = [], None
        for singles in reading:
            passes = [self._run(single, 0) for single in singles]
            layout = layout or self.layout(passes)
            parts.append([replace(each, logits=None) for each in passes])
        return parts, layout

    def _best_fit(self, divisors: list[_Divisor], wholes: list[_Pass], parts: list[list[_Pass]]) -> _Divisor | None:
        pairs = [(whole, own) for whole, own in zip(wholes, parts, strict=True) if math.isfinite(whole.loss)]
        if not pairs:
            return divisors[0]  # the run stops at such losses, and says why
        misfits = {
            divisor: max(errors)
            for divisor in divisors
            if max(errors := [_misfit(divisor, *pair) for pair in pairs]) < math.inf
            and all(error <= self._noise + _leeway(*pair) for error, pair in zip(errors, pairs, strict=True))
        }
        as_good = 2 * min(misfits.values(), default=0.0) + max(3e-7, self._rounding / 16)
        return next((divisor for divisor, misfit in misfits.items() if misfit <= as_good), None)

    def _of_random_loss(
        self, divisors: list[_Divisor], wholes: list[_Pass], parts: list[list[_Pass]]
    ) -> _Divisor | None:
        """Tell a mean from a sum, which is all that noise allows. So the samples must be alike in every count."""
        usual = [each for each in divisors if each.ignored == self._ignore_index or "mask" in (each.field or "")]
        if any(len({int(each.of(part.batch)) for own in parts for part in own}) > 1 for each in usual):
            return None
        together = apart = 0.0
        for seed, (whole, own) in itertools.product(range(_REPEATS), zip(wholes, parts, strict=True)):
            together += self._run(whole.batch, seed).loss
            apart += sum(self._run(part.batch, seed).loss for part in own) / len(own)
        ratio, size = together / apart if apart else math.nan, len(parts[0])
        if 0.7 < ratio < 1.3:
            return _Divisor()
        return _Divisor(is_sum=True) if 0.8 < ratio / size < 1.3 else None


def needs_autocast(model: nn.Module) -> bool:
    """Whether a model has weights in half precision. Without any, a trial runs in float32, which tells more."""
    return any(each.dtype in (torch.float16, torch.bfloat16) for each in model.parameters())


class _Caught(Exception):
    """Carries the arguments of a call out of the task."""


def _predicts_next_token(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not getattr(model.config, "is_encoder_decoder", False)


def _blank_in_padding(model: Any, logits: Any, mask: Any) -> Any:
    """Make a CTC model's frames beyond the end of each input blank, or a decoder would read letters in the padding."""
    if not isinstance(mask, Tensor) or getattr(logits, "ndim", 0) != 3:
        return logits
    if (frames := ctc_frames(model, mask.sum(dim=-1))) is None or model.config.pad_token_id is None:
        return logits
    blank = logits.new_full(logits.shape[-1:], -1e4)
    blank[model.config.pad_token_id] = 0
    is_padding = torch.arange(logits.shape[1], device=logits.device) >= frames[:, None]
    return torch.where(is_padding[..., None], blank, logits)


def _takes_sequences(metric: Any, ignored: int) -> bool:
    """Whether a metric is the user's own, and leaves out the ignored labels itself."""
    bases = {kind.__module__ for kind in type(metric).__mro__} - {"torchmetrics.metric"}
    is_own = not any(module.startswith(("expt.", "torchmetrics.")) for module in bases)
    return is_own and getattr(metric, "ignore_index", None) == ignored


class ModelLoss:
    """The task for a model that computes its own loss, as Hugging Face's do.

    It calls `model(**batch)` and takes the output's `loss`.

    Args:
        mean_over: What that loss is the mean of, so that batches add up exactly. `tokens` are the `labels` other than
            `ignore_index`, and `next_tokens` leaves out each row's first. `nothing` is for a loss that is a sum, which
            is then divided by the samples. `auto` finds out, from the losses of a few samples alone and in pairs.
        ignore_index: The label that does not count.
        extra_metrics: Metrics by name, expt's or torchmetrics'. They get the output's `logits` and the `labels`, with a
            row for each token that counts. If one of your own has the same `ignore_index` as an attribute, they get
            whole sequences as from `Classification`, with the classes on the second axis.
    """

    default_monitor = "val/loss"
    _divisor: _Divisor | None = None  # as a trial has found
    _layout: _Layout | None = None
    is_catching = False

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

    def _try(self, model: nn.Module, groups: Sequence[Group], within: Within) -> None:
        def run(batch: Any, number: int) -> _Pass:
            seed_globals(derive_seed(0, Draw.EVAL_FORWARD, number), device_of(model))
            with _forgetting(model):
                output = within(lambda: call_by_name(model, batch))
            return _Pass(batch, float(_loss_of(output, batch)), logits_of(output))

        try:
            with leaving_no_trace(model), _without_zero_layers(model):
                trial = _Trial(model, run, self.ignore_index)
                self._divisor, self._layout = trial.find(groups, int(_predicts_next_token(unwrapped(model))))
        except Exception as error:
            if not isinstance(error, ExptError):
                error.add_note("This happened in a trial of the loss on a few samples. Set task.mean_over to skip it.")
            raise

    def _as_called(self, model: nn.Module, batch: Any) -> tuple[nn.Module, Any]:
        """The model and the batch as a subclass would pass them on. None for the batch if it does not."""
        catching = copy.copy(self)
        catching.is_catching = True
        try:
            catching(model, batch)
        except _Caught as caught:
            return caught.args[0], caught.args[1]
        return model, None

    def try_on_samples(
        self, model: nn.Module, splits: Sequence[list[Any]], collate: Callable[[list[Any]], Any], within: Within
    ) -> None:
        """Find out what the model's loss is the mean of, from a few samples of each split. The engine calls this."""
        self._divisor = self._layout = None

        def called_with(*samples: Any) -> tuple[nn.Module, Any]:
            return self._as_called(model, collate(copy.deepcopy(list(samples))))

        def group(first: Any, second: Any) -> Group:
            try:
                whole = called_with(first, second)[1]
            except (RuntimeError, ValueError, DataError):  # of different sizes, for one at a time
                whole, second = called_with(first, first)[1], first
            return whole, [called_with(each)[1] for each in (first, second)]

        groups: list[Group] = []
        with leaving_no_trace(model):
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE), device_of(model))
            called, first = called_with(splits[0][0])
            if named_fields(first) is None:
                return
            for samples in splits:  # those that differ most in their counts tell most
                counted = sorted((self._counts(called_with(each)[1]), place) for place, each in enumerate(samples))
                order = [samples[place] for counts, place in counted if all(counts[:1])] or samples
                groups += [group(order[place % len(order)], order[(-1 - place) % len(order)]) for place in (0, 1)]
                if len(order) < len(samples):  # one has no labels
                    groups.append(group(samples[counted[0][1]], order[-1]))
        self._try(called, groups, within)

    def _counts(self, batch: Any) -> list[int]:
        """The sizes of a sample's fields without what may be padding, with that of its labels first."""
        fields = {name: each for name, each in _fields_of(batch).items() if isinstance(each, Tensor)}
        names = sorted(fields, key=lambda name: name != _labels_name(fields))
        padding = (self.ignore_index, *_USUAL_PADDING)
        return [int(_Divisor(name, ignored).of(batch)) for name in names for ignored in padding]

    def _divisor_for(self, model: nn.Module, batch: Any) -> _Divisor:
        if self.mean_over in ("samples", "nothing"):
            return _Divisor(is_sum=self.mean_over == "nothing")
        if self.mean_over != "auto":
            return _Divisor(_labels_name(_fields_of(batch)), self.ignore_index, int(self.mean_over == "next_tokens"))
        if self._divisor is None:  # the data is a stream, or another task calls this one
            if world_size() > 1 or _count_samples(batch) < 2:
                raise ConfigError(f"task=model_loss has no two samples to try the model's loss on. {_ASK}")
            inner, kind = unwrapped(model), getattr(device_of(model), "type", "cpu")
            with contextlib.nullcontext() if needs_autocast(inner) else torch.autocast(kind, enabled=False):
                torch.compiler.disable(self._try)(inner, [(batch, [])], lambda function: function())
        assert self._divisor is not None
        return self._divisor

    def __call__(self, model: nn.Module, batch: Any) -> Output:
        if self.is_catching:
            raise _Caught(model, batch)
        divisor = self._divisor_for(model, batch) if named_fields(batch) is not None else _Divisor()
        own, count = _loss_of(output := call_by_name(model, batch), batch), divisor.of(batch)
        mean = torch.where(count > 0, own, 0.0) if isinstance(count, Tensor) else own  # that of nothing is NaN
        loss, fields, logits = own if divisor.is_sum else mean * count, _fields_of(batch), logits_of(output)
        logits = logits if isinstance(logits, Tensor) and logits.ndim else None
        if model.training or not self.metrics:
            labels = fields.get(_labels_name(fields))
            has_tokens = isinstance(labels, Tensor) and labels.ndim > 1 and not labels.is_floating_point()
            return Output(loss, count) if has_tokens else Output(loss, count, logits, labels)
        if divisor.field is None:
            logits = _blank_in_padding(unwrapped(model), logits, fields.get("attention_mask"))
        return Output(loss, count, *self._for_metrics(logits, fields, divisor, mean))

    def _for_metrics(self, logits: Any, fields: Fields, divisor: _Divisor, mean: Tensor) -> tuple[Any, Any]:
        """A row of logits for each label that counts, where each label has one. Else both as they are."""
        labels = fields.get(name := _labels_name(fields))
        ignored = divisor.ignored if divisor.field == name else self.ignore_index
        layouts = [self._layout] if self._layout else [_Layout(axis, divisor.skipped) for axis in (-1, 1)]
        if self._layout is None and divisor.field is None and getattr(labels, "ndim", 0) > 1:
            layouts = []  # as with CTC, whose frames may be as many as the labels by chance
        pairs = list(filter(None, (layout.aligned(logits, labels) for layout in layouts)))
        if len(pairs) > 1 and logits.ndim > 2:  # there are as many places as classes
            pairs.sort(key=lambda pair: abs(float(_cross_entropies(pair[0], pair[1], ignored).mean() - mean)))
        pair = next(iter(pairs), None)
        if pair is None or pair[0].shape[-1] == 1:
            return logits, labels
        if pair[1].ndim == 1:
            return pair[0].float(), Labelling(ignored).attached_to(pair[1])
        if any(_takes_sequences(metric, ignored) for metric in self.metrics.values()):
            return pair[0].float().movedim(-1, 1), Labelling(ignored).attached_to(pair[1])
        counted = pair[1] != ignored
        labelling = Labelling(ignored, counted.flatten(1).sum(dim=1))
        return pair[0][counted].float(), labelling.attached_to(pair[1][counted])
