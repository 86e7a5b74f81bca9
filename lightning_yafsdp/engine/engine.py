"""One sharded run of one module: builds the engine's parts, brackets each step, and takes them apart again."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine import admission, sharding
from lightning_yafsdp.engine.backward import Backward
from lightning_yafsdp.engine.budget import Budget
from lightning_yafsdp.engine.buffers import WeightBuffers
from lightning_yafsdp.engine.calls import LayerCalls
from lightning_yafsdp.engine.gradient_buffers import GradientBuffers
from lightning_yafsdp.engine.loan import Lender
from lightning_yafsdp.engine.lowering import Lowering
from lightning_yafsdp.engine.module_buffers import ModuleBuffers
from lightning_yafsdp.engine.notices import Notices
from lightning_yafsdp.engine.patches import patched_torch
from lightning_yafsdp.engine.peers import PeersInRun
from lightning_yafsdp.engine.private import forget_lent_weights, ignored_by_ddp
from lightning_yafsdp.engine.schedule import Phase, Schedule
from lightning_yafsdp.engine.updates import Updates
from lightning_yafsdp.plan.budget import choose
from lightning_yafsdp.plan.layers import find_layers
from lightning_yafsdp.plan.layout import make_plan
from lightning_yafsdp.tensor import Sharded
from lightning_yafsdp.tensor.after_run import PeersAfterRun
from lightning_yafsdp.tensor.assignment import guard_data_assignment
from lightning_yafsdp.tensor.piece import Context, Stage
from lightning_yafsdp.tensor.private import hide_from_compiler


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    layers: Sequence[type[nn.Module] | str] | None = None
    keep_all: bool = False  # ZeRO-2
    recomputed: int | Literal["all"] = 0
    memory_budget: int | None = None
    autocast_dtype: torch.dtype | None = None
    training: bool = True


class Engine:
    def __init__(self, module: nn.Module, settings: Settings, network: Network) -> None:
        """Shard the module, on all ranks together. If that is refused, the module is as it was."""
        self._module, self.network = module, network
        admission.check_same_on_all_ranks(module, repr(settings), network)
        admission.check_parameters(module)
        self.layers = find_layers(module, settings.layers)
        self.recomputed = _count_recomputed(settings.recomputed, sum(layer.stacked for layer in self.layers))
        shard_size = network.groups.shard_size
        self.plan = make_plan(
            module, self.layers, shard_size, autocast_dtype=settings.autocast_dtype, left_whole=ignored_by_ddp(module)
        )
        self.kept = len(self.plan.units) - 1 if settings.keep_all else 0
        hide_from_compiler()
        guard_data_assignment()

        self._after_run = PeersAfterRun(network.device, network.timeout.total_seconds())
        self.was_built_whole = all(
            param.piece.context.was_built_whole if isinstance(param, Sharded) else not param.is_meta
            for param in module.parameters()
        )
        self._context = Context(network.shard_rank, shard_size, self._after_run, was_built_whole=self.was_built_whole)
        self.shards = shards = sharding.shard(module, self.plan, self._context, network)
        notify = Notices(enabled=network.rank == 0)
        self.buffers = WeightBuffers(shards, network, notify, kept=self.kept if settings.memory_budget is None else 0)
        self.gradients = gradients = GradientBuffers(shards, network, training=settings.training)
        self.schedule = schedule = Schedule(shards, self.buffers, gradients, network)
        self.backward = Backward(shards, gradients, schedule)
        self._lowering = Lowering(shards, self.buffers, schedule, network.device)
        lender = Lender(self.buffers, schedule, self.backward, self._lowering)
        self.updates = Updates(shards, lender, gradients, self._context, network)
        self.updates.on_begin, self.updates.on_end = self._begin_update, self._end_update
        self._context.peers = PeersInRun(shards, lender, gradients, network, notify, self.updates)
        self.module_buffers = ModuleBuffers(module, schedule, network)
        self._calls = [LayerCalls(layer, shards, lender, network) for layer in self.layers]

        stack = [calls for calls in self._calls if calls.layer.stacked]
        for calls in stack[: self.recomputed]:
            calls.recomputes = lambda _: True
        self.budget: Budget | None = None
        if settings.memory_budget is not None:
            fixed = self.recomputed or None
            chooser = partial(choose, budget=settings.memory_budget, recomputed=fixed, keep_all=settings.keep_all)
            self.budget = Budget(chooser, self.plan, stack, lender, gradients, self.updates, module, network.device)
        self._patches = ExitStack()
        self._patches.enter_context(patched_torch())

    @contextmanager
    def step(self, batch: Any, *, training: bool, share_buffers: bool) -> Iterator[None]:
        """Around one of the LightningModule's step methods."""
        self.backward.phase()
        for calls in self._calls:
            calls.wrap.renew()
        self._context.snapshots.clear()
        self._lowering.begin_step()
        if training:
            self.schedule.begin_training_step()
            if self.budget is not None:
                self.budget.begin_batch(batch)
        if share_buffers:
            self.module_buffers.follow_rank_zero()
        self.buffers.keep_changes_of_escaped()
        self._refresh_escaped()
        if not self.shards.resident.present:  # Later, its vote would cut the forward pass in two.
            self.schedule.use(self.shards.resident, Phase.FORWARD)
        peers = self._context.peers
        previous, peers.stage = peers.stage, Stage.MODEL
        try:
            yield
        finally:
            peers.stage = previous
        if not training:
            self.drain(Kind.STEP_END, "ending an evaluation step")

    def end_training_batch(self, *, more_to_come: bool) -> None:
        self.backward.phase()
        if self.budget is not None:
            self.budget.end_batch()
        self.schedule.end_training_batch(more_to_come=more_to_come)

    def drain(self, kind: Kind, label: str) -> None:
        """Serve the other ranks until they are done too. Collectives that aren't ours may follow."""
        self.backward.phase()
        self.schedule.ask(kind, label)
        self.network.join(Wait.COMMUNICATOR_IDLE)

    def close(self, *, unshard: bool) -> None:
        """Leave the module alone. Only `unshard` needs the other ranks."""
        self._patches.close()
        if self.budget is not None:
            self.budget.close()
        self.updates.close()
        self.backward.close()
        for calls in self._calls:
            calls.wrap.remove()
        self._calls.clear()
        self._context.peers = self._after_run
        self._context.note_write()
        if unshard:
            with torch.inference_mode(False):
                self.module_buffers.make_whole()
                sharding.unshard(self._module, self.shards, self.network)
        for module in self._module.modules():
            if isinstance(module, nn.RNNBase):
                forget_lent_weights(module)
        # A graph that the module keeps, in a stored loss, still leads here.
        self.schedule.release()

    def _begin_update(self) -> None:
        if self.budget is not None:
            self.budget.begin_update()

    def _end_update(self) -> None:
        if self.budget is not None:
            self.budget.end_update()
        if not self.updates.was_cut_short:
            self._refresh_escaped()

    def _refresh_escaped(self) -> None:
        """Views that the model keeps of a weight must follow it."""
        for unit in list(self.buffers.escaped):
            self.schedule.use(unit, Phase.FORWARD)


def _count_recomputed(asked: int | Literal["all"], layers: int) -> int:
    if asked != "all" and asked > layers:
        raise ValueError(
            f"activation_checkpointing={asked}, but the model has {layers} layers. "
            'Give a smaller number or "all", or name the layers with the `layers` option.'
        )
    return layers if asked == "all" else asked
