"""Two training clouds as one scene."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from expt._base.validation import Checked, Fraction
from expt.data.samples import point_fields, target_name
from expt.errors import ConfigError, DataError
from expt.transforms.points import Cloud
from expt.transforms.selection import taken


def _check_cloud(sample: Any) -> None:
    if not (isinstance(sample, Mapping) and "pos" in sample and target_name(sample) in point_fields(sample)):
        raise DataError("Mix3D takes dicts with 'pos' and a label for each point. For one label a cloud, use CutMix.")


def _joined(first: Any, second: Any) -> Any:
    return torch.cat([first, second]) if isinstance(first, torch.Tensor) else np.concatenate([first, second])


@dataclass(frozen=True)
class Mix3D(Checked):
    """Add the points of the global batch's next cloud, with their labels (Nekrasov et al., 3DV 2021).

    It is a step of `train`. Each cloud goes through the earlier steps by itself, and the mix through the later ones.
    Neither cloud is moved. Fields without a row for each point stay those of the first.

    Args:
        p: The probability that a sample is mixed.
    """

    takes_partner: ClassVar[bool] = True
    p: Fraction = 0.8

    def __call__(self, sample: Any, partner: Callable[[], Any] | None = None) -> Any:
        """`partner` reads the other cloud."""
        if not callable(partner):
            raise ConfigError(
                "Mix3D gets its second cloud only as a step of data.transforms.train itself. Take it out of the step "
                "that holds it; it has a probability p of its own."
            )
        _check_cloud(sample)
        if np.random.random() >= self.p:
            return sample
        _check_cloud(other := partner())
        if odd := sorted(sample.keys() ^ other.keys()):
            raise DataError(f"Mix3D needs clouds with the same fields, but only one of two has {odd[0]!r}.")
        names = {*point_fields(sample)} & {*point_fields(other)} | sample.keys() & {"original_y"}
        mixed: Cloud = {**sample, **{name: _joined(sample[name], other[name]) for name in names}}
        if "inverse" in sample:
            mixed["inverse"] = _joined(sample["inverse"], other["inverse"] + len(sample["pos"]))
        # Ball query takes the first points that it finds, which would all be the first cloud's.
        return mixed | taken(mixed, np.random.permutation(len(mixed["pos"])))
