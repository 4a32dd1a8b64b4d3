"""This checkout beside another one of expt: `python -m benchmarks.earlier_release CHECKOUT`.

Both run on this environment's libraries, and are reached only through public names. The PointNeXt-S step is that of
the engine, on ModelNet40 under $EXPT_DATA. The engine's own cost is the step of `engine_cost` less the bare loop's.
"""

import argparse
import functools
import os
import statistics
import sys
from pathlib import Path

from benchmarks import engine_cost, start_up
from benchmarks.side_by_side import Row, take_turns

HERE = Path(__file__).parents[1]


def _from(checkout, contender):
    sys.path.insert(0, str(checkout))
    os.environ["PYTHONPATH"] = str(checkout)
    return contender()


def _pointnext(_, clock):
    import expt

    data = expt.Splits(expt.data.ModelNet(download=False).datasets["train"], num_classes=40)
    settings = {"max_steps": engine_cost.UNTIMED + 3, "precision": "fp32", "log": expt.Log(level="error")}
    expt.Engine(expt.models.PointNeXt(40), data, callbacks={"clock": clock}, **settings).fit()


def rows(other):
    def both(contender, rounds, **more):
        """In both orders, as the first in a round tends to be slower."""
        sides = {checkout: functools.partial(_from, checkout, contender) for checkout in (HERE, other)} | more
        first, second = take_turns(sides, rounds), take_turns(dict(reversed(sides.items())), rounds)
        return [first[name].seconds + second[name].seconds for name in sides]

    bare = functools.partial(engine_cost.contender, engine_cost.bare, fused=True)
    *steps, floor = both(functools.partial(engine_cost.contender, engine_cost.with_expt), 20, bare=bare)
    yield Row("A step of an MLP at batch 16", other.name, *steps)
    own = ([statistics.median(side) - statistics.median(floor)] for side in steps)
    yield Row("The engine's own cost in that step", other.name, *own)
    yield Row("A PointNeXt-S step", other.name, *both(functools.partial(engine_cost.contender, _pointnext), 2))
    for work, (command, _) in start_up.WORKS.items():
        yield Row(
            f"Command to first step: {work}", other.name, *both(functools.partial(start_up.contender, command), 4)
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.earlier_release", description=__doc__)
    parser.add_argument("checkout", type=Path)
    for row in rows(parser.parse_args().checkout.resolve()):
        print(f"| {' | '.join(row.cells()[:-1])} |", flush=True)


if __name__ == "__main__":
    main()
