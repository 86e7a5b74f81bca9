"""Builds the parts that run one sharded module, and marks the start and the end of each step.

Note [One training step]
The model computes on the compute stream. All-gathers and reduce-scatters are queued on one communication stream, and
`Wait` in comm/streams.py lists where either waits for the other. Under automatic optimization, Lightning runs forward
and backward inside the optimizer's step, as its closure.

1. `Engine.step_method` encloses `training_step`. The ranks meet there, and agree on the forward pass's schedule. The
   last update has already started the all-gathers of the root unit and of the first layers.
2. forward.py wraps each layer's call: it waits for the layer's all-gather, binds the full parameters to the module,
   runs the module, and unbinds them. Autograd saves a placeholder for each weight.
3. scheduler.py decides when collectives start. The ranks negotiate the whole schedule of a pass at once. Each op then
   only issues the all-gathers and reduce-scatters that the schedule lists up to there.
4. weight_buffers.py all-gathers into two buffers in turn. So nothing is freed after layer i: it is resharded when the
   all-gather of layer i + 2 overwrites its buffer.
5. In backward, unpacking a placeholder unshards its unit again.
6. backward.py moves each gradient into one of the two buffers of grad_buffers.py, and requests the reduce-scatter when
   the flat parameter has all of its gradients.
7. When backward ends, the ranks reduce-scatter the root unit, wait for all collectives, and assign `.grad`.
8. optimizer.py marks the gathered weights as stale, lets the optimizer update the local shards, and starts the first
   all-gathers of the next step.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.negotiation import RequestKind
from lightning_yafsdp.comm.streams import Wait
from lightning_yafsdp.engine import four_bit, module_buffers, quantized, validation
from lightning_yafsdp.engine.activation_checkpoint import ALWAYS_RECOMPUTE, RecomputePolicy
from lightning_yafsdp.engine.averages import Averages
from lightning_yafsdp.engine.backward import BackwardHooks
from lightning_yafsdp.engine.claims import CHECK_PERIOD, CHECKED_STEPS, UnshardedParams
from lightning_yafsdp.engine.differences import RUNNING_STATISTIC
from lightning_yafsdp.engine.expert_modules import ExpertModule, choose_experts
from lightning_yafsdp.engine.expert_parallel import ExpertParallel
from lightning_yafsdp.engine.forward import LayerRunner
from lightning_yafsdp.engine.generation import NoGradPasses
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.memory_budget import MemoryBudget
from lightning_yafsdp.engine.mixed_precision import LowPrecisionGathers
from lightning_yafsdp.engine.module_buffers import ModuleBuffers
from lightning_yafsdp.engine.offload import Offload
from lightning_yafsdp.engine.optimizer import OptimizerHooks
from lightning_yafsdp.engine.optimizer_state import sharded_like
from lightning_yafsdp.engine.patches import patch_torch_for_run
from lightning_yafsdp.engine.scheduler import Phase, Scheduler
from lightning_yafsdp.engine.slow_path import RunCommunicator
from lightning_yafsdp.engine.slow_path_warnings import SlowPathWarnings
from lightning_yafsdp.engine.state import shard_module, unshard_module
from lightning_yafsdp.engine.user_collectives import UserCollectives
from lightning_yafsdp.engine.weight_buffers import WeightBuffers
from lightning_yafsdp.options import Options, RunSettings
from lightning_yafsdp.plan.layers import Layer, find_layers
from lightning_yafsdp.plan.layout import DTypes, make_plan, named_parts
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.after_run import AfterRunCommunicator
from lightning_yafsdp.tensor.local_shard import Caller, ShardContext
from lightning_yafsdp.tensor.patches import patch_torch_for


class Engine:
    """One sharded run of one module. See Note [One training step]."""

    def __init__(self, module: nn.Module, options: Options, settings: RunSettings, comm: CommContext) -> None:
        """Shard the module, on all ranks together. If that is refused, the module is unchanged."""
        self._module, self.comm = module, comm
        validation.check_same_on_all_ranks(module, f"{options}, {settings} and {comm.mesh}", comm)
        validation.check_parameters(module)
        self.layers = find_layers(module, options.layers)
        stack = [layer for layer in self.layers if layer.stacked]
        self.num_recomputed = validation.count_recomputed(options.activation_checkpointing, len(stack))
        experts = self._plan_and_shard(options, settings)
        if self.offload is not None and options.cpu_offload == "auto":
            options = replace(options, memory_budget=options.memory_budget or "auto")
        self._build_parts(options, settings, stack, experts)

    def _plan_and_shard(self, options: Options, settings: RunSettings) -> list[ExpertModule]:
        """Return the modules whose experts stay on their ranks."""
        module, comm = self._module, self.comm
        dtypes = DTypes(autocast=settings.autocast_dtype, param=options.param_dtype, reduce=options.reduce_dtype)
        reshards, all_to_all = options.zero_stage == 3, comm.collectives.uses_all_to_all
        offloads = bool(options.cpu_offload) and comm.device.type != "cpu"
        self._quantized = parts = quantized.find_parts(module)
        experts: list[ExpertModule] = []
        self.gathered_experts: dict[str, str] = {}  # the reason for each module that `expert_parallel` leaves out
        if options.expert_parallel:
            experts, self.gathered_experts = choose_experts(module, dtypes, parts, comm)
        self.plan = make_plan(
            module,
            self.layers,
            comm.mesh.shard_size,
            dtypes,
            reshards=reshards,
            all_to_all=all_to_all,
            parts=parts,
            shares_units=settings.shares_units and not offloads,
            experts={each.name: each.module for each in experts},
        )
        self.num_kept = len(self.plan.units) - 1 if options.zero_stage == 2 else 0  # not resharded after forward

        self.offload = offload = None
        if offloads:
            self.offload = offload = Offload(options.cpu_offload, self.plan, comm, training=settings.training)

        self._after_run = AfterRunCommunicator(comm.device, comm.timeout.total_seconds())
        tensors = {k: t for name, p in module.named_parameters() for k, t in named_parts(name, p, parts).items()}
        self.was_built_in_full = all(map(_was_built_in_full, tensors.values()))
        context = ShardContext(comm.shard_rank, comm.mesh.shard_size, self._after_run, self.was_built_in_full)
        context.quantized_parts = {name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}
        compat.hide_from_compiler()
        patch_torch_for(context)
        context.place_state, offloaded = (offload.place_state, offload.flats_with_weights) if offload else (None, 0)
        self.state = state = shard_module(tensors, self.plan, context, comm, offloaded=offloaded)
        quantized.install(parts, only_for_sharded=False)
        for name in state.by_name:
            if name.endswith(("running_mean", "running_var")):
                state.differences.warn_once(RUNNING_STATISTIC, name)
        return experts

    def _build_parts(
        self, options: Options, settings: RunSettings, stack: list[Layer], experts: list[ExpertModule]
    ) -> None:
        """Each part is given only parts that were built before it."""
        module, comm, state, offload, context = self._module, self.comm, self.state, self.offload, self.state.context
        warnings = SlowPathWarnings(enabled=comm.rank == 0)
        self.grads = GradBuffers(
            state, comm, training=settings.training, offloads=bool(offload and offload.may_hold_weights)
        )
        kept = 0 if options.memory_budget else self.num_kept
        self.weights = WeightBuffers(state, self.grads, comm, warnings, kept=kept)
        self.scheduler = scheduler = Scheduler(state, self.weights, self.grads, comm)
        self.backward = BackwardHooks(state, self.grads, scheduler)
        self.optimizer_hooks = OptimizerHooks(
            state,
            self.weights,
            self.grads,
            scheduler,
            self.backward,
            comm,
            warnings,
            offload,
            self._begin_update,
            self._end_update,
        )
        has_low_precision = any(flat.is_autocast_only for flat in state.flats)
        self._precision = LowPrecisionGathers(state, scheduler, comm.device) if has_low_precision else None
        self.budget = None
        if options.memory_budget is not None:
            self.budget = MemoryBudget(
                options, stack, module, state, self.weights, self.grads, scheduler, comm, offload, settings
            )
        reshards = options.zero_stage == 3 and len(stack) > 2 and comm.mesh.shard_size > 1
        self._no_grad = NoGradPasses(self.budget, warnings, reshards=reshards)
        policies = {layer.name: self._recompute_policy(position) for position, layer in enumerate(stack)}
        shared = state, self.weights, scheduler, self.backward, self._precision, self._no_grad, comm, self._quantized
        self._layer_runners = [LayerRunner(layer, *shared, recompute=policies.get(layer.name)) for layer in self.layers]
        self._experts = None
        if experts:
            self._experts = ExpertParallel(experts, state, self.grads, scheduler, self.backward, comm, warnings)
        self.module_buffers = module_buffers.track(module, comm)
        self._unsharded_params = UnshardedParams(module)
        self._batches = 0
        self.user_collectives = UserCollectives(context, scheduler, self.backward, comm)
        context.communicator = RunCommunicator(
            state, self.weights, scheduler, self.backward, self.user_collectives, comm, warnings
        )
        self.averages = Averages(state, scheduler, comm)
        self.patches = patch_torch_for_run(self.backward, self.user_collectives, state.running_layers)
        if any(map(four_bit.is_four_bit, self._quantized)):
            four_bit.save_weights_for_backward(self.patches)

    @contextmanager
    def step_method(self, batch: Any, *, training: bool, broadcast_buffers: bool) -> Iterator[None]:
        """Enclose one of the LightningModule's step methods, such as `training_step`."""
        measuring = self.begin_step(
            batch, training=training, buffers=self.module_buffers if broadcast_buffers else None
        )
        with self.calling_model(), measuring:
            yield
        if not training:
            self.drain(RequestKind.STEP_END, "ending an evaluation step")

    def begin_step(
        self, batch: Any, *, training: bool, buffers: ModuleBuffers | None, may_differ: bool = False
    ) -> AbstractContextManager[None]:
        """Broadcast the `buffers`, and return what measures an evaluation step. With `may_differ`, the ranks meet only
        if there is something to agree on."""
        self.refresh()
        self._no_grad.reset()
        measuring = nullcontext() if self.budget is None else self.budget.begin_step(batch, training=training)
        if not training:
            self.broadcast_module_buffers(buffers)
        elif may_differ and buffers is None and self.budget is None:
            self.optimizer_hooks.begin_training_step()
            self.scheduler.end_pass()
            self.scheduler.begin_training_step([])
        else:
            self._begin_training_step(batch, buffers)
        return measuring

    def refresh(self) -> None:
        """Between steps, act on what the user has changed, and on what the last step showed."""
        self.backward.track_backward_pass()
        for runner in self._layer_runners:
            runner.wrapper.renew()
        self.state.context.snapshots.clear()
        if self.state.differences.sources:
            self.state.differences.check_assignments()
        if self._precision is not None:
            self._precision.begin_step()

    @contextmanager
    def calling_model(self) -> Iterator[None]:
        """Enclose code in which any value may depend on this rank's batch."""
        self.weights.write_back_escaped()
        self._unshard_escaped()
        # Gathering the root unit in the middle of forward would end that pass's schedule, and cost a negotiation.
        if not self.state.root.is_gathered:
            self.scheduler.unshard(self.state.root, Phase.FORWARD)
        communicator = self.state.context.communicator
        previous, communicator.caller = communicator.caller, Caller.MODEL
        communicator.has_taken_norm = False
        try:
            yield
        finally:
            communicator.caller = previous

    def end_training_batch(self, *, more_to_come: bool) -> None:
        self.backward.track_backward_pass()
        if self.budget is not None:
            self.budget.end_batch()
        self._no_grad.reset()
        if self._batches % CHECK_PERIOD < CHECKED_STEPS or not more_to_come:
            self._unsharded_params.claim_equal(self.state.claims)
        self._batches += 1
        self._unshard_escaped()
        if more_to_come:  # The ranks meet again at the start of the next step.
            self.scheduler.end_pass()
        else:
            self.scheduler.barrier("ending the last training batch")

    def broadcast_module_buffers(self, buffers: ModuleBuffers | None) -> None:
        if buffers is not None:
            description, has_changed = buffers.status()
            if self.scheduler.barrier(f"broadcasting {description}", maxima=lambda: (has_changed,)).maxima[0]:
                buffers.broadcast()

    def drain(self, kind: RequestKind, label: str) -> None:
        """Serve the other ranks until they are done too. After that, the caller may issue collectives of its own."""
        self.backward.track_backward_pass()
        if kind == RequestKind.BARRIER:  # Such as before a save.
            self._unsharded_params.claim_equal(self.state.claims)
        self.scheduler.request(kind, label)
        self.comm.join(Wait.COMMUNICATOR_IDLE)

    def continue_from(self, previous: "Engine", gradients: dict[Any, Any]) -> None:
        """Take over from the closed engine that ran this module before parameters were added to it."""
        self.scheduler.own_os_signals = previous.scheduler.own_os_signals
        for param, grad in gradients.items():
            if param in self.state.by_tensor:
                param.grad = sharded_like(param, "grad", grad)

    def close(self, *, unshard: bool) -> None:
        """Remove all hooks and free the buffers. Only `unshard`, which restores full parameters, needs other ranks.

        No collective may be pending.
        """
        self.patches.close()
        if self.budget is not None:
            self.budget.close()
        self.optimizer_hooks.close()
        self.backward.close()
        for runner in self._layer_runners:
            runner.wrapper.remove()
        self._layer_runners.clear()
        if self._experts is not None:
            self._experts.close()
        self.state.context.communicator = self._after_run
        self.state.context.mark_written()
        # A graph that the module keeps, as in a stored loss, still refers to these parts.
        self.weights.release()
        self.grads.release()
        if self.offload is not None:
            self.state.context.place_state = None
            self.offload.release()
        if unshard:
            with torch.inference_mode(False):
                module_buffers.unshard(self._module)
                self.averages.unshard()
                unshard_module(self._module, self.state, self.comm)
                quantized.install(self._quantized, only_for_sharded=True)
        for module in self._module.modules():
            if isinstance(module, nn.RNNBase):
                compat.refresh_flat_weights(module)
        self.state.release()

    def _begin_training_step(self, batch: Any, buffers: ModuleBuffers | None) -> None:
        """One negotiation tells whether to broadcast the module's buffers, and whether to measure this batch."""
        label, buffers_changed = "starting a training step", False
        if buffers is not None:
            description, buffers_changed = buffers.status()
            label += f" with {description}"
        is_new = self.budget is not None and self.budget.must_measure(batch)
        self.optimizer_hooks.begin_training_step()
        (must_broadcast, must_measure), schedule = self.scheduler.agree_on_step(label, (buffers_changed, is_new))
        if must_broadcast and buffers is not None:
            buffers.broadcast()
        if must_measure and self.budget is not None:
            self.budget.begin_measuring(batch)
            schedule = []  # Units may have changed their buffers.
        self.scheduler.begin_training_step(schedule)

    def _recompute_policy(self, position: int) -> RecomputePolicy | None:
        """`position` is the layer's index among the stacked layers. No other layer is ever recomputed."""
        if self.budget is not None:
            return self.budget.policy_for(position)
        return ALWAYS_RECOMPUTE if position < self.num_recomputed else None

    def _begin_update(self) -> None:
        if self.budget is not None:
            self.budget.begin_update()

    def _end_update(self) -> None:
        if self.budget is not None:
            self.budget.end_update()
        if not self.state.progress.is_inconsistent:
            self._unshard_escaped()

    def _unshard_escaped(self) -> None:
        """Views that the model keeps of a weight must show its current values."""
        for unit in list(self.weights.escaped):
            self.scheduler.unshard(unit, Phase.FORWARD)


def _was_built_in_full(param: torch.Tensor) -> bool:
    if isinstance(param, ShardedTensor):
        return param.local_shard.context.was_built_in_full
    return not param.is_meta and (isinstance(param, nn.Parameter) or type(param) is torch.Tensor)  # or else deferred
