"""What a run leaves behind: no threads, sockets or memory, and state that can still be saved."""

import atexit
import contextlib
import gc
import os
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_yafsdp import YaFSDPStrategy
from memory import PeakMemory
from ranks import make_trainer, rank, run_ranks, start_ranks
from small_runs import WIDTH, Model, SameBatch, batches, step_held_by, wait_for, weights_after

WIDE = 512  # 4 MB of weights


def held():
    """Threads, open files and sockets, process groups, and the bytes of all tensors alive."""
    gc.collect()
    time.sleep(0.2)  # for the store to see that clients have gone
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "files": len(os.listdir("/proc/self/fd")),
        "groups": len(dist.distributed_c10d._world.pg_map),
        "bytes": sum(storages.values()),
    }


class Failing(Model):
    def on_after_backward(self):
        if self.global_step == 1:
            raise ArithmeticError


@pytest.mark.slow
def test_ten_trainers_hold_no_more_than_one():
    def run(number):
        strategy = YaFSDPStrategy(async_checkpoint=number % 2 == 0)
        trainer = make_trainer(strategy, max_steps=2, callbacks=[ModelCheckpoint(str(number))])
        with contextlib.suppress(ArithmeticError, RuntimeError) if number % 3 == 2 else contextlib.nullcontext():
            trainer.fit((Failing if number % 3 == 2 else Model)(WIDE), SameBatch(WIDE))
        return trainer

    def work():
        run(0)
        first = held()
        kept = [run(number) for number in range(1, 10)]
        while_kept = held()
        kept.clear()
        return first, while_kept, held()

    for first, while_kept, last in run_ranks(work, checked=False):
        assert all(last[key] <= first[key] for key in first), (first, last)
        while_kept["files"] -= 3  # The modules of the failed runs stay sharded, each in an arena of shared memory.
        assert all(while_kept[key] <= first[key] for key in ("threads", "files", "groups")), (first, while_kept)
        assert first["groups"] == 1 and first["bytes"] < 100_000


def test_trainers_leave_no_descriptor_or_thread_to_the_garbage_collector():
    def work():
        gc.disable()
        counts = []
        for number in range(4):
            trainer = make_trainer(max_steps=1)
            trainer.fit(Model(), SameBatch())
            trainer.save_checkpoint(f"{number}.ckpt")
            trainer.validate(Model(), batches(), ckpt_path=f"{number}.ckpt", verbose=False)
            time.sleep(0.3)  # for the store to see that clients have gone
            counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
        return counts

    for first, *_, last in run_ranks(work, checked=False):
        assert last == first


