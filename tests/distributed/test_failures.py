"""A rank dies, freezes, raises or gets a signal. All ranks end with a message, and no checkpoint is torn."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, IterableDataset

import devices
import parity_suite
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.checkpoint import save
from lightning_yafsdp.comm import links
from lightning_yafsdp.comm.shared_memory import SharedMemoryCollectives
from mixtures import Mixture
from ranks import PATIENCE, make_trainer, rank
from small_runs import Model, SameBatch, Scenarios, Uneven, batches, step_held_by, weights_after

pytestmark = pytest.mark.any_device

SHORT_TIMEOUT = 15
# Far below the other runs' timeout, and far above what an idle machine takes.
PROMPTLY = 45
SCENARIOS = Scenarios(at_once=8)


def scenario(work, *cases):
    """Make the decorated test run once per case of `work(folder, count, **case)`, with the ended ranks as `run`."""
    names = {}
    for case in cases:
        label = "-".join(f"{key}={getattr(value, '__name__', value)}" for key, value in case.items())
        names[label] = f"{work.__name__}-{label}"
        lost = [case["culprit"]] if case.get("act") in (die, freeze) else []
        SCENARIOS.add(names[label], partial(work, **case), case["count"], lost=lost)
    values = list(zip(names.values(), cases, strict=True))
    return pytest.mark.parametrize("run, case", values, ids=list(names), indirect=["run"])


@pytest.fixture(scope="module")
def scenarios(request, tmp_path_factory):
    specs = [getattr(item, "callspec", None) for item in request.session.items if item.module is request.module]
    SCENARIOS.begin(tmp_path_factory.mktemp("failures"), [spec.params["run"] for spec in specs if spec])
    yield SCENARIOS
    SCENARIOS.end()


@pytest.fixture
def run(request, scenarios):
    return scenarios[request.param]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(PATIENCE)


def throw():
    raise ArithmeticError("the first cause")


class At(Callback):
    """Acts once, on the culprit or on all ranks, when three steps are done."""

    def __init__(self, where, act, culprit=None):
        self.where, self.act, self.culprit = where, act, culprit

    def setup(self, trainer, module, stage):
        reach = partial(self.reach, trainer)
        module.blocks[1].register_forward_hook(lambda *_: reach("forward" if trainer.training else "validation"))
        module.blocks[1].linear.weight.register_hook(lambda _: reach("backward"))

    def on_train_start(self, trainer, module):
        update = type(trainer.optimizers[0])._init_group

        def reaching(*args):
            self.reach(trainer, "update")
            return update(trainer.optimizers[0], *args)

        trainer.optimizers[0]._init_group = reaching

    def on_train_batch_end(self, trainer, *_):
        self.reach(trainer, "batch end")

    def on_save_checkpoint(self, trainer, *_):
        self.reach(trainer, "save")

    def on_fit_end(self, trainer, _):
        self.reach(trainer, "fit end")

    def reach(self, trainer, where):
        if where == self.where and trainer.global_step >= 3 and self.culprit in (None, trainer.global_rank):
            self.where = None
            open("mark", "w").close()
            self.act()


def train(count, *callbacks, steps=8, val=None, ckpt_path=None, model=None, **args):
    model = model or Model()
    make_trainer(callbacks=list(callbacks), max_steps=steps, **args).fit(model, SameBatch(), val, ckpt_path=ckpt_path)
    return model


def lose(folder, count, culprit, act, where="forward"):
    saving = ModelCheckpoint(folder, "step{step}", auto_insert_metric_name=False, every_n_train_steps=2)
    timeout = PATIENCE if act is die else SHORT_TIMEOUT
    train(count, At(where, act, culprit), saving, OnExceptionCheckpoint(folder, "rescue"), timeout=timeout)


@pytest.mark.slow
@scenario(
    lose,
    {"count": 3, "culprit": 1, "act": freeze},
    {"count": 2, "culprit": 0, "act": freeze},
    {"count": 3, "culprit": 2, "act": die, "where": "backward"},
    {"count": 3, "culprit": 0, "act": die},
)
def test_a_lost_rank_is_named(run, case):
    for words in run.last_words():
        assert "RankLostError: No answer from" in words and f"rank {case['culprit']}" in words, run
        assert "was waiting for" in words and "at step 3 (train)" in words, run
    # A GPU's host does not wait for a layer, and so gets as far as the next negotiation. So may a backward pass.
    assert devices.ON_GPU or "where" in case or any("blocks." in words for words in run.last_words()), run
    assert run.seconds_since("mark") < PROMPTLY
    assert [step_held_by(path) for path in run.folder.glob("*.ckpt")] == [2]


@pytest.mark.slow
@scenario(lose, {"count": 2, "culprit": 1, "act": die, "where": "save"})
def test_a_rank_lost_in_a_save_is_named(run, case):
    assert "No answer from rank 1" in run.last_words()[0], run
    assert [step_held_by(path) for path in run.folder.glob("*.ckpt")] == [2]


def lose_among_experts(folder, count, culprit, act):
    class Module(Mixture):
        def loss(self, tokens):
            if self.global_step == 3 and rank() == culprit:
                (folder / "mark").touch()
                self.blocks[1].router.register_forward_hook(lambda *_: act())
            return super().loss(tokens)

    strategy = YaFSDPStrategy(expert_parallel=True, timeout=PATIENCE)
    parity_suite.quiet_trainer(strategy).fit(Module(), parity_suite.batches(8))


@pytest.mark.slow
@scenario(lose_among_experts, {"count": 2, "culprit": 1, "act": die})
def test_a_rank_lost_while_the_others_wait_for_token_counts_is_named(run, case):
    (words,) = run.last_words()
    assert "No answer from rank 1" in words and "was waiting for" in words, run
    assert run.seconds_since("mark") < PROMPTLY


def lose_but_for_a_child(folder, count, culprit, act):
    def fork_and_act():
        if not os.fork():  # It has a copy of every socket, as a loader's worker does.
            time.sleep(PROMPTLY)
            os._exit(0)
        act()

    train(count, At("forward", fork_and_act, culprit))


@pytest.mark.cpu
@scenario(lose_but_for_a_child, {"count": 3, "culprit": 1, "act": die}, {"count": 2, "culprit": 0, "act": die})
def test_a_killed_rank_is_named_though_its_child_lives_on(run, case):
    for words in run.last_words():
        assert "RankLostError: No answer from" in words and f"rank {case['culprit']}" in words, run
    assert run.seconds_since("mark") < PROMPTLY - 5


def lose_while_the_group_forms(folder, count, culprit, act, where):
    def stop_first(*args, original=dist.PrefixStore.__init__, **kwargs):
        if rank() == culprit and args[1].startswith(where):  # It hosts the store by now.
            (folder / "mark").touch()
            act()
        original(*args, **kwargs)

    dist.PrefixStore.__init__ = stop_first
    train(count, timeout=8)


@pytest.mark.cpu
@pytest.mark.slow
@scenario(
    lose_while_the_group_forms,
    {"count": 2, "culprit": 0, "act": freeze, "where": "default_pg"},
    {"count": 2, "culprit": 0, "act": freeze, "where": "yafsdp/watchdog"},
)
def test_a_rank_zero_that_freezes_during_set_up_is_named(run, case):
    assert "RankLostError" in run.last_words()[0] and "most likely rank 0" in run.last_words()[0], run
    assert run.seconds_since("mark") < PROMPTLY


def stall_in_a_transfer():
    """As gloo does when a connection closes in the middle of a message."""
    SharedMemoryCollectives.all_gather = SharedMemoryCollectives.reduce_scatter = lambda *_, **__: hang()


def lose_unawares(folder, count, culprit, act, meanwhile):
    def later():
        threading.Timer(2, act).start()

    train(count, At("forward", meanwhile, 1 - culprit), At("forward", later, culprit))


@pytest.mark.slow
@scenario(
    lose_unawares,
    *[{"count": 2, "culprit": 1, "act": die, "meanwhile": stall_in_a_transfer}] * (not devices.ON_GPU),
    {"count": 2, "culprit": 1, "act": die, "meanwhile": hang},
)
def test_a_death_is_noticed_though_no_collective_fails(run, case):
    assert "RankLostError: No answer from rank 1" in run.last_words()[0], run
    assert ("Traceback" in run.ranks[0].log) == (case["meanwhile"] is stall_in_a_transfer), run
    assert run.seconds_since("mark") < PROMPTLY


@pytest.mark.slow
@scenario(lose, {"count": 2, "culprit": 1, "act": hang})
def test_a_rank_stuck_in_the_users_code_is_found_and_ended(run, case):
    for words in run.last_words():
        assert "did not meet within timeout=15 s" in words, run
        assert f"rank 1: busy in hang ({__file__}:" in words and "rank 0: waiting for" in words, run


def all_reduce(method=dist.ProcessGroup.allreduce):
    """It bypasses the rendezvous, as a call from C++ does."""
    method(dist.group.WORLD, [total := torch.zeros(1, device=devices.TYPE)]).wait()
    total.item()


@scenario(lose, {"count": 3, "culprit": 0, "act": all_reduce, "where": "batch end"})
def test_a_lone_raw_collective_ends_in_a_timeout_that_names_both_sides(run, case):
    for words in run.last_words():
        assert f"all_reduce ({__file__}:" in words, run
        assert "rank 1, rank 2: waiting for the other ranks while" in words, run


def dawdle(folder, count):
    """Rank 0 holds the GIL, so that none of its threads runs, for several times the limit of the links."""
    links.KEEPALIVE.update(TCP_KEEPIDLE=1, TCP_KEEPINTVL=1, TCP_KEEPCNT=2)
    return train(count, At("forward", partial(ctypes.PyDLL(None).sleep, 14), 0)).state_dict()


@scenario(dawdle, {"count": 2})
def test_a_slow_rank_is_waited_for(run, case):
    for weights in run.results():
        torch.testing.assert_close(weights, weights_after(8))


def raise_and_save(folder, count, culprit, where):
    saving = ModelCheckpoint(
        folder, "step{step}", auto_insert_metric_name=False, every_n_train_steps=2, save_last="link"
    )
    saving.save_on_exception = True
    train(count, At(where, throw, culprit), saving, OnExceptionCheckpoint(folder, "rescue"))


@scenario(
    raise_and_save,
    {"count": 3, "culprit": 0, "where": "forward"},
    {"count": 2, "culprit": 1, "where": "backward"},
    {"count": 2, "culprit": 0, "where": "update"},
    {"count": 3, "culprit": 2, "where": "batch end"},
    {"count": 2, "culprit": None, "where": "forward"},
)
def test_an_exception_ends_all_ranks_and_stays_visible(run, case):
    for index, words in enumerate(run.last_words()):
        assert "ArithmeticError: the first cause" in words, run
        if case["culprit"] == index:
            assert words.strip() == "ArithmeticError: the first cause"
        elif case["culprit"] is not None:
            assert f"RankLostError: Rank {case['culprit']} stopped at step" in words and __file__ in words, run
    assert run.seconds_since("mark") < PROMPTLY
    steps = {path.name: step_held_by(path) for path in run.folder.glob("*.ckpt")}
    if case["where"] == "update":
        assert steps == {"step2.ckpt": 2, "last.ckpt": 2}, run
        assert "rescue.ckpt is not saved" in run.ranks[0].log
    else:
        assert steps["rescue.ckpt"] == steps["last.ckpt"] == 3, run


@pytest.mark.cpu  # The other rank goes on to a barrier after the run, where NCCL would wait for ever.
@scenario(raise_and_save, {"count": 2, "culprit": 1, "where": "fit end"})
def test_an_exception_after_the_loop_does_not_wait_for_a_save(run, case):
    assert run.last_words()[1].strip() == "ArithmeticError: the first cause", run
    assert run.seconds_since("mark") < PROMPTLY


def raise_during_a_background_save(folder, count, culprit, act, seconds):
    def slowly(*args):
        time.sleep(seconds)
        write(*args)

    write, save.write = save.write, slowly
    saving = ModelCheckpoint(folder, every_n_train_steps=2)
    strategy = YaFSDPStrategy(async_checkpoint=True)
    train(count, At("batch end", act, culprit), At("batch end", throw, 0), saving, strategy=strategy)


@scenario(
    raise_during_a_background_save,
    {"count": 2, "culprit": 0, "act": throw, "seconds": 8},
    {"count": 3, "culprit": 1, "act": freeze, "seconds": PATIENCE},
)
def test_a_background_save_outlasts_an_exception_if_all_ranks_live(run, case):
    assert all("the first cause" in words for words in run.last_words()), run
    assert [step_held_by(path) for path in run.folder.glob("*.ckpt")] == [2] * (case["act"] is throw), run
    assert run.seconds_since("mark") < PROMPTLY


def raise_while_another_is_busy(folder, count, act):
    train(count, At("batch end", act, 0), At("batch end", throw, 1))


@scenario(raise_while_another_is_busy, {"count": 2, "act": hang}, {"count": 2, "act": all_reduce})
def test_an_exception_ends_a_rank_that_is_outside_the_engine(run, case):
    assert all("the first cause" in words for words in run.last_words()), run
    assert run.seconds_since("mark") < PROMPTLY


def catch_and_go_on(folder, count, where, culprit=1):
    trainer = make_trainer(callbacks=[At(where, throw, culprit)], max_steps=8)
    with pytest.raises((ArithmeticError, RuntimeError), match="the first cause"):
        trainer.fit(Model(), SameBatch())
    try:
        trainer.save_checkpoint(folder / "caught.ckpt")
    except RuntimeError as error:
        print(error)
    return train(count, steps=2).state_dict()


@scenario(
    catch_and_go_on,
    {"count": 2, "where": "forward"},
    {"count": 2, "where": "update"},
    {"count": 2, "where": "batch end", "culprit": None},
)
def test_ranks_that_catch_the_exception_can_save_what_is_whole_and_train_again(run, case):
    for weights in run.results():
        torch.testing.assert_close(weights, weights_after(2))
    if case["where"] != "update":
        assert step_held_by(run.folder / "caught.ckpt") == 3
    else:
        assert not (run.folder / "caught.ckpt").exists()
        assert all("Cannot save: the ranks did not all stop at the same step" in rank.log for rank in run.ranks)


def validation_for(where):
    return {"val": Uneven(1 + 3 * rank()), "val_check_interval": 3} if where == "validation" else {}


def terminate(folder, count, culprit, where, background=False):
    val = validation_for(where)
    late = Callback()
    late.on_exception = lambda *_: time.sleep(12 * (background and rank() == 0))
    callbacks = At(where, partial(signal.raise_signal, signal.SIGTERM), culprit), late
    strategy = YaFSDPStrategy(async_checkpoint=background)
    with pytest.raises(SIGTERMException) as caught:
        train(count, *callbacks, OnExceptionCheckpoint(folder, "rescue"), strategy=strategy, **val)
    return caught.value.code, train(count, ckpt_path=folder / "rescue.ckpt").state_dict()


@scenario(
    terminate,
    {"count": 3, "culprit": 2, "where": "backward"},
    {"count": 2, "culprit": None, "where": "update", "background": True},
    {"count": 3, "culprit": 1, "where": "validation"},
)
def test_sigterm_gives_a_checkpoint_that_resumes(run, case):
    for code, weights in run.results():
        assert code == 143
        torch.testing.assert_close(weights, weights_after(8))
    assert step_held_by(run.folder / "rescue.ckpt") == {"validation": 3, "backward": 4, "update": 5}[case["where"]]


class SameBatchDataset(SameBatch, IterableDataset):
    pass


class Wrapped:
    """The Trainer cannot see the loader in here."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def terminate_with_workers(folder, count, where):
    def terminate_all():
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGTERM)
        time.sleep(0.5)
        signal.raise_signal(signal.SIGTERM)

    options = {"num_workers": 2, "prefetch_factor": 1, "persistent_workers": True}
    loader = DataLoader(SameBatchDataset(), None, worker_init_fn=lambda n: (folder / f"worker{n}").touch(), **options)
    trainer = make_trainer(callbacks=[At(where, terminate_all), OnExceptionCheckpoint(folder, "rescue")], max_steps=8)
    with pytest.raises(SIGTERMException) as caught:
        trainer.fit(Model(), Wrapped(loader) if where == "batch end" else loader)
    workers = multiprocessing.active_children()
    for worker in workers:  # as Python does when it exits
        worker.terminate()
        worker.join(PROMPTLY)
    return caught.value.code, [worker.exitcode for worker in workers]


