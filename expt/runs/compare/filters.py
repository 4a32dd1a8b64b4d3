"""`--where`: conditions on a run's settings, status and metrics."""

import contextlib
import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from expt.errors import ConfigError, suggest
from expt.runs.compare.reading import StoredRun
from expt.runs.compare.rows import as_text, known_keys, value_of

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def _number(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text)
    return None


def _holds(value: Any, sign: str, wanted: str) -> bool:
    is_number = type(value) in (int, float)
    if sign in _ORDERS:
        return is_number and _ORDERS[sign](value, float(wanted))
    text = as_text(value)
    options = wanted.split(",")
    equal = text == wanted or any(fnmatchcase(text, each) or (is_number and value == _number(each)) for each in options)
    return equal == (sign == "=")


def matching(runs: Sequence[StoredRun], conditions: Sequence[str]) -> Sequence[StoredRun]:
    keys = known_keys(runs) if conditions else set()
    for condition in conditions:
        parsed = re.fullmatch(r"\s*([^<>=!]+?)\s*(<=|>=|!=|[<>=])=?\s*(.*)", condition, re.DOTALL)
        if parsed is None or (parsed[2] in _ORDERS and _number(parsed[3]) is None):
            raise ConfigError(f"Cannot read --where {condition!r}. Write KEY=VALUE, KEY!=VALUE or, say, 'val/acc>0.9'.")
        key, sign, wanted = parsed.groups()
        if key not in keys:
            raise ConfigError(f"No run has {key}. {suggest(key, keys)}")
        runs = [run for run in runs if _holds(value_of(run, key), sign, wanted)]
    return runs
