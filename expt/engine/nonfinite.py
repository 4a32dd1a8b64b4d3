"""A step with a NaN or an infinity is skipped and leaves nothing behind. Too many fail the run."""

import torch
from torch import Tensor, nn

from expt._base.compat import foreach

_SMALL = 2**16  # elements


class BufferGuard:
    """Takes back what a bad step's forward passes did to BatchNorm's statistics and other buffers."""

    def __init__(self, model: nn.Module) -> None:
        # Found through their module each time, because a module may replace its buffer.
        self._places = [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]
        self._saved = [buffer.detach().clone() for buffer in self._buffers()]
        self._watched = [
            i for i, b in enumerate(self._saved) if b.is_floating_point() and b.numel() and b.isfinite().all()
        ]

    def _buffers(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def can_restore_on(self, device: torch.device) -> bool:
        return all(
            (buffer.shape, buffer.device.type, buffer.layout) == (saved.shape, device.type, torch.strided)
            and (buffer.is_contiguous() or 0 not in buffer.stride())  # an expanded one cannot be written
            for buffer, saved in zip(self._buffers(), self._saved, strict=True)
        )

    def save(self) -> None:
        if not self._places:
            return
        buffers = [buffer.detach() for buffer in self._buffers()]
        if any(buffer.shape != saved.shape for buffer, saved in zip(buffers, self._saved, strict=True)):
            self._saved = [buffer.clone() for buffer in buffers]
        else:
            foreach("copy_")(self._saved, buffers)

    def restore(self) -> None:
        for (module, name), saved in zip(self._places, self._saved, strict=True):
            setattr(module, name, saved.clone())

    @torch.no_grad()
    def restore_if(self, condition: Tensor) -> None:
        """Restore on the device. Small buffers of a dtype go through one operator, as a network has hundreds."""
        joined: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
        for buffer, saved in zip(self._buffers(), self._saved, strict=True):
            if buffer.numel() > _SMALL or not buffer.is_contiguous():
                torch.where(condition, saved, buffer, out=buffer)
            else:
                joined.setdefault(buffer.dtype, []).append((buffer.view(-1), saved.reshape(-1)))
        for pairs in joined.values():
            now, before = map(list, zip(*pairs, strict=True))
            chosen = torch.where(condition, torch.cat(before), torch.cat(now))
            foreach("copy_")(now, list(chosen.split([len(each) for each in now])))

    def nan_if_overflowed(self) -> Tensor | float:
        """NaN if a statistic has overflowed, which the loss need not show, and else zero."""
        if not self._watched:
            return 0.0
        buffers = self._buffers()
        return (torch.stack(foreach("norm")([buffers[i] for i in self._watched], 1)) * 0).sum()