@pytest.mark.cpu
@scenario(terminate_with_workers, {"count": 2, "where": "update"}, {"count": 2, "where": "batch end"})
def test_sigterm_that_also_reaches_the_loaders_workers_gives_a_checkpoint(run, case):
    assert run.results() == [(143, [0, 0] * (case["where"] == "batch end"))] * 2, run
    assert step_held_by(run.folder / "rescue.ckpt") in (4, 5) and (run.folder / "worker1").exists()


def exit_with_a_stuck_worker(folder, count):
    class Stuck(IterableDataset):
        def __iter__(self):
            yield from [SameBatch().batch] * 3  # The Trainer takes two, and the worker goes on.
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)

    make_trainer(max_steps=1).fit(Model(), DataLoader(Stuck(), None, num_workers=1))
    workers = multiprocessing.active_children()
    multiprocessing.util._exit_function()
    return [worker.exitcode for worker in workers]


@pytest.mark.cpu
@pytest.mark.slow
@scenario(exit_with_a_stuck_worker, {"count": 1})
def test_a_worker_that_is_stuck_in_c_does_not_keep_its_rank_from_exiting(run, case):
    assert run.results() == [[-signal.SIGKILL]], run


def terminate_late(folder, count):
    for hook in ("on_train_epoch_end", "on_train_end"):
        late = Callback()
        setattr(late, hook, lambda *_: rank() == 1 and signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SIGTERMException) as caught:
            train(count, late, OnExceptionCheckpoint(folder, hook), steps=2)
        assert caught.value.code == 143


