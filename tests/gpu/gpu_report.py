"""What one GPU can show in ten minutes: host time per layer, step time, planned and measured memory, then tests.

Run it with `make gpu-report`. Two ranks that share a GPU take turns on it, and NCCL connects them through sockets. So
their step time compares the strategies' traffic, and the step time of one rank compares their work on the device.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import devices  # isort: skip (it prepares the process for the import of torch)
import lightning as L
import torch

from benchmark import report as bench_report
from benchmark import run as bench_run
from benchmark.settings import CONTENDERS, SCENARIOS, Workload
from lightning_yafsdp.plan.budget import format_size
from lightning_yafsdp.trainer.strategy import runtime_of
from ranks import RankFailure, run_ranks

TESTS = Path(__file__).parents[1]
# The most telling first, because the time may run out.
TEST_FILES = ["gpu", "low_precision", "parity_trainer", "budget", "checkpoint", "parity_*", "programs", "transformers"]

WORKLOAD = Workload(
    scenario=SCENARIOS["bf16"],
    accelerator="cuda",
    ranks=2,
    preset="tiny" if devices.IS_SIMULATED else "llama_1b",
    depth=8,
    batch_size=1 if devices.IS_SIMULATED else 4,
    sequence_length=64 if devices.IS_SIMULATED else 2048,
    warm_up_steps=2,
    timed_steps=4,
    yafsdp_options={},
)


def fit(contender, workload, *callbacks):
    return bench_run.fit(contender, workload, callbacks=list(callbacks), **devices.placement(workload.ranks))


class HostTime(L.Callback):
    """The time that the host takes to queue a step. The benchmark's module waits for the device after this hook."""

    def __init__(self):
        self.seconds = []

    def on_train_batch_end(self, trainer, module, *_):
        if module.step_ends:
            self.seconds.append(time.perf_counter() - module.step_ends[-1])


def host_time(launch):
    """Host time per layer and step"""
    # So few layers that their kernels fit in the device's queue. If it filled up, the host would wait.
    depths, tiny = (2, 6), replace(WORKLOAD, preset="tiny", batch_size=1, sequence_length=16, timed_steps=20)

    def seconds(contender, depth):
        fit(contender, replace(tiny, depth=depth), timer := HostTime())
        return statistics.median(timer.seconds)

    def work():
        return {name: [seconds(name, depth) for depth in depths] for name in ("yafsdp", "fsdp2", "ddp")}

    results = launch(work, 2)
    per_layer = {name: (deep - shallow) / (depths[1] - depths[0]) for name, (shallow, deep) in results.items()}
    for name, seconds in per_layer.items():
        print(f"- {CONTENDERS[name]}: {seconds * 1e3:.2f} ms, which is {seconds / per_layer['fsdp2']:.2f} of FSDP2's")


def step_time(launch):
    """Step time"""
    rows = []
    for workload in (replace(WORKLOAD, ranks=1), WORKLOAD):
        rounds = {name: [launch(partial(fit, name, workload), workload.ranks)] for name in ("fsdp2", "yafsdp")}
        rows += bench_report.summarise(f"ranks={workload.ranks}", workload, rounds)
    print(bench_report.table(rows), end="\n\n")
    for theirs, ours in zip(rows[::2], rows[1::2], strict=True):
        print(f"- {ours.scenario}: YaFSDP takes {ours.step_seconds / theirs.step_seconds:.2f} of FSDP2's time")
    if not all(row.loss_agrees for row in rows):
        raise RankFailure("The losses differ.")


class Forecast(L.Callback):
    """The plan that `memory_budget` has chosen, and the peak that it expects."""

    def on_train_end(self, trainer, module):
        budget = runtime_of(trainer.strategy).engine.budget
        self.choice, self.peak = budget.choice, budget.profile.peak(budget.choice.recomputed, budget.choice.kept)


