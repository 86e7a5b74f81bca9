"""Bracket each optimizer step: meet before it, and drop what was gathered of the weights that it changes."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_yafsdp.comm.network import Network
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.comm.votes import Kind
from lightning_yafsdp.engine.gradient_buffers import GradientBuffers
from lightning_yafsdp.engine.loan import Lender
from lightning_yafsdp.engine.optimizers import Unwrapped, check_optimizer, is_elementwise, shard_state
from lightning_yafsdp.engine.private import has_step_hooks, run_first_after_step
from lightning_yafsdp.engine.state import Shards, Weight
from lightning_yafsdp.tensor.piece import Context, Stage


class Updates:
    def __init__(
        self, shards: Shards, lender: Lender, gradients: GradientBuffers, context: Context, network: Network
    ) -> None:
        self._shards, self._lender, self._gradients = shards, lender, gradients
        self._context, self._network = context, network
        self.optimizers: list[Optimizer] = []
        self.completed = 0
        self.writes = 0  # to weights and optimizer state between updates, by the user's own code
        self.was_cut_short = False  # An exception left some weights updated and others not.
        self.is_under_way = False  # Weights may be half updated, and optimizer state may be flat ranges.
        self.on_begin: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self._stage_before: Stage | None = None  # set while an update runs
        self._unwrapped: Unwrapped | None = None

    def follow(self, optimizer: Optimizer) -> None:
        if any(optimizer is known for known in self.optimizers):
            return
        check_optimizer(optimizer)
        self._order_as_rank_zero_does(optimizer)
        shard_state(optimizer)
        self.optimizers.append(optimizer)
        if has_step_hooks(optimizer):  # Else it only looks like one, and follows the rules.
            self._handles += [
                optimizer.register_step_pre_hook(self._before),
                run_first_after_step(optimizer, self._after),
            ]

    def interrupt(self) -> None:
        """After a step, in case it raised."""
        self.was_cut_short |= self._stage_before is not None
        self._end()

    def close(self) -> None:
        self.interrupt()
        for handle in self._handles:
            handle.remove()

    def _order_as_rank_zero_does(self, optimizer: Optimizer) -> None:
        """Groups that were built from a set of names have another order in each process. Collectives and checkpoints
        go by position."""
        weights = self._shards.by_param
        groups = [group["params"] for group in optimizer.param_groups]
        own = [[weights[param].index if param in weights else -1 for param in params] for params in groups]
        digest = zlib.crc32(repr([sorted(indices) for indices in own]).encode())
        label = f"setting up {type(optimizer).__name__} for {sum(map(len, own))} parameters ({digest:08x})"
        orders = self._lender.schedule.ask(Kind.MEETING, label, own).tally.first.payload
        for params, indices, order in zip(groups, own, orders, strict=True):
            by_index: dict[int, list[torch.Tensor]] = defaultdict(list)
            for index, param in zip(indices, params, strict=True):
                by_index[index].append(param)
            params[:] = [by_index[index].pop(0) for index in order]

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning runs forward and backward inside the step, as its closure. The update begins after that."""
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        elementwise = is_elementwise(optimizer)
        if not callable(closure) and not elementwise:
            self._begin(optimizer, elementwise)
            return None

        def then_begin(*closure_args: Any, **closure_kwargs: Any) -> Any:
            self._end()  # LBFGS calls it again and again.
            loss = None if closure is None else closure(*closure_args, **closure_kwargs)
            self._begin(optimizer, elementwise)
            return loss

        return ((args[0], then_begin, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_begin})

    def _after(self, *_: Any) -> None:
        self._end()
        self.completed += 1

    def _begin(self, optimizer: Optimizer, elementwise: bool) -> None:
        if self._stage_before is not None:  # A subclass's step calls its base's.
            return
        self._lender.backward.phase()
        params = [param for group in optimizer.param_groups for param in group["params"]]
        weights = list(filter(None, map(self._shards.by_param.get, params)))
        self._meet(weights)
        self._lender.buffers.keep_changes_of_escaped()
        self._gradients.average_across_groups()
        self._gradients.note_step(weights)
        self._network.join(Wait.SHARD_SENT)
        self.is_under_way = True
        self.on_begin()
        if elementwise:  # The rules will not see these writes.
            params = [param for param in params if param.grad is not None]
            self._unwrapped = Unwrapped(optimizer)
            if not optimizer.defaults.get("fused"):
                torch.autograd.graph.increment_version(params)
            for param in params:
                if weight := self._shards.by_param.get(param):
                    weight.flat.present = False
        self._stage_before, self._context.peers.stage = self._context.peers.stage, Stage.UPDATE

    def _meet(self, weights: list[Weight]) -> None:
        def history() -> tuple[int, int]:
            own = self._gradients.history(weights)
            return own, -own

        tally = self._lender.schedule.ask(Kind.MEETING, "stepping the optimizer", peaks=history).tally
        if sum(tally.peaks):  # The highest and the lowest differ.
            raise RuntimeError(
                "Gradients were cleared on some ranks only, and each rank holds a range of their mean. Call "
                "`zero_grad` on all ranks. For a gradient that one rank alone wants, use `torch.autograd.grad`."
            )

    def _end(self) -> None:
        if self._unwrapped is not None:
            self._unwrapped.restore()
        self.is_under_way = False
        if self._stage_before is None:
            return
        self._context.peers.stage, self._stage_before, self._unwrapped = self._stage_before, None, None
        self._context.note_write()
        self.on_end()