@scenario(terminate_late, {"count": 2})
def test_sigterm_after_the_last_batch_still_ends_the_script(run, case):
    assert run.results() and [step_held_by(path) for path in run.folder.glob("*.ckpt")] == [2, 2]


def save_as_a_signal_handler_would(folder, count):
    def save():
        with pytest.raises(RuntimeError, match=r"Set a flag there.*on_train_batch_end"):
            trainer.save_checkpoint(folder / "torn.ckpt")

    def save_in_a_collective():
        with trainer.strategy._runtime.comm.must_complete():
            save()

    trainer = make_trainer(callbacks=[At("update", save), At("batch end", save_in_a_collective)], max_steps=4)
    trainer.fit(model := Model(), SameBatch())
    return model.state_dict()


@scenario(save_as_a_signal_handler_would, {"count": 2})
def test_a_save_is_refused_in_an_update_or_a_collective(run, case):
    torch.testing.assert_close(run.results(), [weights_after(4)] * 2)
    assert not (run.folder / "torn.ckpt").exists()


def pose_as_slurm(folder, count):
    scontrol = folder / "scontrol"
    if rank() == 0:
        scontrol.write_text(f'#!/bin/sh\necho "$@" $(ls {folder} | grep hpc_ckpt) >> {folder}/requeued\n')
        scontrol.chmod(0o755)
    os.environ.update(
        PATH=f"{folder}:{os.environ['PATH']}",
        SLURM_JOB_ID="77",
        SLURM_NTASKS=str(count),
        SLURM_NTASKS_PER_NODE=str(count),
        SLURM_PROCID=str(rank()),
        SLURM_LOCALID=str(rank()),
        SLURM_NODEID="0",
    )


