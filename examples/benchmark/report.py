"""Checks that the benchmark's losses agree, and turns its measurements into a table and a chart."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmark.settings import CONTENDERS, Measurement, Workload

# In bf16 the contenders round different values: FSDP also rounds norms and the residual stream. Muon computes in bf16.
LOSS_TOLERANCE = {"32-true": 1e-4, "bf16-mixed": 1e-2}
_PALETTE = ["#d55e00", "#e69f00", "#999999", "#56b4e9", "#0072b2", "#009e73", "#cc79a7", "#f0e442", "#000000"]
COLOURS = dict(zip(CONTENDERS, _PALETTE, strict=True))


@dataclass(frozen=True, kw_only=True)
class Row:
    """The results of one contender in one scenario, over all rounds."""

    scenario: str
    contender: str
    step_seconds: float
    """The median over all timed steps of all rounds."""
    fastest_round: float
    slowest_round: float
    tokens_per_second: float
    peak_bytes: int
    last_loss: float
    loss_agrees: bool


def summarise(scenario: str, workload: Workload, rounds: dict[str, list[Measurement]]) -> list[Row]:
    """Compare each step's loss with DDP's, or with the first contender's where DDP did not run."""
    rows, tolerance = [], LOSS_TOLERANCE["bf16-mixed" if workload.scenario.muon else workload.precision]
    for contender, runs in rounds.items():
        expected = rounds.get("ddp", next(iter(rounds.values())))[0].losses
        errors = [abs(loss / wanted - 1) for run in runs for loss, wanted in zip(run.losses, expected, strict=True)]
        seconds = statistics.median(step for run in runs for step in run.step_seconds)
        per_round = [statistics.median(run.step_seconds) for run in runs]
        rows.append(
            Row(
                scenario=scenario,
                contender=contender,
                step_seconds=seconds,
                fastest_round=min(per_round),
                slowest_round=max(per_round),
                tokens_per_second=workload.tokens_per_step / seconds,
                peak_bytes=max(run.peak_bytes for run in runs),
                last_loss=runs[0].losses[-1],
                loss_agrees=all(error <= tolerance for error in errors),
            )
        )
    return rows


def table(rows: list[Row]) -> str:
    """Return a Markdown table that is also easy to read in a terminal."""
    lines = [["scenario", "strategy", "ms/step", "range of rounds", "tokens/s", "peak MB/rank", "last loss"]]
    lines += [
        [
            row.scenario,
            CONTENDERS[row.contender],
            f"{row.step_seconds * 1e3:.1f}",
            f"{row.fastest_round * 1e3:.1f} to {row.slowest_round * 1e3:.1f}",
            f"{row.tokens_per_second:,.0f}",
            f"{row.peak_bytes / 1e6:,.0f}",
            f"{row.last_loss:.5f}" + ("" if row.loss_agrees else " DIFFERS"),
        ]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def draw(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # matplotlib is an optional dependency.

    scenarios = list(dict.fromkeys(row.scenario for row in rows))
    contenders = list(dict.fromkeys(row.contender for row in rows))
    thickness = 0.8 / len(contenders)
    figure = Figure(figsize=(10, 1.8 + 0.28 * len(scenarios) * len(contenders)), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2, sharey=True)
    for position, contender in enumerate(contenders):
        own = [row for row in rows if row.contender == contender]
        offsets = [scenarios.index(row.scenario) - 0.4 + (position + 0.5) * thickness for row in own]
        for axes, values in [
            (time_axes, [row.step_seconds * 1e3 for row in own]),
            (memory_axes, [row.peak_bytes / 1e6 for row in own]),
        ]:
            bars = axes.barh(offsets, values, thickness, color=COLOURS[contender], label=CONTENDERS[contender])
            axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize="small")
    for axes, label in [(time_axes, "Step time, ms"), (memory_axes, "Peak memory per rank, MB")]:
        axes.set_xlabel(f"{label} (less is better)")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    time_axes.set_yticks(range(len(scenarios)), scenarios)
    time_axes.invert_yaxis()
    figure.legend(*time_axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=120)
