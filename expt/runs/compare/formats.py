"""A comparison as a table, Markdown, CSV or JSON."""

import io
from collections.abc import Sequence
from fnmatch import fnmatchcase

from expt._base import tables
from expt.errors import ConfigError, suggest
from expt.runs.compare.rows import NOT_SET, Comparison, Row, Spread, as_text
from expt.runs.records import to_json


def metric_names(comparison: Comparison, patterns: Sequence[str], brief: bool) -> list[str]:
    """If `brief`, the default is the ranking metric and its test score."""
    names = sorted(
        {name for row in comparison.rows for name in row.metrics}, key=lambda name: (name[:3] != "val", name)
    )
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ConfigError(f"No run has a metric {pattern}. {suggest(pattern, names)}")
    if not patterns:
        patterns = [comparison.monitor, comparison.monitor.replace("val", "test", 1), *([] if brief else ["*"])]
    return list(dict.fromkeys(name for pattern in patterns for name in names if fnmatchcase(name, pattern)))


def _progress(row: Row) -> str:
    steps, total = sorted({run.step for run in row.runs}), row.runs[0].total_steps
    return "-".join(map(str, dict.fromkeys([steps[0], steps[-1]]))) + (f"/{total}" if total else "")


def _score(spread: Spread | None, runs: int) -> str:
    if spread is None:
        return ""
    form = ".4f" if spread.mean == 0 or 0.01 <= abs(spread.mean) < 1e5 else ".3g"
    text = f"{spread.mean:{form}}" + ("" if spread.std is None else f" ± {spread.std:{form}}")
    return text if spread.n == runs else f"{text} (n={spread.n})"


def _cells(comparison: Comparison, patterns: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    metrics = metric_names(comparison, patterns, brief=True)
    seeds = ["seed"] * (len({run.seed for row in comparison.rows for run in row.runs}) > 1)
    rows = [
        [
            *(as_text(row.setting(key)) for key in comparison.settings),
            *(",".join(str(run.seed) for run in row.runs) for _ in seeds),
            str(len(row.runs)),
            row.status,
            _progress(row),
            *(_score(row.metrics.get(name), len(row.runs)) for name in metrics),
            row.runs[0].folder.name + (f" +{len(row.runs) - 1}" if row.runs[1:] else ""),
        ]
        for row in comparison.rows
    ]
    return [*comparison.settings, *seeds, "n", "status", "step", *metrics, "run"], rows


def as_table(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    return tables.aligned(*_cells(comparison, patterns))


def as_markdown(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    return tables.markdown(*_cells(comparison, patterns))


def as_csv(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    metrics = metric_names(comparison, patterns, brief=False)
    header = [*comparison.settings, "seed", "n", "status", "step", "total_steps"]
    header += [column for name in metrics for column in (name, f"{name} std")] + ["run"]
    rows = []
    for row in comparison.rows:
        spreads = [row.metrics.get(name) for name in metrics]
        rows.append(
            [
                *(
                    value if type(value := row.setting(key)) in (int, float) else as_text(value)
                    for key in comparison.settings
                ),
                " ".join(str(run.seed) for run in row.runs),
                len(row.runs),
                row.status,
                min(run.step for run in row.runs),
                row.runs[0].total_steps,
                *(number for spread in spreads for number in ((spread.mean, spread.std) if spread else (None, None))),
                " ".join(run.folder.name for run in row.runs),
            ]
        )
    tables.write_csv(header, rows, text := io.StringIO())
    return text.getvalue().removesuffix("\n")


def as_json(comparison: Comparison, patterns: Sequence[str] = ()) -> str:
    metrics = metric_names(comparison, patterns, brief=False)
    rows = [
        {
            "settings": {key: row.setting(key) for key in comparison.settings if row.setting(key) != NOT_SET},
            "status": row.status,
            "n": len(row.runs),
            "metrics": {name: vars(row.metrics[name]) for name in metrics if name in row.metrics},
            "runs": [
                {
                    "folder": str(run.folder),
                    "seed": run.seed,
                    "step": run.step,
                    "total_steps": run.total_steps,
                    "metrics": {name: run.metrics[name] for name in metrics if name in run.metrics},
                }
                for run in row.runs
            ],
        }
        for row in comparison.rows
    ]
    return "[\n" + ",\n".join(to_json(row).rstrip() for row in rows) + "\n]"


FORMATS = {"table": as_table, "csv": as_csv, "json": as_json, "markdown": as_markdown}