def requeue(folder, count, culprit, where):
    pose_as_slurm(folder, count)
    val = validation_for(where)
    signalling = At(where, partial(signal.raise_signal, signal.SIGUSR1), culprit)
    train(count, signalling, steps=5, plugins=[SLURMEnvironment()], default_root_dir=folder, **val)
    started = Callback()
    started.on_train_start = lambda trainer, module: module.seen.append(trainer.global_step)
    resumed = train(count, started, plugins=[SLURMEnvironment()], default_root_dir=folder)
    return resumed.seen, resumed.state_dict()


@scenario(
    requeue, {"count": 2, "culprit": None, "where": "backward"}, {"count": 3, "culprit": 1, "where": "validation"}
)
def test_slurms_signal_saves_between_steps_and_requeues_once(run, case):
    step = 3 if case["where"] == "validation" else 4
    for started_at, weights in run.results():
        assert started_at == [step]
        torch.testing.assert_close(weights, weights_after(8))
    assert step_held_by(run.folder / "hpc_ckpt_1.ckpt") == step
    assert (run.folder / "requeued").read_text() == "requeue 77 hpc_ckpt_1.ckpt\n"


def requeue_in_a_nested_run(folder, count):
    class ValidatesAtTheEnd(Model):
        def on_train_end(self):
            self.trainer.validate(self, batches())

        def on_validation_batch_start(self, *_):
            signal.raise_signal(signal.SIGUSR1)

    pose_as_slurm(folder, count)
    train(count, steps=2, model=ValidatesAtTheEnd(), plugins=[SLURMEnvironment()], default_root_dir=folder)


