"""`yafsdp plan` reports whether a model fits on a given number of GPUs, and with which strategy options."""

import argparse
import contextlib
import json
import sys
from typing import Any

from lightning_yafsdp.cli import models
from lightning_yafsdp.cli.dry_run import OPTIMIZERS, PRECISIONS, DryRunConfig, dry_run
from lightning_yafsdp.cli.report import format_report, make_report
from lightning_yafsdp.plan.budget import parse_size
from lightning_yafsdp.plan.mesh import Mesh


def add_parser(subparsers: Any) -> None:
    summary = "report whether a model fits on a given number of GPUs, and with which options"
    parser = subparsers.add_parser("plan", help=summary, description=f"R{summary[1:]}. It needs no GPU and no weights.")
    add = parser.add_argument
    add("model", help="a Hugging Face config.json or its folder, or a factory: package.module:name or file.py:name")
    add("--ranks", type=_positive, required=True, help="the number of GPUs")
    add("--tokens", type=_positive, required=True, help="tokens per rank in one batch")
    add("--memory", required=True, help="the memory per rank that tensors may use, such as 75GiB")
    add("--precision", choices=PRECISIONS, default="bf16-mixed", help="the Trainer's precision (default: %(default)s)")
    add("--sequence-length", type=_positive, help="tokens per sequence (default: the value of --tokens)")
    add("--shard-size", type=_positive, help="the number of ranks in a shard group (default: all ranks)")
    add("--optimizer", choices=OPTIMIZERS, default="adamw-fused", help="the optimizer (default: %(default)s)")
    add("--layers", action="append", metavar="NAME", help="an entry of the strategy's layers option (repeatable)")
    add(
        "--set",
        type=_key_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="pass an argument to the factory, or override an entry of the config (repeatable)",
    )
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    try:
        budget, config = _parse_budget(args.memory), _make_config(args)
        with contextlib.redirect_stdout(sys.stderr):  # What the model prints must stay out of the report.
            result = dry_run(models.load(args.model, dict(args.set)), config)
    except ValueError as error:
        sys.exit(f"yafsdp plan: {error}")
    report = make_report(result, config, budget)
    print(json.dumps(report, indent=2) if args.json else format_report(report))


def _make_config(args: argparse.Namespace) -> DryRunConfig:
    length = args.sequence_length or args.tokens
    if args.tokens % length:
        raise ValueError(f"--tokens {args.tokens} is not a multiple of --sequence-length {length}.")
    return DryRunConfig(
        mesh=Mesh(world_size=args.ranks, shard_size=args.shard_size or args.ranks),
        batch_shape=(args.tokens // length, length),
        precision=args.precision,
        optimizer=args.optimizer,
        layers=args.layers,
    )


def _parse_budget(text: str) -> int:
    size = parse_size(text, "--memory")
    if size < 1024:
        raise ValueError(f"--memory {text} means {size} bytes. Add a unit, as in 80GiB.")
    return size


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 1 or more.")
    return int(text)


def _key_value(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is read as JSON, or as True, False or None, and is otherwise a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} does not have the form KEY=VALUE, such as num_hidden_layers=40.")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except json.JSONDecodeError:
        return key, value
