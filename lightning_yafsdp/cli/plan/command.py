"""The command line of `yafsdp plan`."""

import argparse
import contextlib
import json
import sys
from typing import Any

from lightning_yafsdp.cli.plan import models, report
from lightning_yafsdp.cli.plan.rehearsal import OPTIMIZERS, PRECISIONS, Run, rehearse
from lightning_yafsdp.plan.budget import parse_size
from lightning_yafsdp.plan.groups import ShardGroups


def add_parser(subparsers: Any) -> None:
    summary = "tell whether a model fits on so many GPUs, and with which settings"
    parser = subparsers.add_parser("plan", help=summary, description=f"T{summary[1:]}. It needs no GPU and no weights.")
    add = parser.add_argument
    add("model", help="a Hugging Face config.json or its folder, or a factory: package.module:name or file.py:name")
    add("--ranks", type=_count, required=True, help="how many GPUs")
    add("--tokens", type=_count, required=True, help="tokens per rank in one batch")
    add("--memory", required=True, help="memory per rank that tensors may take, such as 75GiB")
    add("--precision", choices=PRECISIONS, default="bf16-mixed", help="as the Trainer's (default: %(default)s)")
    add("--sequence-length", type=_count, help="tokens per sequence (default: the batch is one sequence)")
    add("--shard-size", type=_count, help="ranks that share out one copy of the model (default: all)")
    add("--optimizer", choices=OPTIMIZERS, default="adamw-fused", help="(default: %(default)s)")
    add("--layers", action="append", metavar="NAME", help="as the strategy's option; may be repeated")
    add(
        "--set",
        type=_assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an argument of the factory, or a changed entry of the config; may be repeated",
    )
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    try:
        memory, wanted = _memory(args.memory), _run(args)
        with contextlib.redirect_stdout(sys.stderr):  # The model's own code may print.
            rehearsal = rehearse(models.load(args.model, dict(args.set)), wanted)
    except ValueError as error:
        sys.exit(f"yafsdp plan: {error}")
    answer = report.answer(rehearsal, wanted, memory)
    print(json.dumps(answer, indent=2) if args.json else report.as_table(answer))


def _run(args: argparse.Namespace) -> Run:
    length = args.sequence_length or args.tokens
    if args.tokens % length:
        raise ValueError(f"--tokens {args.tokens} is not a whole number of sequences of --sequence-length {length}.")
    return Run(
        groups=ShardGroups(world_size=args.ranks, shard_size=args.shard_size or args.ranks),
        batch_shape=(args.tokens // length, length),
        precision=args.precision,
        optimizer=args.optimizer,
        layers=args.layers,
    )


def _memory(text: str) -> int:
    size = parse_size(text, "--memory")
    if size < 1024:
        raise ValueError(f"--memory {text} means {size} bytes. Add a unit, as in 80GiB.")
    return size


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more.")
    return int(text)


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, as num_hidden_layers=40 is.")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except json.JSONDecodeError:
        return key, value
