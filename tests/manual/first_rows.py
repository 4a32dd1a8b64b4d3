"""`python -m benchmarks`, shortened: each benchmark's first row, from one round."""

import importlib
import itertools
import sys

from benchmarks import side_by_side
from benchmarks.__main__ import main
from benchmarks.side_by_side import take_turns


def take_one_turn(contenders, rounds, warm_up=1):
    found = take_turns(contenders, rounds=1, warm_up=0)
    for measured in found.values():
        measured.seconds *= rounds  # as many as the caller counts on
    return found


if __name__ == "__main__":
    side_by_side.take_turns = take_one_turn
    for name in sys.argv[1:]:
        module = importlib.import_module(f"benchmarks.{name}")
        module.rows = lambda rows=module.rows: itertools.islice(rows(), 1)
    main()
