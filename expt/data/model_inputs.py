"""A few real samples as the model gets them. A run keeps them in its folder, to check an exported model on."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from expt._base.seeding import Draw, derive_seed, own_random_state, seed_globals
from expt.data.samples import as_tensors, describe_arguments, further_fields, is_packing, model_arguments, point_fields
from expt.data.splits import Splits, Transforms, is_stream, naming_sample, role_of
from expt.errors import DataError

Inputs = dict[str, Tensor]
MOST_POINTS = 2048  # of a sample, as an exported search for neighbours takes memory by the square
_MOST_SAMPLES, _ENOUGH_BYTES, _MOST_BYTES = 8, 2**19, 2**24


def _inputs_of(fields: Inputs, is_packed: bool) -> Inputs:
    if is_packed and "pos" in fields and (points := len(fields["pos"])) > MOST_POINTS:
        rows = torch.arange(MOST_POINTS) * points // MOST_POINTS
        fields = fields | {name: fields[name][rows] for name in point_fields(fields)}
    names = describe_arguments(fields)
    arguments = dict(zip(names, model_arguments(fields)[0], strict=True)) if names else {}
    return {str(name): each for name, each in (arguments | further_fields(fields)).items()}


def drawn_inputs(data: Splits, transforms: Transforms) -> bytes | None:
    """The content of a file with a fixed choice of samples, as evaluation sees them. A stream gives none."""
    splits = [each for each in (*data.named("val"), *data.named("test"), "train") if not is_stream(data.datasets[each])]
    if not splits:
        return None
    dataset, pipeline = data.datasets[splits[0]], "val" if role_of(splits[0]) == "val" else "test"
    indices = np.random.default_rng(0).choice(len(dataset), min(len(dataset), _MOST_SAMPLES), replace=False).tolist()
    tensors, read = dict[str, Tensor](), 0
    for number, index in enumerate(indices):
        with own_random_state(), naming_sample(splits[0], index):
            seed_globals(derive_seed(0, Draw.EVAL_SAMPLE, minor=index))
            fields = as_tensors(transforms.apply(pipeline, dataset[index]))
        if any(each.layout != torch.strided or each.is_complex() or each.is_nested for each in fields.values()):
            return None
        for name, each in _inputs_of(fields, is_packing(data.collate)).items():
            tensors[f"{number}/{name}"] = each.detach().cpu().clone(memory_format=torch.contiguous_format)
        if (read := read + sum(each.nbytes for each in fields.values())) > _ENOUGH_BYTES:
            break
    if not 0 < sum(each.nbytes for each in tensors.values()) <= _MOST_BYTES:
        return None
    try:
        return safetensors.torch.save(tensors)
    except KeyError:  # a type that the format lacks, and ONNX too
        return None


def read_inputs(path: Path) -> list[Inputs]:
    """The samples of such a file, or none if it is not there."""
    try:
        tensors = safetensors.torch.load(path.read_bytes()) if path.is_file() else {}
    except safetensors.SafetensorError as error:
        raise DataError(f"{path} is damaged ({error}). Delete it, and random inputs take its place.") from error
    samples: dict[str, Inputs] = {}
    for key, tensor in sorted(tensors.items()):
        number, _, name = key.partition("/")
        samples.setdefault(number, {})[name] = tensor
    return list(samples.values())
