"""Compare YaFSDP with DDP, FSDP1 and FSDP2 on this machine's GPUs, or on CPU ranks where it has none."""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.multiprocessing.spawn import ProcessException

from arguments import positive, strategy_options
from benchmark.report import Row, draw, summarise, table
from benchmark.run import measure
from benchmark.settings import CONTENDERS, SCENARIOS, Measurement, Workload
from hardware import choose_hardware
from llama import PRESETS, shape_of


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), help="the workloads (default: all)")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="the strategies (default: all)")
    add("--accelerator", choices=["auto", "cpu", "cuda"], default="auto")
    add("--ranks", type=positive, help="default: all GPUs, or 2 on the CPU")
    add("--preset", choices=PRESETS, help="default: llama_1b on GPUs, small on the CPU")
    add("--depth", type=positive, help="the number of transformer blocks (default: the preset's)")
    add("--sequence-length", type=positive, help="default: 2048 on GPUs, 128 on the CPU")
    add("--batch-size", type=positive, default=1, help="samples per rank (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="runs of each strategy (default: %(default)s)")
    add("--warm-up", type=positive, default=2, help="untimed steps in each run (default: %(default)s)")
    add("--steps", type=positive, default=6, help="timed steps in each run (default: %(default)s)")
    add(
        "--options",
        type=strategy_options,
        default={},
        help="YaFSDPStrategy's options as JSON, like '{\"zero_stage\": 2}'",
    )
    add("--output", type=Path, default=Path("outputs/bench"), help="folder for the results (default: %(default)s)")
    args = parser.parse_args()

    args.accelerator = choose_hardware(args.accelerator)["accelerator"]
    on_cpu, gpus = args.accelerator == "cpu", torch.cuda.device_count()
    if not on_cpu and (args.ranks or 1) > gpus:
        parser.error(f"{args.ranks or 1} ranks need as many GPUs, and there are {gpus}. Try --accelerator cpu.")
    if "experts" in args.scenarios and find_spec("transformers") is None:
        print("The experts scenario is left out. It needs transformers: pip install '.[finetune]'", file=sys.stderr)
        args.scenarios = [scenario for scenario in args.scenarios if scenario != "experts"] or parser.exit(2)
    args.ranks = args.ranks or (2 if on_cpu else gpus)
    args.preset = args.preset or ("small" if on_cpu else "llama_1b")
    args.sequence_length = args.sequence_length or (128 if on_cpu else 2048)
    return args


def describe(args: argparse.Namespace) -> str:
    on_cpu = args.accelerator == "cpu"
    hardware = f"{os.cpu_count()} {platform.machine()} CPU cores" if on_cpu else torch.cuda.get_device_name()
    size = shape_of(args.preset, args.depth).parameter_count / 1e6
    return (
        f"Llama {args.preset} ({size:,.1f}M parameters), {args.batch_size} x {args.sequence_length} tokens per rank, "
        f"{args.ranks} ranks on {hardware}, torch {torch.__version__}"
    )


def run_scenario(scenario: str, args: argparse.Namespace) -> tuple[list[Row], list[str]]:
    """Return a row for each contender that finished, and a line for each problem."""
    workload = Workload(
        scenario=SCENARIOS[scenario],
        accelerator=args.accelerator,
        ranks=args.ranks,
        preset=args.preset,
        depth=args.depth,
        batch_size=args.batch_size,
        sequence_length=args.sequence_length,
        warm_up_steps=args.warm_up,
        timed_steps=args.steps,
        yafsdp_options=args.options,
    )
    rounds: dict[str, list[Measurement]] = {name: [] for name in args.contenders if workload.suits(name)}
    problems = []
    # The contenders alternate, so that a drift in the machine's speed affects them all equally.
    for number in range(1, args.rounds + 1):
        for contender in list(rounds):
            print(f"{scenario}, round {number} of {args.rounds}: {CONTENDERS[contender]}", file=sys.stderr)
            try:
                rounds[contender].append(measure(contender, workload))
            except ProcessException as error:
                print(error, file=sys.stderr)
                problems.append(f"{scenario}: {CONTENDERS[contender]} failed: {str(error).strip().splitlines()[-1]}")
                del rounds[contender]
    rows = summarise(scenario, workload, rounds)
    problems += [f"{scenario}: {CONTENDERS[row.contender]}'s losses differ." for row in rows if not row.loss_agrees]
    return rows, problems


def write_results(rows: list[Row], problems: list[str], args: argparse.Namespace) -> str:
    """Write results.json and results.md, and return the text of the latter."""
    title = describe(args)
    if any(row.scenario == "experts" for row in rows):
        title += ". In the experts scenario, the model is a Mixtral of that width and depth."
    report = f"{title}\n\n{table(rows)}\n"
    results = {"title": title, "arguments": vars(args), "rows": [asdict(row) for row in rows], "problems": problems}
    (args.output / "results.json").write_text(json.dumps(results, indent=2, default=str))
    (args.output / "results.md").write_text(report)
    return report


def main() -> None:
    args = parse_arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    problems: list[str] = []
    for scenario in dict.fromkeys(args.scenarios):
        new_rows, new_problems = run_scenario(scenario, args)
        rows, problems = rows + new_rows, problems + new_problems
        report = write_results(rows, problems, args)  # An interrupted run keeps its finished scenarios.

    print(f"\n{report}")
    if find_spec("matplotlib") is None:
        print("No chart was drawn. It needs matplotlib: pip install '.[plot]'")
    elif rows:
        draw(rows, describe(args), args.output / "chart.png")
    print(f"The results are in {args.output}.")
    if problems:
        sys.exit("\n".join(problems))
    print("The losses agree at every step.")


if __name__ == "__main__":
    main()