@pytest.mark.first
@pytest.mark.parametrize("count", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_making_the_module_whole_takes_the_model_and_one_tensor(count):
    class Large(Model):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.Sequential(torch.nn.Linear(WIDTH, 2**21))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_train_end(self):
            memory.restart(cpu)
            self.during = memory.read(cpu)

    def work():
        make_trainer(max_steps=1).fit(Model(), SameBatch())  # It loads what a run needs.
        memory.__init__()
        strategy = YaFSDPStrategy(transport="collectives")  # Pages that ranks share would blur the peak.
        make_trainer(strategy, max_steps=1).fit(model := Large(), SameBatch())
        return memory.read(cpu) / max(model.during, 2 * model.blocks[0].weight.nbytes + 40e6)

    memory, cpu = PeakMemory(), torch.device("cpu")
    assert max(run_ranks(work, count, checked=False)) < 1.1  # One more copy of the weight would be over 1.2.


class Gated(torch.nn.Linear):
    def forward(self, x):
        self.logged = super().forward(x).softmax(-1)  # Backward never reaches this, so its saved tensors stay.
        return super().forward(x)


def test_a_graph_that_the_model_keeps_holds_neither_layers_nor_optimizers():
    def work():
        model, trainer = Model(), make_trainer(max_steps=2)
        model.blocks = torch.nn.Sequential(Gated(WIDTH, WIDTH), Gated(WIDTH, WIDTH))
        trainer.fit(model, SameBatch())
        graph, watched = model.blocks[1].logged, [weakref.ref(model.blocks[1]), weakref.ref(trainer.optimizers[0])]
        del model, trainer
        gc.collect()
        return graph.grad_fn is not None, [reference() is None for reference in watched]

    assert run_ranks(work, checked=False) == [(True, [True, True])] * 2


class Gauge(Callback):
    def __init__(self):
        self.readings = []

    def on_validation_start(self, trainer, module):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        self.readings.append((pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks()))


def memory_over(steps, every):
    """For each rank, its resident bytes and Python objects at each validation, after which it saves."""

    def work():
        gauge = Gauge()
        trainer = make_trainer(max_steps=steps, val_check_interval=every, callbacks=[gauge, ModelCheckpoint("saved")])
        trainer.fit(Model(160, 3), SameBatch(160), batches(8, 160))
        assert os.listdir("saved") == [f"epoch=0-step={steps}.ckpt"] or rank() > 0
        return gauge.readings

    return run_ranks(work, checked=False, timeout=steps + 200)


@pytest.mark.slow
def test_memory_is_flat():
    for readings in memory_over(120, 15):
        (early_bytes, early_objects), (late_bytes, late_objects) = readings[2], readings[-1]
        assert late_bytes - early_bytes < 4e6, readings  # Leaking each step's gradients would add over 10 MB.
        assert late_objects - early_objects < 2 * 75, readings  # fewer than two a step


@pytest.mark.parametrize("on_meta", [False, True])
def test_saving_after_a_run(on_meta, tmp_path):
    def work():
        with torch.device("meta" if on_meta else "cpu"):
            model = Model()
        trainer = make_trainer(max_steps=1)
        trainer.fit(Model(), SameBatch())
        trainer.save_checkpoint(tmp_path / "first.ckpt")
        trainer = make_trainer(max_steps=3, max_epochs=-1)
        trainer.fit(model, SameBatch(), ckpt_path=tmp_path / "first.ckpt")
        trainer.save_checkpoint(tmp_path / "second.ckpt")
        if on_meta or rank() == 0:  # A module that was built whole is whole again, and needs no other rank.
            torch.save(model.state_dict(), tmp_path / f"{rank()}.pt")

    run_ranks(work, 3)
    assert step_held_by(tmp_path / "second.ckpt") == 3
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), weights_after(3))


@pytest.mark.slow
@pytest.mark.parametrize("saver, others_exit", [(0, False), (0, True), (1, True)])
def test_saving_on_one_rank_after_a_run_says_that_all_must(saver, others_exit, tmp_path):
    def work():
        atexit._clear()  # pytest's
        trainer = make_trainer(max_steps=1, timeout=10 if not others_exit else 180)
        trainer.fit(Model(), SameBatch())
        if rank() == saver:
            with pytest.raises(RuntimeError) as caught:
                trainer.save_checkpoint(tmp_path / "lone.ckpt")
            (tmp_path / "message").write_text(str(caught.value))
        while not others_exit and not (tmp_path / "message").exists():
            time.sleep(0.1)
        atexit._run_exitfuncs()
        os._exit(0)

    ranks = start_ranks(work, 2, tmp_path)
    try:
        wait_for(lambda: all(rank.has_ended() for rank in ranks), "the ranks")
    finally:
        for process in ranks:
            process.kill()
    assert [process.status for process in ranks] == [0, 0], [process.log for process in ranks]
    message = (tmp_path / "message").read_text()
    assert f"rank {saver} is calling save_checkpoint" in message and "every rank must call it" in message
    assert not (tmp_path / "lone.ckpt").exists()


def test_saving_without_any_run(tmp_path):
    trainer = make_trainer(count=2)
    trainer.strategy.connect(Model())
    trainer.save_checkpoint(tmp_path / "untrained.ckpt")
    assert step_held_by(tmp_path / "untrained.ckpt") == 0