def ask_yafsdp_plan():
    model = ["llama:Llama", "--set", f"preset={WORKLOAD.preset}", "--set", f"depth={WORKLOAD.depth}"]
    length = WORKLOAD.sequence_length
    batch = [f"--tokens={WORKLOAD.batch_size * length}", f"--sequence-length={length}"]
    command = [sys.executable, "-c", "from lightning_yafsdp.cli.main import main; main()", "plan", *model, *batch]
    return json.loads(subprocess.check_output([*command, "--ranks=2", "--memory=1TB", "--json"]))


def memory(launch):
    """Planned and measured peak memory per rank"""

    def measure(options, *callbacks):
        return fit("yafsdp", replace(WORKLOAD, timed_steps=1, yafsdp_options=options), *callbacks).peak_bytes

    def under_budget(budget):
        measured = measure({"memory_budget": budget}, forecast := Forecast())
        return forecast.choice, forecast.peak, measured

    def compared(planned, measured):
        return f"planned {format_size(planned)}, measured {format_size(measured)} ({measured / planned:.3f} of that)"

    plan = ask_yafsdp_plan()
    most = launch(partial(measure, plan["options"]), 2)
    print(f"- `yafsdp plan`, with {plan['options']}: {compared(plan['yafsdp']['peak'], most)}")
    budget = int(0.85 * most)
    choice, planned, measured = launch(partial(under_budget, budget), 2)
    print(f"- memory_budget={format_size(budget)}, {choice.recomputed} recomputed:", compared(planned, measured))
    if measured > budget:
        raise RankFailure("The peak is over the budget.")


def describe():
    versions = f"torch {torch.__version__}, Lightning {L.__version__}"
    tokens = f"{WORKLOAD.batch_size} x {WORKLOAD.sequence_length} tokens per rank"
    return (
        f"{devices.gpu_count()} x {torch.cuda.get_device_name()}, {versions}. "
        f"Llama {WORKLOAD.preset} with {WORKLOAD.depth} blocks, {tokens}, {WORKLOAD.precision}."
    )


def run_tests(seconds):
    """Interrupted when the time is up, after which pytest still reports on the tests that it has run."""
    files = dict.fromkeys(str(file) for name in TEST_FILES for file in sorted(TESTS.rglob(f"test_{name}.py")))
    with subprocess.Popen([sys.executable, "-m", "pytest", "--tb=short", *files]) as tests:
        with suppress(subprocess.TimeoutExpired):
            return tests.wait(seconds) == 0
        while tests.poll() is None:  # Python drops an interrupt that arrives in a destructor or during a fork.
            tests.send_signal(signal.SIGINT)
            time.sleep(5)
    print("The time is up before all tests have run. `make test-gpu` runs them without a limit.")
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=540, help="when to stop (default: %(default)s)")
    deadline = time.monotonic() + parser.parse_args().seconds
    if not devices.ON_GPU or devices.OBSTACLE or not devices.gpu_count():
        sys.exit(f"No GPU was found: {devices.OBSTACLE or 'it needs TEST_DEVICE=cuda, and a torch that sees one'}.")
    sys.stdout.reconfigure(line_buffering=True)

    def launch(work, count):
        """Rank 0's result. A launch that hangs leaves time for the others."""
        return run_ranks(work, count, timeout=min(120, deadline - time.monotonic()))[0]

    print(launch(describe, 1))
    if devices.IS_SIMULATED:
        print("This is a rehearsal on the simulated GPU. Its times say nothing about a real one.")
    problems = []
    for section in (host_time, step_time, memory):
        print(f"\n## {section.__doc__}\n")
        try:
            section(launch)
        except (RankFailure, subprocess.CalledProcessError) as error:
            print(error)
            problems.append(section.__doc__)
    print("\n## Tests\n")
    if not run_tests(deadline - time.monotonic()):
        problems.append("Tests")
    if problems:
        sys.exit(f"Failed or incomplete: {'; '.join(problems)}.")


if __name__ == "__main__":
    main()
