"""Turns the result of a dry run into the report of `yafsdp plan`: a dict for `--json`, and a table made from it."""

from typing import Any

from lightning_yafsdp.cli.dry_run import DryRunConfig, DryRunResult
from lightning_yafsdp.cli.placement import Placement, place, state_bytes
from lightning_yafsdp.plan import costs, summary
from lightning_yafsdp.plan.budget import HEADROOM, MemoryPlan, format_size
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.timeline.hardware import Cluster
from lightning_yafsdp.timeline.replay import Prediction


def make_report(result: DryRunResult, config: DryRunConfig, budget: int) -> dict[str, Any]:
    """Sizes are bytes per rank. If the model does not fit, they are those of the memory plan with the lowest peak."""
    plan, placed = result.plan, place(result, config, budget)
    layers, fits, choice = len(result.profile.passes) - 1, placed.fits, placed.choice
    ddp = _ddp_costs(result, config)
    advice = [summary.advice(plan, 0), *summary.gathered_experts(result.gathered_experts)]
    return {
        "parameters": result.parameters,
        "layers": layers,
        "units": len(plan.units) - 1,
        "ranks": config.mesh.world_size,
        "batch_shape": list(config.batch_shape),
        "precision": config.precision,
        "memory": budget,
        "fits": fits,
        "least_memory": placed.least_memory,
        "host_memory": config.host_memory,
        "least_host_memory": placed.least_host_memory,
        "recomputed_layers": choice.recomputed,
        "kept_units": choice.kept,
        "options": _strategy_options(config, choice, len(plan.units) - 1, budget) if fits else None,
        "advice": "\n".join(filter(None, advice)) or None,
        "yafsdp": _yafsdp_costs(result, placed, config.mesh),
        "ddp": ddp | {"fits": ddp["peak"] * HEADROOM <= budget},
        "prediction": None,
        "expert_parallel": None,
    }


def compare_experts(sending: dict[str, Any], gathering: dict[str, Any]) -> dict[str, Any]:
    """Compare the reports with and without `expert_parallel`. What fits wins, then the shorter predicted step, and
    without predictions the fewer bytes."""
    on, off = (
        {
            "fits": report["fits"],
            "least_memory": report["least_memory"],
            "traffic": report["yafsdp"]["traffic"],
            "step_seconds": report["prediction"] and report["prediction"]["step_seconds"],
        }
        for report in (sending, gathering)
    )
    measure = (
        "least_memory" if not (on["fits"] and off["fits"]) else "step_seconds" if on["step_seconds"] else "traffic"
    )
    is_advised = (not on["fits"], on[measure]) < (not off["fits"], off[measure])
    return {"advised": is_advised, "on": on, "off": off}


def prediction_report(prediction: Prediction, gpu: str, cluster: Cluster, tokens: int) -> dict[str, Any]:
    return {
        "gpu": gpu,
        "gpus_per_node": cluster.node_size,
        "network_bytes_per_second": cluster.network,
        "step_seconds": prediction.step,
        "exposed_communication_seconds": prediction.exposed_communication,
        "tokens_per_second_per_gpu": tokens / prediction.step,
    }


def _yafsdp_costs(result: DryRunResult, placed: Placement, mesh: Mesh) -> dict[str, int]:
    plan, profile, choice = result.plan, placed.profile, placed.choice
    peak = profile.peak(choice.recomputed, choice.kept)
    activations = max(profile.passes[choice.recomputed], profile.update)
    tokens = result.token_bytes[choice.recomputed]
    return placed.on_device | {
        # The remainder is the all-gather buffers, the reduce-scatter buffers and the module's own buffers.
        "buffers": peak - sum(placed.on_device.values()) - activations,
        "activations": activations,
        "peak": peak,
        "host": placed.on_host,
        "traffic": costs.traffic(plan, choice.kept, replicas=mesh.replicas).total + tokens,
    }


def _ddp_costs(result: DryRunResult, config: DryRunConfig) -> dict[str, int]:
    """Estimate DDP's costs with `gradient_as_bucket_view=True`, no activation checkpointing and a ring all-reduce."""
    plan, profile, ranks = result.plan, result.profile, config.mesh.world_size
    sizes = {flat: sum(slot.span.numel for slot in flat.slots) for flat in plan.flats()}
    gradients = sum(size * flat.dtype.itemsize for flat, size in sizes.items() if flat.trainable)
    # Autocast saves its low-precision copies of the weights for backward.
    copies = sum(size * flat.gather_dtype.itemsize for flat, size in sizes.items() if flat.gather_dtype != flat.dtype)
    weights = sum(size * flat.dtype.itemsize for flat, size in sizes.items())
    memory = {
        "weights": weights,
        "gradients": gradients,
        "optimizer_state": sum(state_bytes(result, config)) * plan.shard_size,
        "average": weights * (config.average == "gpu"),
        "buffers": 0,
        "activations": max(profile.passes[0] + copies, profile.update * plan.shard_size),
    }
    host, traffic = weights * (config.average == "cpu"), 2 * (ranks - 1) * gradients // ranks
    return memory | {"peak": sum(memory.values()), "host": host, "traffic": traffic}


