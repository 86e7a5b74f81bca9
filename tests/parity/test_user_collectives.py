"""A `torch.distributed` call of the user's never keeps another rank from getting its weights."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import barrier  # It is imported before any patch exists.

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.comm.errors import RanksDisagreeError
from lightning_yafsdp.comm.streams import Streams
from lightning_yafsdp.trainer.strategy import runtime_of
from parity_suite import MIXED, Block, Lit, Manual, Suite, batches, quiet_trainer, see
from ranks import free_port, rank, run_ranks

suite = Suite(unused=True)
three_ranks = Suite(3, unused=True, marker=pytest.mark.cpu, fast=".")
case = suite.case


class Uneven(Lit):
    """Rank 0 alone runs the model and reads its weights, and then all ranks call `meet`."""

    def on_train_batch_end(self, outputs, tokens, index):
        if rank() == 0:
            with torch.no_grad():
                see([self(tokens), dict(self.state_dict())])
        self.meet(torch.full((2,), rank() + 1.0, device=self.device))


def gather_objects(own):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), own.tolist())
    see(everyone)


def on_a_new_group(own):
    dist.all_reduce(own := own.cpu(), group=dist.new_group(backend="gloo"))
    see(own)


MEETINGS = {
    "barrier": lambda own: barrier(),
    "all_reduce": lambda own: (dist.all_reduce(own), see(own)),
    "async_broadcast": lambda own: (dist.broadcast(own, 0, async_op=True).wait(), see(own)),
    "all_gather_object": gather_objects,
    "new_group": on_a_new_group,
}
for name, meet in MEETINGS.items():
    suite.add(name, type(name, (Uneven,), {"meet": staticmethod(meet)}))


@case
class BarriersOfTorchAndOfTheStrategyMatch(Uneven):
    def meet(self, own):
        barrier() if rank() else self.trainer.strategy.barrier()


@case
class StrategyBroadcastsShardedTensors(Lit):
    def on_train_batch_end(self, *_):
        own = {"weights": self.state_dict(), "scaled": self.head.weight.detach() * 2} if rank() == 0 else None
        self.load_state_dict(see(self.trainer.strategy.broadcast(own))["weights"])


@case
class OnlyTheSourcePassesAShardedTensor(Lit):
    def on_train_batch_end(self, *_):
        weight = self.head.weight.data
        dist.broadcast(received := torch.zeros(weight.shape, device=self.device) if rank() else weight, 0)
        see(received)


@case
class GradientsAreAllReducedByHand(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, tokens, index):
        self.zero_grad()
        with self.trainer.model.no_sync():
            self.manual_backward(see(self.loss(tokens)))
        for param in self.parameters():
            dist.all_reduce(param.grad.div_(2))
        self.optimizers().step()


@case
@case(variant="mixed", trainer=MIXED, tolerance=2e-2)
class AllGatherWithGradientsBeforeDifferentLayers(Lit):
    def build(self):
        self.shift = nn.Parameter(torch.linspace(-1, 1, 12))

    def loss(self, tokens):
        everyone = self.all_gather([self.blocks[0](self.embed(tokens)), self.shift], sync_grads=True)
        x = everyone[0].flatten(0, 1) + (rank() + 1) * everyone[1].prod(0)
        return self.blocks[2 + rank()](x).square().mean()


class Synchronized(Block):
    """It has a collective in forward and in backward, as SyncBatchNorm does."""

    def forward(self, x):
        return super().forward(x - differentiable.all_reduce(x.mean((0, 1))) / dist.get_world_size())


@case(slow=[])
@case(variant="recomputed", options={"activation_checkpointing": "all"})
@case(variant="zero-2", options={"zero_stage": 2}, trainer={"accumulate_grad_batches": 2})
class EveryLayerHasACollective(Lit):
    block = Synchronized


@case
def ranks_drop_different_layers_between_collectives(run):
    class Module(Lit):
        def trunk(self, x):
            for index, block in enumerate(self.blocks):
                x = x if (index + self.global_step + rank()) % 3 == 0 else block(x)
                if index != self.global_step % 4:
                    dist.all_reduce(mean := x.detach().mean())
                    x = x - mean / 4
            return x

    run.fit(Module(), batches(6))


@case(not_simulated="the copies on a stream of its own that torch's checkpoint writer makes")
def hook_saves_with_torchs_distributed_checkpoint(run):
    class Module(Lit):
        def on_train_end(self):
            dcp.save(self.state_dict(), checkpoint_id="now")
            dcp.async_save(
                self.state_dict(), checkpoint_id="later", process_group=dist.new_group(backend="gloo")
            ).result()

    run.fit(Module())
    for name in ("now", "later"):
        dcp.load(loaded := Lit().state_dict(), checkpoint_id=name)
        see(dict(loaded))


@three_ranks.case
class OverlappingSubgroups(Uneven):
    def on_train_start(self):
        self.groups = [(ranks, dist.new_group(ranks)) for ranks in ([1, 2], [0, 1], [0])]

    def meet(self, own):
        for ranks, group in self.groups:
            if rank() in ranks:
                dist.all_reduce(own, group=group)
                dist.broadcast(self.head.weight.data, ranks[0], group=group)
        see(own)


@three_ranks.case
class RankZeroSendsWeightsToEachRank(Uneven):
    def meet(self, own):
        for peer in (1, 2) if rank() == 0 else ():
            dist.send(self.blocks[peer].up.weight.data, peer)
        if rank():
            dist.recv(weight := torch.empty(self.blocks[0].up.weight.shape), 0)
            see(weight)


@three_ranks.case
class RingOfAsynchronousSends(Uneven):
    def meet(self, own):
        received = torch.empty(2)
        for work in [dist.isend(own, (rank() + 1) % 3), dist.irecv(received, (rank() - 1) % 3)]:
            work.wait()
        see(received)


class ClipsByHand(Manual):
    """A rank that ended its backward pass without the others would take the norm of a partial gradient."""

    def differentiate(self, tokens):
        super().differentiate(tokens)
        see(nn.utils.clip_grad_norm_(self.parameters(), 0.1))


@three_ranks.case
class TwoRanksMakeManyCallsBeforeTheirBackward(ClipsByHand):
    def on_train_start(self):
        self.group = dist.new_group([0, 1])

    def loss(self, tokens):
        loss = super().loss(tokens)
        for _ in range(8 * (rank() < 2)):
            dist.all_reduce(loss.detach().clone(), group=self.group)
        return loss


@three_ranks.case
class SendStartsBeforeBackwardAndIsReceivedAfterTheStep(ClipsByHand):
    def on_train_batch_start(self, *_):
        self.work = dist.isend(torch.ones(1), 0) if rank() == 1 else None

    def on_train_batch_end(self, *_):
        if rank() == 0:
            dist.recv(see(torch.ones(1)), 1)
        elif rank() == 1:
            self.work.wait()


@three_ranks.case
class ReceiveStartsBeforeTheBatch(Lit):
    def on_train_batch_start(self, *_):
        self.box = torch.zeros(1)
        self.work = dist.irecv(self.box, 1) if rank() == 0 else None

    def on_train_batch_end(self, *_):
        if rank() < 2:
            dist.send(torch.ones(1), 0) if rank() else self.work.wait()
        see(self.box)


test_like_ddp = suite.as_test()
test_three_ranks = three_ranks.as_test()


@pytest.mark.any_device
def test_a_collective_in_a_steady_step_costs_one_negotiation_and_no_all_gather():
    def costs(block):
        class Module(Lit):
            def on_train_batch_start(self, *_):
                counts.append((runtime_of(self.trainer.strategy).engine.scheduler.negotiations, len(jobs)))

        Module.block, counts, jobs = block, [], []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                Streams, "submit", lambda *a, submit=Streams.submit, **k: (jobs.append(a[1]), submit(*a, **k))[1]
            )
            quiet_trainer(YaFSDPStrategy()).fit(Module(), batches(5))
        return torch.tensor(counts[3]) - torch.tensor(counts[2])

    for added in run_ranks(lambda: costs(Synchronized) - costs(Block)):
        assert added.tolist() == [2 * 4, 0]


def test_the_engine_does_not_communicate_inside_a_batch_of_calls():
    """NCCL would launch none of its collectives until the batch ends. gloo has no batches, so two stubs mark one."""

    class Module(Uneven):
        def meet(self, own):
            scheduler, peer = runtime_of(self.trainer.strategy).engine.scheduler, 1 - rank()
            with dist._coalescing_manager(device=self.device):
                before = scheduler.negotiations
                works = dist.isend(own, peer), dist.irecv(received := torch.empty(2), peer)
                with pytest.raises(RuntimeError, match="inside a batch of NCCL calls"):
                    dist.isend(self.head.weight.data, peer)
                assert scheduler.negotiations == before
            assert all(work.wait() for work in works) and received.tolist() == [peer + 1] * 2

    def work():
        dist.ProcessGroup._start_coalescing = dist.ProcessGroup._end_coalescing = lambda *_: None
        quiet_trainer(YaFSDPStrategy(timeout=20)).fit(Module(), batches())

    run_ranks(work)


def test_a_group_that_leads_out_of_the_job_is_left_alone():
    """It has as many members as the job. The second rank poses as the server, while it needs no weights."""
    port = free_port()

    class Module(Lit):
        def on_train_start(self):
            store = dist.TCPStore("127.0.0.1", port, 2, is_master=rank() == 0)
            make = dist.distributed_c10d._new_process_group_helper
            self.server, _ = make(2, rank(), [], "gloo", store, "server", timeout=dist.default_pg_timeout)
            dist.distributed_c10d._world.pg_group_ranks[self.server] = {0: 0, 1: 1}
            before = runtime_of(self.trainer.strategy).engine.scheduler.negotiations
            dist.broadcast(value := torch.tensor(rank() + 5), 0, group=self.server)
            self.seen = int(value), runtime_of(self.trainer.strategy).engine.scheduler.negotiations - before

    def work():
        quiet_trainer(YaFSDPStrategy()).fit(module := Module(), batches(1))
        return module.seen

    assert run_ranks(work) == [(5, 0)] * 2


MISTAKES = {
    "on one rank": (
        lambda own: rank() or dist.all_reduce(own),
        RanksDisagreeError,
        "rank 0 is calling torch.distributed's allreduce, while rank 1 is starting a training step",
    ),
    "different calls": (
        lambda own: dist.broadcast(own, 0) if rank() else barrier(),
        RanksDisagreeError,
        "rank 0 is at a barrier, while rank 1 is calling torch.distributed's broadcast",
    ),
    "from any source": (dist.recv, RuntimeError, r"Pass `src`.*compatibility\.md"),
}


@pytest.mark.any_device
@pytest.mark.parametrize("name", MISTAKES)
def test_a_call_that_cannot_be_matched_raises_at_once(name):
    meet, error, pattern = MISTAKES[name]

    def work():
        with pytest.raises(error, match=pattern):
            quiet_trainer(YaFSDPStrategy()).fit(type("Module", (Uneven,), {"meet": staticmethod(meet)})(), batches())

    run_ranks(work, timeout=60)
