"""`expt rerun`"""

import argparse

from expt.cli.exits import exit_on_error


def rerun_parser() -> argparse.ArgumentParser:
    description = "Train a finished run again, from its stored config and code, and say whether the result is the same."
    parser = argparse.ArgumentParser(prog="expt rerun", description=description, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", help="a run folder; the new one is made beside it")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="such as dist.device=cpu, or a new data.path")
    parser.add_argument("--trust", action="store_true", help="run the code that someone else's run comes with")
    return parser


def rerun_command() -> None:
    options = rerun_parser().parse_intermixed_args()
    from expt.dist.environment import rank

    with exit_on_error():
        speaks = rank() == 0
    with exit_on_error(speaks):
        from expt._base.terminal import print_line
        from expt.launch.rerun import describe_rerun, plan_rerun
        from expt.launch.supervisor import execute

        first, job = plan_rerun(**vars(options))
        execute(job)
        if speaks:
            print_line(f"\n{describe_rerun(first, job.placement.folder(None, ''))}")
