"""`yafsdp export` writes the weights of a checkpoint as safetensors, in the form that their user will open."""

import argparse
import math
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lightning_yafsdp.checkpoint import filesystem
from lightning_yafsdp.checkpoint.export import Weight, Weights, Writer, saved_weights, write_json
from lightning_yafsdp.checkpoint.open_files import OpenFiles, read_one_version
from lightning_yafsdp.checkpoint.reader import Reader
from lightning_yafsdp.cli.adapters import Adapters, has_adapters
from lightning_yafsdp.cli.base_model import BaseModel
from lightning_yafsdp.deferred_init.module_tensors import format_names
from lightning_yafsdp.plan.budget import parse_size

_DTYPES = ("float64", "float32", "float16", "bfloat16")
_FILE_SIZE = "5GB"


def add_parser(subparsers: Any) -> None:
    summary = "write a checkpoint's weights as safetensors, or as a folder for from_pretrained"
    parser = subparsers.add_parser("export", help=summary, description=f"W{summary[1:]}.")
    add = parser.add_argument
    add("checkpoint", help="the path or URL of a checkpoint file or folder")
    add("output", help="the path or URL of a .safetensors file, or of a folder")
    add("--base", metavar="MODEL", help="a folder or Hub name: check the weights against it, and copy its small files")
    add("--dtype", choices=_DTYPES, help="cast floating-point tensors to this dtype (default: no cast)")
    add(
        "--strip-prefix",
        default="",
        metavar="PREFIX",
        help="export only the submodule with this name, such as model, and remove that prefix from its keys",
    )
    add("--max-shard-size", metavar="SIZE", help=f"the size of one file (default: {_FILE_SIZE} with --base, else any)")
    settings = parser.add_mutually_exclusive_group().add_argument
    settings("--lora-alpha", type=float, help="the lora_alpha of a plain LoRA run, which no checkpoint records")
    settings("--adapter-config", type=Path, help="the adapter_config.json of any other peft run, or its folder")
    add("--merge", action="store_true", help="merge the adapters into the base, and write a whole model")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    try:
        _check_arguments(args)
        notes = read_one_version(filesystem.locate(args.checkpoint), lambda files: _export(files, args))
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        sys.exit(f"yafsdp export: could not export {args.checkpoint}: {error}")
    print("\n".join(notes))


def _check_arguments(args: argparse.Namespace) -> None:
    if args.output.endswith(".safetensors") and (args.base or args.max_shard_size):
        raise ValueError("--base and --max-shard-size write several files. Give a folder as the output.")
    if not args.base and (args.merge or args.lora_alpha is not None or args.adapter_config):
        raise ValueError("adapters need --base, the folder or Hub name of the model that they were trained on.")
    if args.lora_alpha is not None and not 0 < args.lora_alpha < math.inf:
        raise ValueError(f"--lora-alpha {args.lora_alpha} is not a positive number.")


def _export(files: OpenFiles, args: argparse.Namespace) -> list[str]:
    """Return what to tell the user."""
    output, is_file = filesystem.locate(args.output), args.output.endswith(".safetensors")
    size = args.max_shard_size or (args.base and _FILE_SIZE)
    file_size = parse_size(size, "--max-shard-size") if size else math.inf
    saved, left_out = saved_weights(Reader.of_all(files), args.strip_prefix)
    base = BaseModel(args.base) if args.base else None
    if base is not None and isinstance(output, Path) and output.resolve() == base.folder.resolve():
        raise ValueError("the output would overwrite --base. Give another folder.")
    weights, adapter_config = _choose(saved, base, args, is_file=is_file)
    if not (is_file or adapter_config) and filesystem.exists(filesystem.join(output, "adapter_config.json")):
        raise ValueError(f"{output} holds adapters, which from_pretrained would load too. Give another folder.")

    writer = Writer(getattr(torch, args.dtype) if args.dtype else None, lambda count: bar.update(count))
    with closing(files), tqdm(total=writer.size_of(*weights.values()), unit="B", unit_scale=True) as bar:
        if is_file or adapter_config:
            writer.write_file(output if is_file else filesystem.join(output, "adapter_model.safetensors"), weights)
        else:
            writer.write_model(output, weights, file_size)
    if base is not None:
        left_out += base.left_out
        base.copy_files(output, None if adapter_config else writer.dtype_of(max(weights.values(), key=writer.size_of)))
    if adapter_config:
        write_json(filesystem.join(output, "adapter_config.json"), adapter_config)

    if writer.overflowed:
        names = format_names(writer.overflowed, 8)
        print(f"Warning: {args.dtype} overflows, so these now hold infinities: {names}. Use bfloat16.", file=sys.stderr)
    notes = [f"Left out because they lack the prefix or are not tensors: {format_names(left_out, 5)}"] * bool(left_out)
    notes.append(f"Wrote {len(weights)} tensors to {output}")
    if is_file and has_adapters(saved):
        notes.append("They have peft's names, so from_pretrained cannot open them. For that, give a folder and --base.")
    elif base is None and not is_file:
        notes.append("from_pretrained also needs a config, and its own names for the weights. --base sees to both.")
    return notes


def _choose(
    saved: Mapping[str, Weight | None], base: BaseModel | None, args: argparse.Namespace, *, is_file: bool
) -> tuple[Weights, dict[str, Any] | None]:
    """Return the weights to write, and peft's settings if they are adapters."""
    if has_adapters(saved) and not is_file:
        if base is None:
            raise ValueError(
                "it holds peft's adapters, which from_pretrained cannot open as they are. Pass --base with the model "
                "that they were trained on, and --lora-alpha. Add --merge for a whole model."
            )
        adapters = Adapters(saved, base, alpha=args.lora_alpha, config=args.adapter_config)
        return (adapters.merged(), None) if args.merge else (adapters.weights(), adapters.config.to_dict())
    if args.merge or args.lora_alpha or args.adapter_config:
        raise ValueError("it holds no adapters of peft. Leave out --merge, --lora-alpha and --adapter-config.")
    if base is not None:
        return base.fitting(saved), None
    for key in (key for key, weight in saved.items() if weight is None):
        raise ValueError(f"{key} is not a plain dense tensor. Load the checkpoint with torch.load to convert it.")
    return {key: weight for key, weight in saved.items() if weight is not None}, None