@scenario(requeue_in_a_nested_run, {"count": 2})
def test_slurms_signal_requeues_in_a_run_that_a_hook_has_started(run, case):
    run.results()
    assert (run.folder / "requeued").read_text() == "requeue 77 hpc_ckpt_1.ckpt\n"


def press_ctrl_c(folder, count, culprit, stuck):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    press = threading.Timer(stuck, os.kill, (os.getpid(), signal.SIGINT))
    callbacks = [At("batch end", press.start, culprit), *([At("batch end", all_reduce, 1)] if stuck else [])]
    train(count, *callbacks, OnExceptionCheckpoint(folder, "rescue"), steps=10**6)


@pytest.mark.slow("simulated")
@scenario(press_ctrl_c, {"count": 3, "culprit": 0, "stuck": 0}, {"count": 2, "culprit": None, "stuck": 2})
def test_ctrl_c_ends_all_ranks_even_in_a_deadlock(run, case):
    assert run.last_words() and all("KeyboardInterrupt" in rank.log for rank in run.ranks), run
    assert run.seconds_since("mark") < PROMPTLY
    if (run.folder / "rescue.ckpt").exists():  # That depends on whether the ranks stopped at the same step.
        assert step_held_by(run.folder / "rescue.ckpt") >= 3
    else:
        assert all("rescue.ckpt is not saved" in rank.log or "saving" in rank.log for rank in run.ranks), run


