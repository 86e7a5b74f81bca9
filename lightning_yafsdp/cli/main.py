"""The `yafsdp` command. Each subcommand's module adds its parser, and sets `run` to a function of the arguments."""

import argparse
from collections.abc import Sequence

from lightning_yafsdp.cli import export, plan

SUBCOMMANDS = (plan, export)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="yafsdp", description="Tools for sharded training with lightning_yafsdp.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    args = parser.parse_args(argv)
    args.run(args)
