"""Turn a rehearsal into the answer: plain data first, and a table of it."""

from typing import Any

from lightning_yafsdp.cli.plan.rehearsal import Rehearsal, Run
from lightning_yafsdp.plan import costs, summary
from lightning_yafsdp.plan.budget import HEADROOM, Choice, choose, format_size, least_budget

_ROWS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "buffers": "buffers",
    "activations": "activations",
    "peak": "peak",
    "traffic": "sent per step",
}


def answer(rehearsal: Rehearsal, run: Run, memory: int) -> dict[str, Any]:
    """Sizes are bytes per rank. If nothing fits, they are those of the leanest plan."""
    plan, demand = rehearsal.plan, rehearsal.demand
    layers = len(demand.passes) - 1
    fits = demand.peak(layers, 0) * HEADROOM <= memory
    choice = choose(demand, memory) if fits else Choice(recomputed=layers, kept=0)
    ddp = _ddp(rehearsal, run)
    return {
        "parameters": sum(slot.span.numel for flat in plan.flats() for slot in flat.slots),
        "layers": layers,
        "units": len(plan.units) - 1,
        "ranks": run.groups.world_size,
        "batch_shape": list(run.batch_shape),
        "precision": run.precision,
        "memory": memory,
        "fits": fits,
        "least_memory": least_budget(demand.peak(layers, 0)),
        "recomputed_layers": choice.recomputed,
        "kept_units": choice.kept,
        "options": _options(rehearsal, run, choice, memory) if fits else None,
        "advice": summary.advice(plan, 0),
        "yafsdp": _yafsdp(rehearsal, run, choice),
        "ddp": ddp | {"fits": ddp["peak"] * HEADROOM <= memory},
    }


def _yafsdp(rehearsal: Rehearsal, run: Run, choice: Choice) -> dict[str, int]:
    plan, demand = rehearsal.plan, rehearsal.demand
    memory, peak = costs.memory(plan, choice.kept), demand.peak(choice.recomputed, choice.kept)
    activations = max(demand.passes[choice.recomputed], demand.update)
    unread = costs.unread_in_backward(rehearsal.layers)
    return {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer_state": rehearsal.state,
        "buffers": peak - memory.weights - memory.gradients - rehearsal.state - activations,  # the module's too
        "activations": activations,
        "peak": peak,
        "traffic": costs.traffic(plan, choice.kept, replicas=run.groups.replicas, unread=unread).total,
    }


def _ddp(rehearsal: Rehearsal, run: Run) -> dict[str, int]:
    """With `gradient_as_bucket_view=True`, nothing recomputed, and a ring all-reduce."""
    plan, demand, ranks = rehearsal.plan, rehearsal.demand, run.groups.world_size
    sizes = {flat: sum(slot.span.numel for slot in flat.slots) for flat in plan.flats()}
    gradients = sum(size * flat.dtype.itemsize for flat, size in sizes.items() if flat.trainable)
    # Autocast keeps its copies of the weights for backward.
    copies = sum(size * flat.gather_dtype.itemsize for flat, size in sizes.items() if flat.gather_dtype != flat.dtype)
    figures = {
        "weights": sum(size * flat.dtype.itemsize for flat, size in sizes.items()),
        "gradients": gradients,
        "optimizer_state": rehearsal.state * plan.shard_size,
        "buffers": 0,
        "activations": max(demand.passes[0] + copies, demand.update * plan.shard_size),
    }
    return figures | {"peak": sum(figures.values()), "traffic": 2 * (ranks - 1) * gradients // ranks}


def _options(rehearsal: Rehearsal, run: Run, choice: Choice, memory: int) -> dict[str, Any]:
    """The fixed options that come nearest to the choice. Only `memory_budget` keeps some units and not others."""
    options: dict[str, Any] = {"layers": list(run.layers)} if run.layers else {}
    if run.groups.replicas > 1:
        options["shard_size"] = run.groups.shard_size
    if choice.recomputed:
        options["activation_checkpointing"] = choice.recomputed
    if choice.kept == len(rehearsal.plan.units) - 1:
        options["zero_stage"] = 2
    elif choice.kept:
        options.pop("activation_checkpointing", None)
        options["memory_budget"] = _exactly(memory)
    return options


def _exactly(size: int) -> str | int:
    units = (("GiB", 1 << 30), ("GB", 10**9), ("MiB", 1 << 20), ("MB", 10**6))
    return next((f"{size // factor}{unit}" for unit, factor in units if size % factor == 0), size)


def as_table(answer: dict[str, Any]) -> str:
    sequences, length = answer["batch_shape"]
    lines = [
        f"{answer['parameters']:,} parameters, {answer['layers']} layers, {answer['precision']}",
        f"{answer['ranks']} ranks of {format_size(answer['memory'])}, each with {sequences} x {length} tokens",
        "",
        f"{'per rank':16}{'YaFSDP':>12}{'DDP':>12}",
    ]
    for key, label in _ROWS.items():
        lines.append(f"{label:16}" + "".join(f"{format_size(answer[side][key]):>12}" for side in ("yafsdp", "ddp")))
    lines.append(
        f"{'fits':16}" + "".join(f"{'yes' if f else 'no':>12}" for f in (answer["fits"], answer["ddp"]["fits"]))
    )
    return "\n".join([*lines, "", *_verdict(answer), *filter(None, [answer["advice"]])])


def _verdict(answer: dict[str, Any]) -> list[str]:
    least = f"With every layer recomputed it needs {format_size(answer['least_memory'])} per rank."
    if not answer["fits"]:
        return [f"It does not fit. {least}", "Try more ranks, a larger shard size, fewer tokens or bf16-true."]
    arguments = ", ".join(f"{name}={value!r}" for name, value in answer["options"].items()).replace("'", '"')
    return [
        f"It fits, with {answer['recomputed_layers']} of {answer['layers']} layers recomputed and "
        f"{answer['kept_units']} of {answer['units']} units kept gathered:",
        f"    YaFSDPStrategy({arguments})",
        least,
    ]
