"""The table that `log.profile_steps` prints."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from expt.dist.launchers import rank
from expt.log.messages import FILE_ONLY
from expt.paths import short_path
from expt.tables import aligned
from expt.terminal import print_line

log = logging.getLogger(__name__)
Phase = Literal["data", "forward", "backward", "optimizer", "communication", "callbacks"]
_OPERATORS_SHOWN = 5
_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))


@dataclass
class Profile:
    """Sums over `steps`."""

    steps: int
    seconds: Sequence[Mapping[Phase, float]]  # of each rank
    operators: Mapping[str, float]  # seconds in each, less those in the operators that it calls
    flops: float | None  # of all ranks
    trace: Path


def _flops(count: float) -> str:
    size, prefix = next((size, prefix) for size, prefix in _PREFIXES if count >= size or size == 1)
    return f"{count / size:.4g} {prefix}FLOP"


def show_profile(profile: Profile) -> None:
    ranks = profile.seconds
    whole = sum(sum(own.values()) for own in ranks) / len(ranks)

    def cells(name: str, seconds: Sequence[float]) -> list[str]:
        mean, slowest = sum(seconds) / len(seconds), max(seconds)
        worst = [f"{1000 * slowest / profile.steps:.2f} (rank {seconds.index(slowest)})"] * (len(seconds) > 1)
        return [name, f"{1000 * mean / profile.steps:9.2f}", f"{mean / whole:5.0%}", *worst]

    phases = [cells(phase, [own.get(phase, 0.0) for own in ranks]) for phase in get_args(Phase)]
    phases.append(cells("whole step", [sum(own.values()) for own in ranks]))
    busiest = sorted(profile.operators.items(), key=lambda item: -item[1])[:_OPERATORS_SHOWN]
    lines = [
        f"\nProfile of {profile.steps} steps" + (f", as the mean of {len(ranks)} ranks:" if len(ranks) > 1 else ":"),
        aligned(["phase", "ms a step", "share", *["longest"] * (len(ranks) > 1)], phases) + "\n",
        aligned(["operator", "ms a step", "share"], [cells(name[:60], [seconds]) for name, seconds in busiest]) + "\n",
    ]
    if profile.flops is not None:
        lines.append(
            f"Work: {_flops(profile.flops / profile.steps)} a step, {_flops(profile.flops / whole)}/s "
            "(nominal: the matrix products and convolutions of plain PyTorch)"
        )
    lines.append(f"Trace: {short_path(profile.trace)}, for Perfetto or chrome://tracing\n")
    log.info("%s", "\n".join(lines), extra=FILE_ONLY)
    if rank() == 0:  # it was asked for, so log.level does not hide it
        print_line("\n".join(lines))
