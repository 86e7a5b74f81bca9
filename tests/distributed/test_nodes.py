"""Two nodes of two ranks each, with no shared disk."""

import os
import signal
import socket
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.run
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from lightning_yafsdp import YaFSDPStrategy
from nodes import ADDRESSES, CABLE, bytes_sent, two_nodes
from ranks import make_trainer, rank, run_ranks, start_ranks
from small_runs import Model, SameBatch, batches, step_held_by, wait_for, weights_after


@pytest.fixture
def nodes(tmp_path):
    with two_nodes(tmp_path) as made:
        yield made


def on_its_node(nodes, work):
    node, local_rank = divmod(rank(), 2)
    nodes.enter(node)
    os.environ.update(MASTER_ADDR=ADDRESSES[0], NODE_RANK=str(node), LOCAL_RANK=str(local_rank))
    return work()


def on_four_ranks(nodes, work):
    return run_ranks(lambda: on_its_node(nodes, work), 4, checked=False)


def fit(strategy, model, loader, ckpt_path=None, **args):
    make_trainer(strategy, 2, num_nodes=2, **args).fit(model, loader, ckpt_path=ckpt_path)
    return model.state_dict()


def test_nodes_give_ddps_numbers_and_resume(nodes):
    def interrupted(name, **options):
        for epochs, path in ((1, None), (2, "last")):
            saving = ModelCheckpoint(nodes.disk / name, save_last=True)
            weights = fit(YaFSDPStrategy(**options), Model(), batches(), path, max_epochs=epochs, callbacks=[saving])
        return weights

    def work():
        expected = fit("ddp", Model(), batches(), max_epochs=2)
        return expected, interrupted("all"), interrupted("node", shard_size="node", checkpoint_format="distributed")

    for expected, *results in on_four_ranks(nodes, work):
        torch.testing.assert_close(results, [expected] * 2)
    torch.testing.assert_close(dict(torch.load(nodes.disk_of(0) / "all/last.ckpt")["state_dict"]), dict(expected))
    assert not [path for path in nodes.disk_of(1).rglob("*") if path.is_file()]


def test_nodes_connect_though_their_names_resolve_to_loopback(nodes):
    def work():
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ["MASTER_ADDR"] = "first-node"
        weights = fit("yafsdp", Model(), SameBatch(), max_steps=2)
        return weights, os.environ["GLOO_SOCKET_IFNAME"]

    for node, first in enumerate(("127.0.1.1", ADDRESSES[0])):  # as Debian writes /etc/hosts
        (hosts := nodes.disk_of(node) / "hosts").write_text(f"127.0.1.1 {socket.gethostname()}\n{first} first-node\n")
        nodes.run(node, "mount", "--bind", hosts, "/etc/hosts")
    for weights, interface in on_four_ranks(nodes, work):
        torch.testing.assert_close(weights, weights_after(2))
        assert interface == CABLE


@pytest.mark.slow
def test_a_cut_link_ends_both_nodes_within_a_minute(nodes):
    def work():
        model = Model()
        model.on_after_backward = lambda: model.global_step == 3 and (nodes.folder / "running").touch()
        fit("yafsdp", model, SameBatch(), max_steps=10**9)

    ranks = start_ranks(lambda: on_its_node(nodes, work), 4, nodes.folder, checked=False)
    try:
        wait_for((nodes.folder / "running").exists, "the run")
        nodes.run(1, "ip", "address", "flush", "dev", CABLE)  # The first node is told nothing, as after a power cut.
        cut_at = time.monotonic()
        wait_for(lambda: all(process.has_ended() for process in ranks), "the ranks")
        assert time.monotonic() - cut_at < 60 and all(process.status for process in ranks)
    finally:
        for process in ranks:
            process.kill()
    assert all("RankLostError: No answer from rank 2, rank 3" in process.log for process in ranks[:2]), ranks[0].log
    assert all("No answer from the rendezvous store: rank 0" in process.log for process in ranks[2:]), ranks[2].log


class MemoryTracker(Callback):
    def __init__(self):
        self.readings = []

    def on_train_batch_end(self, trainer, *_):
        trainer.strategy.barrier()
        self.readings.append(bytes_sent())
        dist.barrier()


