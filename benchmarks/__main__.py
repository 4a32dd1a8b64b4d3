"""Prints the table of docs/performance.md. It needs an idle machine, and ModelNet under $EXPT_DATA."""

import argparse
import importlib

from benchmarks.side_by_side import print_table

# Each is a module whose `rows()` yields its rows.
BENCHMARKS = ["networks", "arithmetic", "neighbours", "engine_cost", "preparing", "data_scaling"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(BENCHMARKS)}; by default all")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := sorted(set(names) - set(BENCHMARKS)):
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    print_table(row for name in names for row in importlib.import_module(f"benchmarks.{name}").rows())


if __name__ == "__main__":
    main()
