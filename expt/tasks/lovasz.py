"""The Lovász-softmax loss (Berman, Rannen Triki and Blaschko, CVPR 2018), a stand-in for 1 - mIoU that has a slope."""

import torch
from torch import Tensor


def lovasz_softmax(logits: Tensor, labels: Tensor) -> Tensor:
    """Of one cloud's scores (points, classes): the mean over the classes among `labels`, and 0 if there are none."""
    present = labels.unique()
    is_member = labels == present[:, None]
    probabilities = logits.softmax(dim=1).T.index_select(0, present)
    errors, order = torch.where(is_member, 1 - probabilities, probabilities).sort(dim=1, descending=True, stable=True)
    return (errors * _jaccard_steps(is_member.gather(1, order), errors.dtype)).sum() / max(1, len(present))


def _jaccard_steps(is_member: Tensor, dtype: torch.dtype) -> Tensor:
    """How much a class's 1 - IoU grows as each point in turn becomes wrong.

    In closed form, because in a large cloud the difference of two IoUs in float32 is mostly rounding.
    """
    members = is_member.sum(dim=1, keepdim=True)
    intersection = (members - is_member.cumsum(dim=1)).to(dtype)
    union = (members + (~is_member).cumsum(dim=1)).to(dtype)
    return torch.where(is_member, 1, intersection / (union - 1)) / union
