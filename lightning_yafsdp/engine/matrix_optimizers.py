"""Decides which parameters of an optimizer are updated by one rank alone.

Note [Matrix optimizers]
Muon, Shampoo and their like need whole matrices. On sharded tensors, every rank would all-gather each matrix and repeat
the same work. So each such parameter gets an *owner*, which alone updates it: see owned_update.py. That is right only
if the optimizer treats each parameter on its own, and skips those without a gradient. torch's Muon and Adafactor do.
Any other optimizer first runs one update on sharded tensors, under a tracer. From the next update on, the parameters
that needed other ranks have owners, unless the trace shows an obstacle. The tracer stays on, because an optimizer may
combine its parameters only in some of its steps.
"""

from contextlib import ExitStack

import torch
from torch import optim
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.engine.optimizer_state import sharded_like
from lightning_yafsdp.engine.optimizer_trace import UpdateProbe, UpdateTracer
from lightning_yafsdp.engine.owned_update import OwnedUpdate
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.engine.slow_path_warnings import OPTIMIZER_GATHERS, SlowPathWarnings
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.plan.owners import assign_owners


def is_known(optimizer: Optimizer) -> bool:
    return any(compat.steps_like(optimizer, stock) for stock in (optim.Muon, optim.Adafactor))


class MatrixOwners:
    """Encloses the updates of one optimizer that has no adapter."""

    def __init__(
        self,
        optimizer: Optimizer,
        state: ShardedModelState,
        scheduler: Scheduler,
        comm: CommContext,
        warnings: SlowPathWarnings,
    ) -> None:
        self._optimizer, self._state, self._scheduler, self._comm = optimizer, state, scheduler, comm
        self._warnings, self._is_known = warnings, is_known(optimizer)
        self._owners: dict[ParamState, int] = {}
        self._must_trace = not self._is_known
        self._obstacle: str | None = None  # Once there is one, no more parameters get owners.
        # These belong to the update that is under way.
        self._chosen: dict[ParamState, int] = {}
        self._update: OwnedUpdate | None = None
        self._tracer: UpdateTracer | None = None
        self._tracing = ExitStack()

    def choose(self, params: list[ParamState]) -> list[ParamState]:
        """Return those of the optimizer's parameters that owners will change in the next update."""
        if self._is_known:
            self._assign(params)
        self._chosen = {p: self._owners[p] for p in params if p in self._owners and p.sharded.grad is not None}
        for param in self._chosen:
            param.sharded.grad = sharded_like(param.sharded, "grad", param.sharded.grad)
        return list(self._chosen)

    def begin_update(self) -> None:
        """All ranks must call this and `end_update`."""
        self._state.context.first_gather_of_update = None
        if self._chosen:
            self._update = OwnedUpdate(self._optimizer, self._chosen, self._scheduler, self._comm)
        if self._must_trace or (self._owners and not self._is_known):
            if self._must_trace:
                self._tracing.enter_context(torch.compiler.set_stance("force_eager"))
            tracer = (UpdateProbe if self._must_trace else UpdateTracer)(self._optimizer, self._count_negotiations)
            self._tracer = self._tracing.enter_context(tracer)

    def end_update(self) -> None:
        self._tracing.close()
        tracer, gathered = self._tracer, self._state.context.first_gather_of_update
        if self._update is not None:
            if tracer is not None and tracer.coupling is not None:
                raise RuntimeError(
                    f"{type(self._optimizer).__name__} treated each parameter on its own in its first step, so the "
                    f"ranks share its work. In this step {tracer.coupling}. Do that in every step, or in the hook "
                    f"`on_before_optimizer_step`. {SEE_COMPATIBILITY}"
                )
            self._update.finish(tracer.has_written if tracer else lambda _: False)
        self._must_trace = False
        self._update = self._tracer = None
        if gathered is None:
            return
        if isinstance(tracer, UpdateProbe):
            self._conclude(tracer)
        else:
            self._must_trace = self._obstacle is None
        if self._obstacle is not None:
            name, reader = gathered
            details = {"optimizer": type(self._optimizer).__name__, "reader": reader, "obstacle": self._obstacle}
            self._warnings.warn_once(OPTIMIZER_GATHERS, name, **details)

    def abandon_update(self) -> None:
        """After an exception. This needs no other rank."""
        self._tracing.close()
        if self._update is not None:
            self._update.restore()
        self._update = self._tracer = None

    def _count_negotiations(self) -> int:
        return self._scheduler.negotiations

    def _conclude(self, tracer: UpdateProbe) -> None:
        obstacle = tracer.obstacle()
        # The garbage collector may have run at other moments on other ranks.
        told = self._scheduler.barrier("tracing the optimizer", shared={obstacle: None} if obstacle else None).shared
        self._obstacle = min(told) if told else None
        if self._obstacle is None:
            self._assign([param for param in self._state.params if param.sharded in tracer.communicated])

    def _assign(self, params: list[ParamState]) -> None:
        if not self._owners.keys() >= set(params):
            owned = sorted({*self._owners, *params}, key=lambda param: param.index)
            ranks = assign_owners([param.slot for param in owned], self._comm.mesh.shard_size)
            self._owners = dict(zip(owned, ranks, strict=True))
