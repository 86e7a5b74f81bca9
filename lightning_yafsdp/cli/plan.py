"""`yafsdp plan` reports whether a model fits on a given number of GPUs, with which options, and how fast."""

import argparse
import contextlib
import json
import re
import sys
from dataclasses import replace
from typing import Any

import torch

from lightning_yafsdp.cli import limits, models
from lightning_yafsdp.cli.dry_run import OPTIMIZERS, PRECISIONS, DryRunConfig, dry_run, record_steps
from lightning_yafsdp.cli.fine_tuning import BITS, FineTuning
from lightning_yafsdp.cli.report import compare_experts, format_report, make_report, prediction_report
from lightning_yafsdp.plan import summary
from lightning_yafsdp.plan.budget import MemoryPlan, parse_size
from lightning_yafsdp.plan.experts import unsupported_reasons
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.plan.offload import OffloadOption
from lightning_yafsdp.timeline.hardware import GPUS, Cluster
from lightning_yafsdp.timeline.recorder import Recorder
from lightning_yafsdp.timeline.replay import predict

_OFFLOAD: dict[str, OffloadOption] = {"false": False, "optimizer": "optimizer", "true": True, "auto": "auto"}


def add_parser(subparsers: Any) -> None:
    purpose = "report whether a model fits on a given number of GPUs, and with which options"
    parser = subparsers.add_parser("plan", help=purpose, description=f"R{purpose[1:]}. It needs no GPU and no weights.")
    add = parser.add_argument
    add("model", help="a name on the Hub, a config.json or its folder, or a factory: module:name or file.py:name")
    add("--ranks", type=_positive, required=True, help="the number of GPUs")
    add("--tokens", type=_positive, required=True, help="tokens per rank in one batch")
    add("--memory", required=True, help="the memory per rank that tensors may use, such as 75GiB")
    add("--precision", choices=PRECISIONS, default="bf16-mixed", help="the Trainer's precision (default: %(default)s)")
    add("--sequence-length", type=_positive, help="tokens per sequence (default: the value of --tokens)")
    add("--shard-size", type=_positive, help="the number of ranks in a shard group (default: all ranks)")
    add("--param-dtype", choices=("bfloat16", "float16"), help="the strategy's param_dtype")
    add("--reduce-dtype", choices=("bfloat16",), help="the strategy's reduce_dtype")
    add("--expert-parallel", action="store_true", help="the strategy's expert_parallel")
    add("--gpus-per-node", type=_positive, default=8, help="the number of GPUs in a node (default: %(default)s)")
    add("--gpu", type=str.upper, choices=GPUS, help="also predict the time of a step on this GPU")
    add(
        "--network",
        type=_bandwidth,
        help="what one node can send to the others, such as 100GB/s or 800Gb/s (default: that of the GPU's DGX)",
    )
    add("--optimizer", choices=OPTIMIZERS, default="adamw-fused", help="the optimizer (default: %(default)s)")
    add("--cpu-offload", type=str.lower, choices=_OFFLOAD, help="the strategy's cpu_offload")
    add("--host-memory", help="the memory of one node, such as 2TiB, to check what is offloaded against")
    add("--lora-rank", type=_positive, help="freeze the model, and train LoRA adapters on its linear layers")
    add("--quantize", choices=BITS, help="store frozen linear layers, except the head, in this format")
    add("--reference-model", action="store_true", help="also run a frozen copy of the model in each step")
    add("--average", choices=("gpu", "cpu"), help="keep an average of the weights there, as WeightAveraging does")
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
        budget, config = _parse_memory(args.memory, "--memory"), _make_config(args)
        with contextlib.redirect_stdout(sys.stderr):  # What the model prints must stay out of the report.
            model = _load(args)
            reasons = unsupported_reasons(model.module, config.mesh.shard_size, ())
            report = _report(args, model, config, budget)
            if None in reasons.values():
                other = _report(args, _load(args), replace(config, expert_parallel=not args.expert_parallel), budget)
                report["expert_parallel"] = compare_experts(
                    *(report, other) if args.expert_parallel else (other, report)
                )
            elif reasons and not args.expert_parallel:
                warnings = summary.gathered_experts({name: str(reason) for name, reason in reasons.items()})
                report["advice"] = "\n".join(filter(None, [report["advice"], *warnings]))
    except ValueError as error:
        sys.exit(f"yafsdp plan: {error}")
    print(json.dumps(report, indent=2) if args.json else format_report(report))


