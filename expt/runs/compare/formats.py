"""A comparison as a table, Markdown, LaTeX, CSV or JSON."""

import io
from collections.abc import Sequence
from fnmatch import fnmatchcase

from expt._base import terminal
from expt._base.trees import as_typed
from expt.errors import ConfigError, suggest
from expt.runs.compare.rows import NOT_SET, Comparison, Row, setting_of
from expt.runs.records import to_json


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _all_names(comparison: Comparison) -> list[str]:
    """The names of all scores, the runs' own before those of later evaluations."""
    names = {name for row in comparison.rows for name in row.metrics}
    return sorted(names, key=lambda name: (name.partition(" (")[2], name[:3] != "val", name))


def _usual_patterns(comparison: Comparison) -> list[str]:
    """The ranking metric, its test score, and the same score of each stored evaluation."""
    monitor = comparison.monitor
    return [monitor, monitor.replace("val", "test", 1), f"*/{monitor.rpartition('/')[2]} (*)"]


def class_patterns(comparison: Comparison, patterns: Sequence[str]) -> list[str]:
    """Add each class's IoU, where the runs have a mIoU, or else its recall; of the test split, if there is one."""
    names = _all_names(comparison)
    kind = "iou" if any("/miou" in name for name in names) else "recall"
    choices = (f"{split}/{kind}/*" for split in ("test*", "all", "val*"))
    if not (found := next((own for each in choices if (own := [n for n in names if _matches(n, each)])), None)):
        raise ConfigError("No run has scores for each class. Run `expt evaluate` on the runs first, which stores them.")
    found = [name for name in found if not (name.endswith(" (evaluate)") and name.removesuffix(" (evaluate)") in found)]
    usual = [name for each in _usual_patterns(comparison) for name in names if _matches(name, each)]
    return [*(patterns or usual), *found]


def metric_names(comparison: Comparison, patterns: Sequence[str], brief: bool) -> list[str]:
    """The scores that the patterns choose. The default is the usual ones if `brief`, and else all."""
    names = _all_names(comparison)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise ConfigError(f"No run has a metric {pattern}. {suggest(pattern, names)}")
    patterns = patterns or [*_usual_patterns(comparison), *([] if brief else ["*"])]
    chosen = [name for pattern in patterns for name in names if _matches(name, pattern)]
    if not brief:  # a bare number cannot carry its mark
        chosen += sorted({name for row in comparison.rows for name in row.runs[0].cuts})
    return list(dict.fromkeys(chosen))


def _progress(row: Row) -> str:
    steps, total = sorted({run.step for run in row.runs}), row.runs[0].record.total_steps
    return "-".join(map(str, dict.fromkeys([steps[0], steps[-1]]))) + (f"/{total}" if total else "")


def _score(row: Row, name: str) -> str:
    if (spread := row.metrics.get(name)) is None:
        return ""
    form = ".4f" if spread.mean == 0 or 0.01 <= abs(spread.mean) < 1e5 else ".3g"
    text = f"{spread.mean:{form}}" + ("" if spread.std is None else f" ± {spread.std:{form}}")
    if cut := row.runs[0].cut_of(name):
        text += f" (cut at {cut})"
    return text if spread.n == len(row.runs) else f"{text} (n={spread.n})"


def _marks(row: Row, names: Sequence[str]) -> list[str]:
    return [", ".join(row.marks[name]) for name in names]


def _cells(comparison: Comparison, patterns: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    metrics = metric_names(comparison, patterns, brief=True)
    seeds = ["seed"] if len({run.seed for row in comparison.rows for run in row.runs}) > 1 else []
    marks = comparison.marks
    rows = [
        [
            *(as_typed(row.setting(key)) for key in comparison.settings),
            *_marks(row, marks),
            *(",".join(row.values_of(key)) for key in comparison.over),
            *(",".join(dict.fromkeys(str(run.seed) for run in row.runs)) for _ in seeds),
            str(len(row.runs)),
            row.status,
            _progress(row),
            *(_score(row, name) for name in metrics),
            row.runs[0].name + (f" +{len(row.runs) - 1}" if row.runs[1:] else ""),
        ]
        for row in comparison.rows
    ]
    return [*comparison.settings, *marks, *comparison.over, *seeds, "n", "status", "step", *metrics, "run"], rows


def as_table(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    return terminal.aligned(*_cells(comparison, patterns))


def as_markdown(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    return terminal.markdown(*_cells(comparison, patterns))


def as_latex(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    """A table for a paper, without the columns that only tell how the runs went, unless some have not finished."""
    header, rows = _cells(comparison, patterns)
    labels = len(comparison.settings) + len(comparison.marks)
    left_out = {"run", "seed", *comparison.over}
    if all(row.status == "finished" for row in comparison.rows):
        left_out |= {"status", "step"}
    kept = [place for place, name in enumerate(header) if place < labels or name not in left_out]
    return terminal.latex([header[place] for place in kept], ([row[place] for place in kept] for row in rows), labels)


def as_csv(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    metrics = metric_names(comparison, patterns, brief=False)
    marks = comparison.marks
    header = [*comparison.settings, *marks, *comparison.over, "seed", "n", "status", "step", "total_steps"]
    header += [column for name in metrics for column in (name, f"{name} std")] + ["run"]
    rows = []
    for row in comparison.rows:
        spreads = [row.metrics.get(name) for name in metrics]
        rows.append(
            [
                *(
                    value if type(value := row.setting(key)) in (int, float) else as_typed(value)
                    for key in comparison.settings
                ),
                *_marks(row, marks),
                *(" ".join(as_typed(setting_of(run, key)) for run in row.runs) for key in comparison.over),
                " ".join(str(run.seed) for run in row.runs),
                len(row.runs),
                row.status,
                min(run.step for run in row.runs),
                row.runs[0].record.total_steps,
                *(number for spread in spreads for number in ((spread.mean, spread.std) if spread else (None, None))),
                " ".join(run.name for run in row.runs),
            ]
        )
    terminal.write_csv(header, rows, text := io.StringIO())
    return text.getvalue().removesuffix("\n")


def as_json(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    metrics = metric_names(comparison, patterns, brief=False)
    marks = comparison.marks
    rows = [
        {
            "settings": {key: row.setting(key) for key in comparison.settings if row.setting(key) != NOT_SET},
            **{name: row.marks[name] for name in marks},
            "status": row.status,
            "n": len(row.runs),
            "metrics": {name: vars(row.metrics[name]) for name in metrics if name in row.metrics},
            "runs": [
                {
                    "folder": str(run.folder),
                    "version": run.version,
                    **run.marks,
                    "seed": run.seed,
                    **{key: setting_of(run, key) for key in comparison.over},
                    "step": run.step,
                    "total_steps": run.record.total_steps,
                    "metrics": {name: run.metrics[name] for name in metrics if name in run.metrics},
                }
                for run in row.runs
            ],
        }
        for row in comparison.rows
    ]
    return "[\n" + ",\n".join(to_json(row).rstrip() for row in rows) + "\n]"


FORMATS = {"table": as_table, "csv": as_csv, "json": as_json, "markdown": as_markdown, "latex": as_latex}