# On a GPU, where the host runs ahead of the device, and NCCL's kernels wait for ever


class Scaled(Model):
    def __init__(self):
        super().__init__()
        self.logit_scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.logit_scale * super().forward(x)


def end_with_a_one_element_parameter(folder, count, culprit, act):
    train(count, At("forward", act, culprit), model=Scaled())


@pytest.mark.gpu
@scenario(
    end_with_a_one_element_parameter, {"count": 2, "culprit": 1, "act": throw}, {"count": 2, "culprit": 1, "act": die}
)
def test_a_one_element_parameter_neither_hides_the_error_nor_delays_it(run, case):
    for words in run.last_words():
        assert ("the first cause" if case["act"] is throw else "No answer from rank 1") in words, run
    assert run.seconds_since("mark") < PROMPTLY


def start_all_reduce(group=None, method=dist.ProcessGroup.allreduce):
    method(group or dist.group.WORLD, [torch.zeros(1, device="cuda")])


def lose_with_queued_collectives(folder, count, culprit, act, shard_size=None, users=None):
    def join_a_group(*_):
        groups.append(dist.new_group() if users == "own group" else None)
        dist.barrier(groups[0])

    groups, joining = [], Callback()
    joining.on_train_start = join_a_group
    pending = At("batch end" if users else "never", lambda: rank() == culprit or start_all_reduce(*groups))
    callbacks = joining, pending, At("backward", act, culprit), OnExceptionCheckpoint(folder, "rescue")
    train(count, *callbacks, strategy=YaFSDPStrategy(shard_size=shard_size))


