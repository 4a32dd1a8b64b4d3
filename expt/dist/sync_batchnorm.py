"""BatchNorm over the micro-batches of all ranks."""

import torch
from torch import Tensor, nn

from expt.dist.collectives import SumOverRanks


class _CpuSyncBatchNorm(nn.BatchNorm1d):
    """torch's own runs only on GPUs, and DDP refuses its subclasses too. It takes any number of axes."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return torch.as_tensor(super().forward(input.flatten(2) if input.ndim > 3 else input)).reshape_as(input)
        rows = input.movedim(1, -1).reshape(-1, self.num_features).double()
        own = torch.stack([rows.new_full(rows.shape[1:], len(rows)), rows.sum(0), rows.square().sum(0)])
        sums: Tensor = SumOverRanks.apply(own)  # type: ignore[no-untyped-call]
        count, mean = sums[0], sums[1] / sums[0]
        variance = (sums[2] / count - mean.square()).clamp(min=0)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach().to(self.running_mean), share)
            self.running_var.lerp_((variance * count / (count - 1)).detach().to(self.running_var), share)
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shape = -1, *(1,) * (input.ndim - 2)
        return torch.addcmul(shift.float().view(shape), input.float(), scale.float().view(shape)).to(input.dtype)


def has_synchronised_batchnorm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.SyncBatchNorm | _CpuSyncBatchNorm) for module in model.modules())


def synchronise_batchnorm(model: nn.Module, device: torch.device) -> None:
    """In place. The keys of the state dict stay as they are."""
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for module in model.modules() if device.type == "cpu" else ():
        if type(module) is nn.SyncBatchNorm:
            module.__class__ = _CpuSyncBatchNorm  # type: ignore[assignment]
