"""An evaluation, from its options to its files."""

import hashlib
import logging
from pathlib import Path

from torch import nn

from expt._base.files import expanded
from expt._base.masking import hidden_arguments
from expt._base.seeding import own_random_state
from expt.config.build import build, check_targets
from expt.config.stored import Overrides
from expt.data.fingerprint import fingerprint
from expt.data.splits import Splits, Transforms
from expt.dist.collectives import from_rank_zero
from expt.dist.environment import world_size
from expt.dist.group import init_group, no_timeout
from expt.errors import ConfigError
from expt.inference.score_files import Evaluation, check_files, write_files
from expt.inference.scorer import EvaluationOptions, Scorer
from expt.inference.stored_run import Given, StoredRun, Weights
from expt.log.messages import messages_to_console
from expt.runs.records import RESULT_FILE
from expt.tasks.protocols import Task

log = logging.getLogger(__name__)


def evaluation_folder(stored: StoredRun, options: EvaluationOptions, probe: tuple[object, ...] = ()) -> Path:
    """The folder for an evaluation's files, named by what is scored so that none replaces another."""
    if options.out is not None:
        return expanded(options.out).absolute()
    run = stored.path.parent.parent
    is_in_run = stored.path.parent.name == "checkpoints" and (run / RESULT_FILE).is_file()
    overrides = Overrides.parse(options.overrides).parsed
    lines = (str(each.input_line) for each in overrides if not each.key_or_group.startswith("dist."))
    changes = hidden_arguments(line.lstrip("+") for line in lines)
    changes += map(str, probe)
    if stored.given.objects():
        changes += [ascii(stored.config), ascii(stored.given.data and fingerprint(stored.given.data))]
    identity = changes if is_in_run else [stored.checkpoint.get("id"), *changes]
    labels = [
        f"step-{stored.checkpoint['step']}",
        bool(probe) and "probe",
        stored.weights == "ema" and "ema",
        options.split and options.split.replace("/", "-"),
        options.votes and f"votes{options.votes}-seed{options.seed}",
        identity and hashlib.sha256(ascii(identity).encode()).hexdigest()[:8],
    ]
    return (run if is_in_run else Path.cwd()) / "evaluations" / "-".join(label for label in labels if label)


def run_evaluation(options: EvaluationOptions) -> Evaluation:
    """Evaluate a run on all ranks, of which each gets the whole result and rank 0 writes the files."""
    check_targets(options.dist, "dist", {})
    dist = build(options.dist, "dist")
    if dist.nproc > world_size():
        raise ConfigError("dist.nproc starts processes only from the command line. Use `expt evaluate`, or torchrun.")
    init_group(dist)
    with own_random_state(dist.pick_device()):
        with no_timeout():
            scorer = Scorer(options, dist)
            log.info("Evaluating %s in %s", scorer.stored, scorer.precision.name)
            data, chosen = scorer.load_data()
        folder = evaluation_folder(scorer.stored, options)
        from_rank_zero(lambda: check_files(folder, chosen, scorer.stored.path, options.out is None))
        splits = scorer.score(data, chosen)
    evaluation = Evaluation(folder=folder, splits=splits, facts=scorer.facts)
    from_rank_zero(lambda: write_files(evaluation))
    return evaluation


def evaluate(
    run: str | Path,
    *overrides: str,
    split: str | None = None,
    weights: Weights = "auto",
    votes: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    trust: bool = False,
    model: nn.Module | None = None,
    data: Splits | None = None,
    task: Task | None = None,
    transforms: Transforms | None = None,
) -> Evaluation:
    """Score a trained run, on its own data or on other data, as the command `expt evaluate` does.

    Args:
        run: A run folder, whose best checkpoint is taken, or a checkpoint file.
        *overrides: Changes to the run's config, such as `"data=image_folder", "data.path=photos"` for other data.
        split: `train`, `val`, `test`, `all`, or a named set such as `val/clean`. By default the held-out splits.
        weights: `raw`, or `ema` for the averaged weights. `auto` takes those that `ckpt.monitor` watched.
        votes: Average this many passes through `data.transforms.vote`. None makes one plain pass.
        seed: The seed of the votes.
        out: The folder for the scores. By default it is under the run's `evaluations/`.
        trust: Lets someone else's checkpoint import and run the code that it names.
        model: Receives the run's weights, in place of a model built from the run's config.
        data: A `Splits` that takes the place of the run's own data.
        task: A task that takes the place of the run's own.
        transforms: A `Transforms` that takes the place of the run's own.

    Returns:
        The scores, and the folder that they were written to.

    Raises:
        ConfigError: There is no checkpoint there, an option does not fit the run, or the run names code that is not
            trusted.
        DataError: The checkpoint or the data cannot be used.

    Example:
        print(expt.evaluate("outputs/latest", split="test").metrics["test/acc"])
    """
    given = Given(model, data, task, transforms)
    with messages_to_console("warning"):
        return run_evaluation(EvaluationOptions(run, overrides, split, weights, votes, seed, out, trust, given))
