"""The optimizer's step: wait for the other ranks, step on the local shards, and mark the gathered weights as stale.

Any optimizer can step on ShardedTensors, at the cost of a Python dispatch for each operator. An *adapter* gives an
elementwise or blockwise optimizer a faster way for the duration of one step. For the others, see
Note [Matrix optimizers].
"""

import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import optim
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine import eight_bit, validation
from lightning_yafsdp.engine.backward import BackwardHooks
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.matrix_optimizers import MatrixOwners, is_known
from lightning_yafsdp.engine.offload import Offload
from lightning_yafsdp.engine.optimizer_state import shard_state, sharded_like
from lightning_yafsdp.engine.piecewise_update import PiecewiseUpdate, Stepper
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.engine.slow_path_warnings import SlowPathWarnings
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.engine.weight_buffers import WeightBuffers
from lightning_yafsdp.tensor import ShardedTensor, provenance
from lightning_yafsdp.tensor.local_shard import Caller


class OptimizerHooks:
    """Hooks on the optimizers of one run. An *update* is the part of a step that follows its closure."""

    def __init__(
        self,
        state: ShardedModelState,
        weights: WeightBuffers,
        grads: GradBuffers,
        scheduler: Scheduler,
        backward: BackwardHooks,
        comm: CommContext,
        warnings: SlowPathWarnings,
        offload: Offload | None,
        on_begin_update: Callable[[], None],
        on_end_update: Callable[[], None],
    ) -> None:
        self._state, self._weights, self._grads, self._scheduler = state, weights, grads, scheduler
        self._backward, self._comm, self._on_begin, self._on_end = backward, comm, on_begin_update, on_end_update
        # True from before an adapter replaces the optimizer's state until it is restored. No save is allowed then.
        self.is_updating = False
        # Lightning's accumulation may end with a skipped batch, and then steps on gradients from under `no_sync`.
        self.follows_accumulation = False
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self._caller_before: Caller | None = None  # It is set only while the optimizer may write to the shards.
        self._adapter: OptimizerAdapter | None = None
        self._warnings, self._offload = warnings, offload
        self._steppers: dict[Optimizer, Stepper] = {}  # of the optimizers that step piece by piece
        self._owners_of: dict[Optimizer, MatrixOwners] = {}
        self._owners: MatrixOwners | None = None  # of the update that is under way
        self._agreed_for: Optimizer | None = None  # The ranks have passed the barrier of its next update already.
        # The next step's first all-gathers start right after the update that was the last to change a weight before.
        self._last_update: tuple[Optimizer, int] | None = None
        self._prefetches_after: Optimizer | None = None
        self._prefetched: tuple[int, ...] = ()

    def register(self, optimizer: Optimizer) -> None:
        """Shard the optimizer's state and hook its step, unless that is done already. All ranks must call this."""
        if any(optimizer is known for known in self._state.optimizers):
            return
        if stepper := self._stepper_for(optimizer):
            self._steppers[optimizer] = stepper
        self._order_params_like_rank_zero(optimizer)
        shard_state(optimizer)
        self._state.optimizers.append(optimizer)
        if compat.has_step_hooks(optimizer):  # Without hooks, its writes take the slow path like the user's own.
            self._handles += [
                optimizer.register_step_pre_hook(self._pre_step),
                compat.run_first_after_step(optimizer, self._post_step),
            ]

    def updates_shards(self, optimizer: Optimizer) -> bool:
        return any(optimizer is known for known in self._state.optimizers) or bool(self._params_of(optimizer))

    def _stepper_for(self, optimizer: Optimizer) -> Stepper | None:
        """Raise if the optimizer cannot step on this run's shards."""
        if not self._params_of(optimizer):
            return None
        if (stepper := eight_bit.stepper_for(optimizer)) is None:
            validation.check_optimizer(optimizer)
        if self._offload is not None:
            if stepper is None and not ElementwiseAdapter.applies(optimizer):
                raise validation.offload_error(optimizer)
            stepper = stepper or Stepper(optimizer)
            self._offload.expect_state(optimizer, list(map(stepper.bytes_per_element, optimizer.param_groups)))
        if stepper is not None:
            validation.check_listed_once(optimizer)
        return stepper

    def _adapter_for(self, optimizer: Optimizer) -> "MakeAdapter | None":
        if optimizer in self._steppers:
            return partial(PiecewiseUpdate, self._steppers[optimizer], self._comm, self._offload)
        return partial(ElementwiseAdapter, optimizer) if ElementwiseAdapter.applies(optimizer) else None

    def begin_training_step(self) -> None:
        if self._last_update is not None:
            (optimizer, changes), self._last_update = self._last_update, None
            self._prefetches_after = optimizer if changes == self._count_changes() else None

    @contextmanager
    def clipping(self, optimizer: Optimizer) -> Iterator[None]:
        """Enclose the last thing that a closure does, if that is the same code on all ranks, as the Trainer's own
        clipping is. It then shares the update's negotiation."""
        if self._adapter_for(optimizer) is None or not any(optimizer is known for known in self._state.optimizers):
            yield
            return
        self._agree_on_update(optimizer, self._params_of(optimizer), may_prefetch=True)
        with self._scheduler.in_lockstep():
            yield
        self._agreed_for = optimizer

    def _pre_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lightning runs forward and backward inside the step, as its closure. The update begins after that."""
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        adapter = self._adapter_for(optimizer)
        # An unknown optimizer may not call a closure that we add.
        if not callable(closure) and adapter is None and not is_known(optimizer):
            self._begin_update(optimizer, adapter)
            return None

        def run_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            self._end_update()  # LBFGS calls the closure several times in one step.
            loss = None if closure is None else closure(*closure_args, **closure_kwargs)
            self._begin_update(optimizer, adapter)
            return loss

        if len(args) > 1:
            return (args[0], run_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": run_closure}

    def _begin_update(self, optimizer: Optimizer, adapter: "MakeAdapter | None") -> None:
        if self._caller_before is not None:  # A subclass's step calls its base's.
            return
        params = self._params_of(optimizer)
        agreed_for, self._agreed_for = self._agreed_for, None
        if agreed_for is not optimizer:
            # Without an adapter, a rank may need the others until its update ends, so they must not go ahead.
            self._agree_on_update(optimizer, params, may_prefetch=adapter is not None)
        self._weights.write_back_escaped()
        self._grads.all_reduce_pending()
        self._grads.note_optimizer_step(params)
        self._comm.join(Wait.SHARD_SENT)
        self.is_updating = True
        self._on_begin()
        communicator = self._state.context.communicator
        if adapter is not None:
            self._adapter = adapter()
            self._note_writes(optimizer, [param for param in params if param.sharded.grad is not None])
        else:
            self._owners = self._matrix_owners(optimizer)
            self._note_writes(optimizer, self._owners.choose(params))
        self._caller_before, communicator.caller = communicator.caller, Caller.UPDATE
        communicator.optimizer_name = type(optimizer).__name__
        if self._owners is not None:
            self._owners.begin_update()
        elif self._adapter is not None:
            self._adapter.begin()

    def _matrix_owners(self, optimizer: Optimizer) -> MatrixOwners:
        if optimizer not in self._owners_of:
            parts = self._state, self._scheduler, self._comm, self._warnings
            self._owners_of[optimizer] = MatrixOwners(optimizer, *parts)
        return self._owners_of[optimizer]

    def _note_writes(self, optimizer: Optimizer, params: list[ParamState]) -> None:
        """These writes bypass ShardedTensor, which would otherwise do this."""
        if not optimizer.defaults.get("fused"):  # torch's fused kernels count no version.
            torch.autograd.graph.increment_version([param.sharded for param in params])
        for flat in {param.flat for param in params}:
            self._weights.mark_stale(flat)

    def _post_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._end_update(prefetched=self._prefetched)
        self._state.progress.optimizer_steps += 1
        self._last_update = optimizer, self._count_changes()

    def _end_update(self, prefetched: tuple[int, ...] = ()) -> None:
        if self._adapter is not None:
            self._adapter.restore()
        if self._owners is not None:
            self._owners.end_update()
            self._owners = None
        self.is_updating = False
        if self._caller_before is None:
            return
        communicator = self._state.context.communicator
        communicator.caller, self._caller_before, self._adapter = self._caller_before, None, None
        if numbers := self._state.context.numbers_of_update:
            self._state.claims.add("update", communicator.optimizer_name, provenance.of_numbers(numbers))
            self._state.claims.are_in_shards = True
            numbers.clear()
        self._state.context.mark_written()
        if prefetched:
            self._scheduler.prefetch(prefetched)
        self._on_end()

    def clean_up_step(self) -> None:
        """Call this after a step in any case. If the step has raised, its post-hook has not run."""
        self._state.progress.is_inconsistent |= self._caller_before is not None
        if self._owners is not None:
            self._owners.abandon_update()
        self._agreed_for = self._owners = None
        self._end_update()

    def close(self) -> None:
        self.clean_up_step()
        self._owners_of.clear()
        self._steppers.clear()
        for handle in self._handles:
            handle.remove()

    def _params_of(self, optimizer: Optimizer) -> list[ParamState]:
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        return list(filter(None, map(self._state.by_tensor.get, tensors)))

    def _count_changes(self) -> int:
        return sum(flat.changes for flat in self._state.flats)

    def _check_gradients(self, params: list[ParamState]) -> None:
        """See Note [Values that differ between ranks]. Gradients that backward has assigned have no provenance."""
        if self.follows_accumulation:
            self._state.mark_gradients(params, synchronized=True)
        for param in params:
            grad = param.sharded.grad
            origin = grad.local_shard.provenance if (is_sharded := isinstance(grad, ShardedTensor)) else None
            if origin is not None and origin.is_unsynchronized:
                raise provenance.unsynchronized_error(param.name)
            if grad is not None and (origin is not None or not is_sharded):
                self._state.claims.add_gradient(param.name, grad)

    def _agree_on_update(self, optimizer: Optimizer, params: list[ParamState], *, may_prefetch: bool) -> None:
        """Wait for all ranks, and compare what they are about to do.

        The maximum of -x is minus the minimum of x, so two maxima show whether all ranks have the same digest.
        """
        self._backward.track_backward_pass()
        self._check_gradients(params)
        self._scheduler.end_pass()
        prefetched: tuple[int, ...] = ()
        if may_prefetch and self._prefetches_after is optimizer:
            prefetched = self._scheduler.first_all_gathers({p.flat for p in params if p.sharded.grad is not None})
        groups = (group for group in optimizer.param_groups if any(map(self._state.by_tensor.get, group["params"])))
        settings = hash(tuple(_numbers_in(value for group in groups for value in group.values())))

        def digests_and_negations() -> tuple[int, ...]:
            passes = self._grads.accumulation_digest(params)
            return passes, -passes, settings, -settings

        agreed = self._scheduler.barrier("stepping the optimizer", prefetched, maxima=digests_and_negations)
        maxima, self._prefetched = agreed.maxima, agreed.winner.payload
        if maxima[2] != -maxima[3]:
            raise RuntimeError(
                f"The learning rate, or another setting of {type(optimizer).__name__}, differs between ranks. Rank "
                f"{self._comm.rank} has lr={optimizer.param_groups[0].get('lr')}. Each rank updates only its shard, so "
                "the weights would be a mix. If a scheduler watches a metric, log that with `sync_dist=True`. "
                f"{SEE_COMPATIBILITY}"
            )
        if maxima[0] != -maxima[1]:
            raise RuntimeError(
                "Gradients were cleared on some ranks only, and each rank holds a shard of their mean. Call "
                "`zero_grad` on all ranks. For a gradient that one rank alone wants, use `torch.autograd.grad`. "
                f"{SEE_COMPATIBILITY}"
            )

    def _order_params_like_rank_zero(self, optimizer: Optimizer) -> None:
        """Groups that were built from a set of names have another order in each process, but collectives and
        checkpoints go by position."""
        known = self._state.by_tensor
        groups = [group["params"] for group in optimizer.param_groups]
        own = [[known[tensor].index if tensor in known else -1 for tensor in tensors] for tensors in groups]
        digest = zlib.crc32(repr([sorted(indices) for indices in own]).encode())
        label = f"setting up {type(optimizer).__name__} for {sum(map(len, own))} parameters ({digest:08x})"
        orders = self._scheduler.barrier(label, own).winner.payload
        for tensors, indices, order in zip(groups, own, orders, strict=True):
            by_index: dict[int, list[torch.Tensor]] = defaultdict(list)
            for index, tensor in zip(indices, tensors, strict=True):
                by_index[index].append(tensor)
            tensors[:] = [by_index[index].pop(0) for index in order]


def _numbers_in(values: Iterable[Any]) -> Iterator[float]:
    """Yield the numbers among an optimizer's settings. One on the device is left out, since reading it would wait."""
    for value in values:
        if isinstance(value, float | int):
            yield value if value == value else 0  # The hash of NaN differs between processes.
        elif type(value) is tuple:
            yield from _numbers_in(value)
        elif type(value) is torch.Tensor and value.is_cpu and value.numel() == 1:
            yield value.item()


