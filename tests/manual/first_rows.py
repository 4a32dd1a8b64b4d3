"""`python -m benchmarks`, shortened: each benchmark's first row, from one round."""

import importlib
import itertools
import sys

from benchmarks import side_by_side
from benchmarks.__main__ import main

if __name__ == "__main__":
    take_turns = side_by_side.take_turns
    side_by_side.take_turns = lambda contenders, *_, **__: take_turns(contenders, rounds=1, warm_up=0)
    for name in sys.argv[1:]:
        module = importlib.import_module(f"benchmarks.{name}")
        module.rows = lambda rows=module.rows: itertools.islice(rows(), 1)
    main()