def _report(args: argparse.Namespace, model: models.ModelSpec, config: DryRunConfig, budget: int) -> dict[str, Any]:
    report: Any = {"architecture": model.architecture} | make_report(dry_run(model, config), config, budget)
    if args.gpu and report["fits"]:
        choice = MemoryPlan(recomputed=report["recomputed_layers"], kept=report["kept_units"])
        report["prediction"] = _predict(args, config, choice)
    return report


def _load(args: argparse.Namespace) -> models.ModelSpec:
    changes = FineTuning(lora_rank=args.lora_rank, quantize=args.quantize, reference=args.reference_model)
    return models.load(args.model, dict(args.set), changes)


def _predict(args: argparse.Namespace, config: DryRunConfig, choice: MemoryPlan) -> dict[str, Any]:
    gpu, recorder = GPUS[args.gpu], Recorder()
    record_steps(_load(args), config, choice, recorder)
    cluster = Cluster(gpu=gpu, network=args.network or gpu.network, node_size=args.gpus_per_node)
    return prediction_report(predict(recorder.trace, cluster), args.gpu, cluster, args.tokens)


def _make_config(args: argparse.Namespace) -> DryRunConfig:
    for name, limit in {"ranks": limits.RANKS, "tokens": limits.TOKENS, "lora_rank": limits.WIDTH}.items():
        if (getattr(args, name) or 0) > limit:
            raise ValueError(f"--{name.replace('_', '-')} {getattr(args, name)} is over the limit of {limit:,}.")
    if args.network and not args.gpu:
        raise ValueError(f"--network is for the predicted step time, which also needs --gpu: {', '.join(GPUS)}.")
    if (offload := _OFFLOAD[args.cpu_offload or "false"]) and args.gpu:
        raise ValueError("The predicted step time does not cover the copies of --cpu-offload. Leave --gpu out.")
    length = args.sequence_length or args.tokens
    if args.tokens % length:
        raise ValueError(f"--tokens {args.tokens} is not a multiple of --sequence-length {length}.")
    node_size = min(args.ranks, args.gpus_per_node)
    return DryRunConfig(
        mesh=Mesh(world_size=args.ranks, shard_size=args.shard_size or args.ranks, node_size=node_size),
        batch_shape=(args.tokens // length, length),
        precision=args.precision,
        optimizer=args.optimizer,
        layers=args.layers,
        param_dtype=args.param_dtype and getattr(torch, args.param_dtype),
        reduce_dtype=args.reduce_dtype and getattr(torch, args.reduce_dtype),
        expert_parallel=args.expert_parallel,
        cpu_offload=offload,
        average=args.average,
        host_memory=args.host_memory and _parse_memory(args.host_memory, "--host-memory"),
    )


def _parse_memory(text: str, flag: str) -> int:
    size = parse_size(text, flag)
    if size < 1024:
        raise ValueError(f"{flag} {text} means {size} bytes. Add a unit, as in 80GiB.")
    return size


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 1 or more.")
    return int(text)


def _bandwidth(text: str) -> float:
    """Return bytes per second."""
    match = re.fullmatch(r"(\d+\.?\d*) ?G([Bb])(?:/s|ps)", text.strip())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a bandwidth. Give bytes as 100GB/s, or bits as 800Gb/s.")
    return float(match[1]) * 1e9 / (8 if match[2] == "b" else 1)


def _key_value(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is read as JSON, or as True, False or None, and is otherwise a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} does not have the form KEY=VALUE, such as num_hidden_layers=40.")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except json.JSONDecodeError:
        return key, value
