"""`yafsdp export`: a checkpoint's weights as a safetensors file."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lightning_yafsdp.checkpoint import places
from lightning_yafsdp.checkpoint.export import Export

_DTYPES = ("float64", "float32", "float16", "bfloat16")


def add_parser(subparsers: Any) -> None:
    summary = "write a checkpoint's weights to a safetensors file"
    parser = subparsers.add_parser("export", help=summary, description=f"{summary.capitalize()}, a block at a time.")
    parser.add_argument("checkpoint", help="a checkpoint file or folder: a path or a URL")
    parser.add_argument("output", type=Path, help="a .safetensors file, or a folder to put model.safetensors in")
    parser.add_argument("--dtype", choices=_DTYPES, help="convert floating-point tensors (default: keep each one's)")
    parser.add_argument(
        "--strip-prefix",
        default="",
        metavar="PREFIX",
        help="export only the submodule with this name, such as model, and take that name off its keys",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    output = args.output if args.output.suffix == ".safetensors" else args.output / "model.safetensors"
    try:
        export = Export(places.locate(args.checkpoint), args.strip_prefix, args.dtype and getattr(torch, args.dtype))
        with tqdm(total=export.size, unit="B", unit_scale=True, desc=output.name) as bar:
            export.write(output.absolute(), bar.update)
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        sys.exit(f"yafsdp export: could not export {args.checkpoint}: {error}")
    if export.left_out:
        more = ", ..." if len(export.left_out) > 5 else ""
        print(f"Left out, as outside the prefix or not tensors: {', '.join(export.left_out[:5])}{more}")
    print(f"Wrote {len(export.tensors)} tensors to {output}")