def traffic(nodes):
    """What a node sends for each optimizer step, in units of the model's size."""
    size = sum(param.nbytes for param in Model(512, 8).parameters())

    def measure(strategy, accumulate=1):
        meter = MemoryTracker()
        fit(strategy, Model(512, 8), SameBatch(512), max_steps=4, accumulate_grad_batches=accumulate, callbacks=[meter])
        return (meter.readings[-1] - meter.readings[-1 - 2 * accumulate]) / 2 / size

    def work():
        return {
            "all": measure(YaFSDPStrategy()),
            "node": measure(YaFSDPStrategy(shard_size="node")),
            "node, accumulating": measure(YaFSDPStrategy(shard_size="node"), 3),
        }

    return on_four_ranks(nodes, work)[0]


@pytest.mark.slow
def test_only_gradients_cross_the_link_when_each_node_holds_a_copy(nodes):
    sent = traffic(nodes)
    print(sent)
    assert 1 <= sent["node"] < 1.1 and 1 <= sent["node, accumulating"] < 1.1 and sent["all"] > 2.5, sent


def elastic_job(folder):
    """What torchrun runs on each rank. The first attempt stays in its sixth step, until a node is killed."""
    folder, model = Path(folder), Model()
    model.on_train_start = lambda: model.seen.append(model.global_step)
    model.on_after_backward = lambda: stay() if model.seen == [0] and model.global_step == 5 else None

    def stay():
        (folder / "running").touch()
        while True:
            model.trainer.strategy.barrier()

    saving = ModelCheckpoint("saved", every_n_train_steps=2, save_last=True)
    try:
        weights = fit("yafsdp", model, SameBatch(), "last", max_steps=8, callbacks=[saving])
    except RuntimeError:
        (folder / f"error{dist.get_rank()}").write_text(traceback.format_exc())
        raise
    torch.save((model.seen, weights), folder / f"result{dist.get_rank()}.pt")


def start_torchrun(nodes, node):
    script = nodes.folder / "job.py"
    script.write_text(f"import test_nodes\ntest_nodes.elastic_job({str(nodes.folder)!r})\n")
    meeting = f"is_host={int(node == 0)},keep_alive_interval=2,keep_alive_max_attempt=5,last_call_timeout=1"
    options = {
        "nnodes": 2,
        "nproc-per-node": 2,
        "max-restarts": 3,
        "rdzv-backend": "c10d",
        "rdzv-endpoint": f"{ADDRESSES[0]}:29400",
        "rdzv-conf": meeting,
        "local-addr": ADDRESSES[node],
        "start-method": "fork",  # which, with --run-path, spares the ranks their imports
    }

    def agent():
        os.setpgid(0, 0)  # Its ranks join this group.
        nodes.enter(node)
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Else a new node waits in vain for rank 0's address.
        # It inspects the stack for each line of its event log. Under pytest that takes longer than its heartbeat.
        dynamic_rendezvous.get_method_name = lambda *_: ""
        torch.distributed.run.main([*(f"--{k}={v}" for k, v in options.items()), "--run-path", str(script)])

    return start_ranks(agent, 1, nodes.folder, checked=False)[0]


def kill_node(agent):
    if not agent.has_ended():
        os.killpg(agent.pid, signal.SIGKILL)
        agent.kill()


@pytest.mark.slow
def test_torchrun_restarts_after_a_node_is_killed(nodes):
    def errors():
        return "".join(file.read_text() for file in nodes.folder.glob("error?"))

    agents = [start_torchrun(nodes, 0), start_torchrun(nodes, 1)]
    try:
        wait_for(lambda: (nodes.folder / "running").exists() or agents[0].has_ended(), "the first attempt")
        kill_node(agents[1])
        wait_for(lambda: errors() or agents[0].has_ended(), "the message")
        assert "No answer from rank 2, rank 3" in errors()
        agents[1] = start_torchrun(nodes, 1)
        wait_for(lambda: all(agent.has_ended() for agent in agents), "the second attempt")
    finally:
        for agent in agents:
            kill_node(agent)
            print(agent.log)
    assert [agent.status for agent in agents] == [0, 0]
    for index in range(4):
        started_at, weights = torch.load(nodes.folder / f"result{index}.pt")
        assert started_at == [4]
        torch.testing.assert_close(weights, weights_after(8))
    assert step_held_by(nodes.disk_of(0) / "saved/last.ckpt") == 8