@pytest.mark.gpu
@scenario(
    lose_with_queued_collectives,
    {"count": 4, "culprit": 3, "act": die, "shard_size": 2},
    {"count": 2, "culprit": 1, "act": die, "users": "default group"},
    {"count": 2, "culprit": 1, "act": die, "users": "own group"},
    {"count": 2, "culprit": 1, "act": throw, "users": "own group"},
)
def test_collectives_that_cannot_finish_are_aborted_and_nothing_is_saved(run, case):
    for words in run.last_words():
        assert ("the first cause" if case["act"] is throw else f"No answer from rank {case['culprit']}") in words, run
    assert all("Traceback" in survivor.log for survivor in run.survivors), run
    assert not list(run.folder.glob("*.ckpt")), run
    assert run.seconds_since("mark") < PROMPTLY


def lose_a_rank_during_a_read(folder, count, culprit, act):
    def save_alone():
        if rank() == culprit:  # It has agreed to send its range by then.
            trainer.strategy._runtime.comm.collectives.gather_tensor = lambda *_: (time.sleep(0.5), act())
        else:
            torch.save(model.blocks[0].linear.weight, folder / "weight.pt")

    trainer = make_trainer(callbacks=[At("batch end", save_alone)], max_steps=5)
    trainer.fit(model := Model(), SameBatch())


@scenario(lose_a_rank_during_a_read, {"count": 2, "culprit": 1, "act": die})
def test_a_hook_gets_an_error_and_not_the_result_of_an_aborted_collective(run, case):
    assert "No answer from rank 1" in run.last_words()[0] and "in save_alone" in run.ranks[0].log, run


def raise_while_another_lags(folder, count, seconds):
    lagging = At("batch end", partial(time.sleep, seconds), 0)
    train(count, lagging, At("batch end", throw, 1), OnExceptionCheckpoint(folder, "rescue"))


@pytest.mark.gpu
@scenario(raise_while_another_lags, {"count": 2, "seconds": 3})
def test_a_save_after_an_exception_holds_the_step_that_was_still_queued(run, case):
    assert all("the first cause" in words for words in run.last_words()), run
    assert step_held_by(run.folder / "rescue.ckpt") == 3


def read_a_loss_that_never_comes(folder, count):
    """Both hosts wait for their devices, so no negotiation can time out."""

    def lose_a_collective():
        trainer.strategy._runtime.comm.collectives.all_gather = lambda *_: None

    def read():
        torch.cuda.synchronize()
        hang()

    callbacks = [At("forward", lose_a_collective, 1), At("backward", read)]
    trainer = make_trainer(callbacks=callbacks, timeout=SHORT_TIMEOUT)
    trainer.fit(Model(), SameBatch())


@pytest.mark.slow
@pytest.mark.simulated_gpu
@scenario(read_a_loss_that_never_comes, {"count": 2})
def test_a_collective_that_is_stuck_on_the_device_is_named(run, case):
    for words in run.last_words():
        assert "did not meet within timeout=15 s" in words and "while its GPU waits for the all-gather of" in words, run
