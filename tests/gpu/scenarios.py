"""What the GPU tests run. Each launch is a fresh process, which forks its ranks before anything has touched CUDA.

All of it also runs on the CPU, so that a machine without a GPU keeps it working.
"""

import functools
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[3:]))  # Importing these now fails.

import torch
import torch.distributed as dist

import programs
from lightning_yafsdp import YaFSDPStrategy
from programs import Model, Program
from ranks import rank, run_ranks

TESTS = Path(__file__).parents[1]


@dataclass(frozen=True, kw_only=True)
class Machine:
    accelerator: str
    backend: str
    ranks: int
    one_device: bool  # Each rank then poses as a node of its own.
    programs: int = 12

    def enter(self):
        """In each rank. Returns the arguments of its Trainers."""
        if self.one_device:
            os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank()), NCCL_HOSTID=f"rank{rank()}")
            os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        nodes = self.ranks if self.one_device else 1
        return {
            "accelerator": self.accelerator,
            "backend": self.backend,
            "devices": self.ranks // nodes,
            "num_nodes": nodes,
        }


def connect(machine, options):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(machine.backend, rank=rank(), world_size=machine.ranks, timeout=timedelta(seconds=60))
    total = torch.ones((), device="cuda")
    dist.all_reduce(total)
    assert total.item() == machine.ranks


def parity(machine, options):
    for seed in range(machine.programs):
        programs.check(programs.draw_program(seed, machine.ranks, own=seed % 2 == 1), tolerance=1e-7, **options)


def mixed_precision(machine, options):
    program = Program(ranks=machine.ranks, recomputed=2, clip=0.5, validates=True)
    for precision in ("bf16-mixed", "16-mixed") if machine.accelerator == "cuda" else ("bf16-mixed",):
        ours = programs.train(Model(program).float(), precision=precision, **options)
        ddp = programs.train(Model(program).float(), precision=precision, strategy="ddp", **options)
        torch.testing.assert_close(ours.state_dict(), ddp.state_dict(), rtol=0, atol=5e-4)


def stress(machine, options):
    """Hold back each stream in turn, so that the other runs as far ahead as its waits allow."""
    on_gpu = machine.accelerator == "cuda"
    pause = (lambda: torch.cuda._sleep(4_000_000)) if on_gpu else (lambda: time.sleep(0.001))
    for seed in range(max(1, machine.programs // 3)):
        program = programs.draw_program(seed, machine.ranks, own=seed % 2 == 1)
        for stream in ("communication", "compute"):
            with programs.delayed(**{stream: pause}):
                programs.check(replace(program, hidden=(8, 20, 5, 12, 16)), tolerance=1e-7, **options)


class Steady(Model):
    """From the third step's forward to the end of its update, and so on, any wait for the device is an error."""

    def on_train_start(self):
        self.in_use = []

    def training_step(self, batch):
        self.forbid_waiting(self.global_step >= 2)
        return super().training_step(batch)

    def on_before_optimizer_step(self, optimizer):
        pass

    def on_train_batch_end(self, *_):
        self.forbid_waiting(False)
        self.in_use.append(torch.cuda.memory_allocated() if self.on_gpu else 0)

    def forbid_waiting(self, forbidden):
        if self.on_gpu and dist.get_backend() == "nccl":  # Gloo copies through the host.
            torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


def steady_step(machine, options):
    model = programs.train(Steady(Program(ranks=machine.ranks, steps=6, direct=True, clip=0.5)), **options)
    assert len(model.in_use) == 6
    assert len(set(model.in_use[2:])) == 1 or machine.backend == "gloo", model.in_use


def budget_and_checkpoints(machine, options):
    """Neither a measured plan nor a way of saving changes a number."""
    program = Program(ranks=machine.ranks)
    batches = programs.loader(program, range(program.batches), rank())

    def fit(epochs, path=None, **settings):
        strategy = YaFSDPStrategy(process_group_backend=machine.backend, **settings)
        trainer = programs.make_trainer(program, strategy=strategy, max_epochs=epochs, **options)
        trainer.fit(Model(program), batches, ckpt_path=path)
        return trainer

    straight = fit(2).lightning_module.state_dict()
    for name in ("file", "distributed"):
        fit(1, memory_budget="1GiB", checkpoint_format=name).save_checkpoint(name)
        torch.testing.assert_close(fit(2, name).lightning_module.state_dict(), straight)


SCENARIOS = ["parity", "mixed_precision", "stress", "steady_step", "budget_and_checkpoints"]


def _python(*arguments):
    paths = [str(TESTS), str(TESTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    environment["CUDA_VISIBLE_DEVICES"] = environment.get("TESTS_HIDDEN_GPUS", "all")
    if environment["CUDA_VISIBLE_DEVICES"] == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)


def launch(machine, names, *, without=()):
    """Run scenarios, as if the packages in `without` were not installed."""
    return _python(__file__, json.dumps(asdict(machine)), ",".join(names), *without)


@functools.cache
def find_gpus():
    """All of them, or two ranks on the only one. None if there is none."""
    if not torch.backends.cuda.is_built():
        return None
    count = int(_python("-c", "import torch; print(torch.cuda.device_count())").stdout.split()[-1])
    if not count:
        return None
    machine = Machine(accelerator="cuda", backend="nccl", ranks=max(count, 2), one_device=count == 1)
    if machine.one_device and launch(machine, ["connect"]).returncode:
        return replace(machine, backend="gloo")
    return machine


def _run(machine, names):
    options = machine.enter()
    for name in names:
        print(f"== {name} on {machine}")
        globals()[name](machine, options)


if __name__ == "__main__":
    chosen = Machine(**json.loads(sys.argv[1]))
    run_ranks(lambda: _run(chosen, sys.argv[2].split(",")), chosen.ranks, timeout=450)
