"""The entry point of the `yafsdp` command. Each subcommand adds its parser, and sets `run` to its main function."""

import argparse
from collections.abc import Sequence

from lightning_yafsdp.cli import export, plan


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="yafsdp", description="Tools for sharded training with lightning_yafsdp.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    plan.add_parser(subparsers)
    export.add_parser(subparsers)
    args = parser.parse_args(argv)
    args.run(args)