class OptimizerAdapter(Protocol):
    """Makes one update write straight to the local shards."""

    def begin(self) -> None:
        """The closure has run, and the rest of the optimizer's step follows."""

    def restore(self) -> None:
        """Give the optimizer back its parameters, and its state as ShardedTensors."""


MakeAdapter = Callable[[], OptimizerAdapter]


class ElementwiseAdapter:
    """Hands an elementwise optimizer the plain, flat local shards of its parameters, gradients and state."""

    STOCK = (
        *(optim.Adam, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),  # AdamW is an Adam.
        *(optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop, optim.ASGD),
    )

    @staticmethod
    def applies(optimizer: Optimizer) -> bool:
        is_stock = any(compat.steps_like(optimizer, stock) for stock in ElementwiseAdapter.STOCK)
        return is_stock and not optimizer.defaults.get("differentiable")

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._state = optimizer, optimizer.state
        self._params = [group["params"] for group in optimizer.param_groups]
        # Each sharded parameter, its local shard, the state that the optimizer sees, and a copy of that from before.
        self._replaced: list[tuple[ShardedTensor, torch.Tensor, dict[str, Any], dict[str, Any]]] = []
        self._local_state: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)

    def begin(self) -> None:
        groups = [[self._to_local(param) for param in params if param.grad is not None] for params in self._params]
        self._optimizer.state = self._local_state  # type: ignore[assignment]
        for group, params in zip(self._optimizer.param_groups, groups, strict=True):
            group["params"] = params

    def restore(self) -> None:
        self._optimizer.state = self._state
        for group, params in zip(self._optimizer.param_groups, self._params, strict=False):
            group["params"] = params
        for param, local, entries, before in self._replaced:
            local.grad = None
            if len(entries) == len(before) and all(map(operator.is_, entries.values(), before.values())):
                continue
            for key, value in entries.items():
                if key not in before or value is not before[key]:
                    is_shard = isinstance(value, torch.Tensor) and value.shape == local.shape
                    self._state[param][key] = ShardedTensor.like(param, value) if is_shard else value

    def _to_local(self, param: torch.Tensor) -> torch.Tensor:
        if not isinstance(param, ShardedTensor):
            self._local_state[param] = self._state[param]
            return param
        local, span = param.local_shard.memory, param.local_shard.span
        local_entries: dict[str, Any] = {}
        if self._local_state.setdefault(local, local_entries) is not local_entries:
            return local  # A group may list a parameter twice. torch only warns of that.
        grad: Any = param.grad
        is_alike = type(grad) is ShardedTensor and grad.local_shard.span is span and not grad.is_view
        local.grad = (grad if is_alike else sharded_like(param, "grad", grad)).local_shard.memory
        for key, value in (entries := self._state.get(param, {})).items():
            if type(value) is ShardedTensor and value.local_shard.span is span and not value.is_view:
                value = value.local_shard.memory
            elif key != "step":
                entries[key] = value = sharded_like(param, key, value)
                value = value.local_shard.memory if isinstance(value, ShardedTensor) else value
            local_entries[key] = value
        self._replaced.append((param, local, local_entries, local_entries.copy()))
        return local
