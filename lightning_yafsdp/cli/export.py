"""`yafsdp export` writes the weights of a checkpoint to a safetensors file."""

import argparse
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from lightning_yafsdp.checkpoint import filesystem
from lightning_yafsdp.checkpoint.export import Export
from lightning_yafsdp.checkpoint.open_files import OpenFiles, read_one_version
from lightning_yafsdp.checkpoint.reader import Reader

_DTYPES = ("float64", "float32", "float16", "bfloat16")


def add_parser(subparsers: Any) -> None:
    summary = "write a checkpoint's weights to a safetensors file"
    parser = subparsers.add_parser("export", help=summary, description=f"{summary.capitalize()}, block by block.")
    parser.add_argument("checkpoint", help="the path or URL of a checkpoint file or folder")
    parser.add_argument("output", type=Path, help="a .safetensors file, or a folder to put model.safetensors in")
    parser.add_argument("--dtype", choices=_DTYPES, help="cast floating-point tensors to this dtype (default: no cast)")
    parser.add_argument(
        "--strip-prefix",
        default="",
        metavar="PREFIX",
        help="export only the submodule with this name, such as model, and remove that prefix from its keys",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    output = args.output if args.output.suffix == ".safetensors" else args.output / "model.safetensors"
    dtype = getattr(torch, args.dtype) if args.dtype else None

    def write(files: OpenFiles) -> Export:
        export = Export(Reader.of_all(files), args.strip_prefix, dtype)
        with closing(files), tqdm(total=export.size, unit="B", unit_scale=True, desc=output.name) as bar:
            export.write(output.absolute(), bar.update)
        return export

    try:
        export = read_one_version(filesystem.locate(args.checkpoint), write)
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        sys.exit(f"yafsdp export: could not export {args.checkpoint}: {error}")
    if export.left_out:
        more = ", ..." if len(export.left_out) > 5 else ""
        print(f"Left out because they lack the prefix or are not tensors: {', '.join(export.left_out[:5])}{more}")
    print(f"Wrote {len(export.tensors)} tensors to {output}")
