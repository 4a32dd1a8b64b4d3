"""An evaluation from its request to its files."""

import hashlib
import logging
from pathlib import Path

from expt.config.build import build
from expt.config.check import check_targets
from expt.config.stored import Overrides
from expt.dist.collectives import decided_by_first
from expt.dist.group import join, patient
from expt.dist.launchers import world_size
from expt.errors import ConfigError
from expt.inference.request import Request, Split
from expt.inference.score_files import Evaluation, check_writable, write_files
from expt.inference.scorer import Scorer
from expt.inference.stored_run import StoredRun, Weights, own_random_state
from expt.log.messages import messages_to_console
from expt.runs.records import RESULT_FILE

log = logging.getLogger(__name__)


def _folder(stored: StoredRun, request: Request) -> Path:
    """Named by what is scored, so that no evaluation replaces another."""
    if request.out is not None:
        return Path(request.out).expanduser().absolute()
    run = stored.path.parent.parent
    is_in_run = stored.path.parent.name == "checkpoints" and (run / RESULT_FILE).is_file()
    overrides = Overrides.parse(request.overrides).parsed
    changes = [str(each.input_line) for each in overrides if not each.key_or_group.startswith("dist.")]
    identity = changes if is_in_run else [stored.checkpoint.get("id"), *changes]
    labels = [
        f"step-{stored.checkpoint['step']}",
        stored.weights == "ema" and "ema",
        request.split,
        request.votes and f"votes{request.votes}-seed{request.seed}",
        identity and hashlib.sha256(ascii(identity).encode()).hexdigest()[:8],
    ]
    return (run if is_in_run else Path.cwd()) / "evaluations" / "-".join(label for label in labels if label)


def carry_out(request: Request) -> Evaluation:
    """Every rank calls it and gets the whole result. Rank 0 writes the files."""
    check_targets(request.dist, "dist", {})
    dist = build(request.dist, "dist")
    if dist.nproc > world_size():
        raise ConfigError("dist.nproc starts processes only from the command line. Use `expt evaluate`, or torchrun.")
    join(dist)
    with own_random_state(dist.pick_device()):
        with patient():
            scorer = Scorer(request, dist)
            log.info("Evaluating %s in %s", scorer.stored, scorer.precision.name)
            data, chosen = scorer.load_data()
        stored, folder = scorer.stored, _folder(scorer.stored, request)
        decided_by_first(lambda: check_writable(folder))
        splits = scorer.score(data, chosen)
    facts = {
        "checkpoint": str(stored.path),
        "step": stored.checkpoint["step"],
        "weights": stored.weights,
        "precision": scorer.precision.name,
        "overrides": list(request.overrides),
        **({"votes": request.votes, "seed": request.seed} if request.votes else {}),
    }
    evaluation = Evaluation(folder=folder, splits=splits, facts=facts)
    decided_by_first(lambda: write_files(evaluation))
    return evaluation


def evaluate(
    run: str | Path,
    *overrides: str,
    split: Split | None = None,
    weights: Weights = "auto",
    votes: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    trust: bool = False,
) -> Evaluation:
    """What `expt evaluate` does, with the same options."""
    with messages_to_console("warning"):
        return carry_out(Request(run, overrides, split, weights, votes, seed, out, trust))
