"""The entry point of the `yafsdp` command. Each subcommand adds its parser, and sets `run` to its main function."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from lightning_yafsdp.cli import export, plan


class _Parser(argparse.ArgumentParser):
    """Refuses a bad argument in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _Parser(prog="yafsdp", description="Tools for sharded training with lightning_yafsdp.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    plan.add_parser(subparsers)
    export.add_parser(subparsers)
    args = parser.parse_args(argv)
    args.run(args)