def _strategy_options(config: DryRunConfig, choice: MemoryPlan, units: int, budget: int) -> dict[str, Any]:
    """Return the arguments of YaFSDPStrategy that give this memory plan, using fixed options where they suffice."""
    options: dict[str, Any] = {"layers": list(config.layers)} if config.layers else {}
    dtypes = {"param_dtype": config.param_dtype, "reduce_dtype": config.reduce_dtype}
    options |= {name: str(dtype).removeprefix("torch.") for name, dtype in dtypes.items() if dtype}
    if config.mesh.replicas > 1:
        options["shard_size"] = config.mesh.shard_size
    if config.expert_parallel:
        options["expert_parallel"] = True
    if config.cpu_offload:
        options["cpu_offload"] = config.cpu_offload
    # Only `memory_budget` can reshard some units after forward and not others.
    if 0 < choice.kept < units or config.cpu_offload == "auto":
        return options | {"memory_budget": _format_exact_size(budget)}
    if choice.recomputed:
        options["activation_checkpointing"] = choice.recomputed
    if choice.kept == units:
        options["zero_stage"] = 2
    return options


def _format_exact_size(size: int) -> str | int:
    """Write the size with a unit if that needs no rounding."""
    units = (("GiB", 1 << 30), ("GB", 10**9), ("MiB", 1 << 20), ("MB", 10**6))
    return next((f"{size // factor}{unit}" for unit, factor in units if size % factor == 0), size)


def format_report(report: dict[str, Any]) -> str:
    """Return the table of costs per rank, followed by the recommended options and any advice."""
    sequences, length = report["batch_shape"]
    rows = [("per rank", "YaFSDP", "DDP")]
    for key, size in report["yafsdp"].items():
        label = {"traffic": "sent per step", "host": "in host memory"}.get(key, key.replace("_", " "))
        if size or key not in ("average", "host"):
            rows.append((label, format_size(size), format_size(report["ddp"][key])))
    rows.append(("fits", "yes" if report["fits"] else "no", "yes" if report["ddp"]["fits"] else "no"))
    paragraphs = [
        f"{report['architecture']}: {report['parameters']:,} parameters, {report['layers']} layers, "
        f"{report['precision']}\n"
        f"{report['ranks']} ranks of {format_size(report['memory'])}, each with {sequences} x {length} tokens",
        "\n".join(f"{label:16}{yafsdp:>12}{ddp:>12}" for label, yafsdp, ddp in rows),
        _recommendation(report) + (f"\n{report['advice']}" if report["advice"] else ""),
    ]
    if predicted := report["prediction"]:
        step, exposed = predicted["step_seconds"], predicted["exposed_communication_seconds"]
        paragraphs.append(
            f"Predicted, not measured, for nodes of {predicted['gpus_per_node']} x {predicted['gpu']} that send "
            f"{predicted['network_bytes_per_second'] / 1e9:g}GB/s each:\n"
            f"    {step:.3g} s per step, of which {exposed:.3g} s is exposed communication; "
            f"{predicted['tokens_per_second_per_gpu']:,.0f} tokens/s per GPU"
        )
    if experts := report["expert_parallel"]:
        verdict = "Use --expert-parallel." if experts["advised"] else "Leave --expert-parallel out."
        sides = (
            f"    {word} {_summary_of(experts[key])}" for word, key in (("with it:   ", "on"), ("without it:", "off"))
        )
        paragraphs.append("\n".join([f"The model has experts. {verdict}", *sides]))
    return "\n\n".join(paragraphs)


def _summary_of(side: dict[str, Any]) -> str:
    step = f", a predicted step of {side['step_seconds']:.3g} s" if side["step_seconds"] else ""
    fits = "" if side["fits"] else ", which does not fit"
    return f"{format_size(side['traffic'])} sent per step{step}, and at least {format_size(side['least_memory'])}{fits}"


def _recommendation(report: dict[str, Any]) -> str:
    minimum = f"With every layer recomputed it needs {format_size(report['least_memory'])} per rank."
    if report["least_host_memory"]:
        minimum += f"\nA node needs {format_size(report['least_host_memory'])} of host memory."
    if not report["fits"]:
        ways = "more ranks, a larger shard size, fewer tokens, bf16-true, adamw-8bit or --cpu-offload auto"
        return f"It does not fit. {minimum}\nTry {ways}."
    arguments = ", ".join(f"{name}={value!r}" for name, value in report["options"].items()).replace("'", '"')
    return (
        f"It fits, with {report['recomputed_layers']} of {report['layers']} layers recomputed and "
        f"{report['kept_units']} of {report['units']} units not resharded after forward:\n"
        f"    YaFSDPStrategy({arguments})\n{minimum}"
    )
