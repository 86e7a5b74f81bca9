"""A layer's call: unshard its unit, bind the full parameters to its modules, run it, and unbind them.

Autograd must not keep the weights, because their buffer will hold another layer before backward. So during the call,
`SavedTensorHooks` replaces each saved view of a weight with a placeholder. Unpacking that unshards the unit again, so
backward needs no hook on the layer's outputs.

Forward hooks would not enclose the user's own hooks, nor allow recomputation. So `CallWrapper` in _torch_compat.py
takes over the module's whole call, in the same way as `Module.compile` does.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp._torch_compat import storage_id, version
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.engine import direct_grad, validation
from lightning_yafsdp.engine.activation_checkpoint import Observer, RecomputePolicy, call_with_recompute
from lightning_yafsdp.engine.backward import BackwardHooks, PostBackwardFunction
from lightning_yafsdp.engine.differences import CHANGED_BEFORE_BACKWARD, Differences
from lightning_yafsdp.engine.generation import NoGradPasses
from lightning_yafsdp.engine.mixed_precision import LowPrecisionGathers, cast_inputs
from lightning_yafsdp.engine.quantized import QuantizedWeights
from lightning_yafsdp.engine.scheduler import Phase, Scheduler
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.engine.unsharded_param import UnshardedParam
from lightning_yafsdp.engine.weight_buffers import ParamView, WeightBuffers
from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.layout import AUTOCAST_MODULES, Parts, runs_stock_forward

# For each parameter, the places where modules hold it: a module's table of parameters, and the key in it.
Registrations = dict[ParamState, list[tuple[dict[str, Any], str]]]


class LayerRunner:
    """Runs each call of one layer, including the user's forward hooks, with full parameters."""

    def __init__(
        self,
        layer: Layer,
        state: ShardedModelState,
        weights: WeightBuffers,
        scheduler: Scheduler,
        backward: BackwardHooks,
        precision: LowPrecisionGathers | None,
        no_grad: NoGradPasses,
        comm: CommContext,
        parts: Parts,
        *,
        recompute: RecomputePolicy | None,
    ) -> None:
        self._layer, self._weights, self._scheduler, self._backward = layer, weights, scheduler, backward
        self._precision, self._comm, self._recompute, self._differences = precision, comm, recompute, state.differences
        self._running, self._param_dtype, self._no_grad = state.running_layers, state.plan.dtypes.param, no_grad
        # The graph holds this. A method would make a cycle through the layer, which the garbage collector cannot see.
        self._unshard_param = partial(_unshard_param, backward, scheduler, weights)
        self._modules = layer.own_modules()
        self._registrations: Registrations = {}
        self._overridable: list[tuple[nn.Module, ParamState]] = []  # See `_override_forwards`.
        for module in self._modules:
            table = compat.parameter_table(module)
            for key, tensor in table.items():
                param = None if tensor in parts else state.by_tensor.get(tensor)
                if param is not None and not param.flat.unit.holds_experts:
                    self._registrations.setdefault(param, []).append((table, key))
                    is_weight = key == "weight" and isinstance(module, (*AUTOCAST_MODULES, nn.Embedding))
                    if is_weight and (param.flat.is_autocast_only or direct_grad.pays_off(param)):
                        self._overridable.append((module, param))
        self._quantized = QuantizedWeights(self._modules, parts)
        self._registrations |= {state.by_name[key]: [(self._quantized.table, key)] for key in self._quantized.table}
        linears = (param for module, param in self._overridable if isinstance(module, nn.Linear))
        self._direct = set(filter(direct_grad.pays_off, linears))
        self._indirect = list(dict.fromkeys(param for _, param in self._overridable if param not in self._direct))
        # Usually two: the root unit, for biases and norm weights, and then the layer's own.
        self._units = sorted({param.flat.unit for param in self._registrations}, key=lambda unit: unit.index)
        self._recurrent = [module for module in self._modules if isinstance(module, nn.RNNBase)]
        # Layers of one kind have the same class, and the same parameter names within it.
        names = tuple(param.name.removeprefix(layer.name) for param in self._registrations)
        self._kind: Any = type(compat.uncompiled(layer.module)), names
        self._has_compiled_part = not layer.contains_layers and compat.has_compiled_part(layer.module)
        self.wrapper = compat.CallWrapper(layer.module, self._on_call)

    def _on_call(self, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise validation.traced_error(self._layer.name)
        if compat.in_function_transform():  # The sharded parameters work there, on the slow path.
            return self.wrapper.eager(*args, **kwargs)
        if self._param_dtype is not None:
            args, kwargs = cast_inputs((args, kwargs), self._param_dtype)
        forward = partial(self._forward, compat.current_compiler())
        if self._recompute is not None and torch.is_grad_enabled() and self._recompute.applies((args, kwargs)):
            forward = partial(call_with_recompute, forward, self._modules, self._comm)
        return compat.call_under(None, forward, (args, kwargs), {})  # The engine's own code is never compiled.

    def _forward(self, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any], part: Any = None) -> Any:
        """All-gather, bind, run and unbind. A recomputation in backward comes here too, of the layer or of a `part`."""
        phase = self._backward.track_backward_pass(self._layer.name)
        if torch.is_grad_enabled():
            self._no_grad.note_call_with_gradients()
        elif self._layer.stacked and not self._running:
            self._no_grad.note_call(self, self._layer.name)

        # Wait for this layer's all-gather, and start those of the next layers.
        for unit in self._units:
            self._scheduler.unshard(unit, phase)
        for unit in self._units[:-1]:  # Another rank's schedule may have gathered it again in the meantime.
            self._weights.wait_for_all_gather(unit)

        # Run the module on views of the buffer.
        binding = ParamBinding(self._registrations, self._weights, self._backward)
        self._running.append(self)
        try:
            result = self._bind_and_run(binding, compiler, args, kwargs, part)
        finally:
            self._running.pop()
            views = binding.unbind()
            for module in self._recurrent:
                compat.refresh_flat_weights(module)

        # The buffer is now free for another layer, unless the module has kept a view of it.
        if phase is Phase.FORWARD:
            self._weights.check_for_escaped(views)
        return result

    def _bind_and_run(self, binding: "ParamBinding", compiler: Any, args: Any, kwargs: Any, part: Any) -> Any:
        is_compiled = compiler is not None or self.wrapper.compiled is not None or self._has_compiled_part
        probe = None  # See Note [Low-precision all-gathers].
        if self._precision is not None:
            probe = self._precision.begin_call(self._layer.module, self._kind, binding.params, is_compiled=is_compiled)
        if is_compiled and probe is None:
            binding.bind(binding.params, torch.Tensor)
        else:  # A weight that is gathered in low precision stays unbound. Only an overridden `forward` gets it.
            binding.bind([param for param in binding.params if not param.flat.is_autocast_only], UnshardedParam)
            self._override_forwards(binding)
        quantized = self._quantized.bound(binding.views, hooks=part is None) if self._quantized.table else nullcontext()
        if part is not None:  # Its first run saved through the checkpoint's hooks, and so must this one.
            with quantized:
                return part(*args, **kwargs)
        saved = SavedTensorHooks(binding.views, self._unshard_param, self.observer(), self._differences)
        with probe or nullcontext(), torch.autograd.graph.saved_tensors_hooks(saved, saved.unpack), quantized:
            call = self.wrapper.compiled or self.wrapper.eager
            return compat.call_under(None if probe else compiler, call, args, kwargs)

    def observer(self) -> Observer | None:
        return None if self._recompute is None else self._recompute.observer()

    def checkpointed(self, part: Callable[..., Any]) -> Callable[..., Any]:
        """The layer is passing a part of its forward to torch's `checkpoint`, as the layers of transformers do. Return
        that part in a form that has the weights when it runs again in backward."""
        if self._layer.contains_layers or self.wrapper.compiled is not None or self._has_compiled_part:
            return part
        runner = weakref.ref(self)  # The graph holds the result, and must not keep the engine alive.

        def run(*args: Any, **kwargs: Any) -> Any:
            layer = runner()
            if layer is None or layer in layer._running:
                return part(*args, **kwargs)
            return layer._forward(None, args, kwargs, part)

        return run

    def _override_forwards(self, binding: "ParamBinding") -> None:
        """Give torch's own Linear, Conv and Embedding modules a forward that uses a low-precision weight, or one that
        computes the weight's gradient straight into the buffer."""
        for module, param in self._overridable:
            if param.flat.is_autocast_only:
                forward: Any = partial(self._low_precision_forward, binding, module, param)
            else:
                forward = direct_grad.forward_for(module, param, self._backward)
            if forward is not None and param in binding.params and runs_stock_forward(module):
                binding.overrides.append(ForwardOverride(module, forward))

    def _low_precision_forward(self, binding: "ParamBinding", module: Any, param: ParamState, input: Any) -> Any:
        assert self._precision is not None
        weight, bias = module.weight, module.bias
        applies = weight is param.sharded and param.flat.is_autocast_only and self._precision.applies(param.flat)
        if applies and not compat.in_function_transform():
            view = self._unshard_param(param)
            binding.views[view.storage_id] = view
            is_direct = param in self._direct
            if (
                is_direct
                and (result := direct_grad.linear(input, view.tensor, bias, param, self._backward)) is not None
            ):
                return result
            weight = binding.tensor_for_one_use(view, () if is_direct else self._indirect)
        return (compat.conv_forward_of(module) or F.linear)(input, weight, bias)


class ParamBinding:
    """For one call, replaces the sharded parameters in a layer's modules with full tensors that view the buffer."""

    def __init__(self, registrations: Registrations, weights: WeightBuffers, backward: BackwardHooks) -> None:
        self._registrations, self._weights, self._backward = registrations, weights, backward
        # An enclosing call may have bound some already, and `torch.func.functional_call` puts in tensors of its own.
        self.params = [param for param, ((table, key), *_) in registrations.items() if table.get(key) is param.sharded]
        self.views: dict[int, ParamView] = {}  # by storage
        self.overrides: list[ForwardOverride] = []
        self._bound: list[tuple[ParamView, torch.Tensor]] = []
        self._unused: dict[ParamView, torch.Tensor] | None = None  # See `tensor_for_one_use`.
        for param in self.params:
            param.active_calls += 1

    def bind(self, params: list[ParamState], cls: type) -> None:
        views = [self._weights.view_of(param) for param in params]
        for view, tensor in zip(views, self.make_tensors(views, cls), strict=True):
            self._bound.append((view, tensor))
            view.param.bound_memory = view.tensor
            for table, key in self._registrations[view.param]:
                if table.get(key) is view.param.sharded:
                    table[key] = tensor

    def tensor_for_one_use(self, view: ParamView, others: Sequence[ParamState]) -> torch.Tensor:
        """Each use of a low-precision weight gets a tensor of its own, so that their gradients are summed in fp32. The
        first uses of `others` share one autograd node with this one."""
        if self._unused is None and others:
            views = [self._weights.view_of(p) for p in others if p.flat is view.param.flat and p.active_calls]
            self._unused = dict(zip(views, self.make_tensors(views, torch.Tensor), strict=True))
        tensor = self._unused.pop(view, None) if self._unused else None
        if tensor is None or tensor.requires_grad != view.param.sharded.requires_grad:
            return self.make_tensors([view], torch.Tensor)[0]
        return tensor

    def make_tensors(self, views: list[ParamView], cls: type) -> list[torch.Tensor]:
        """Return a new tensor on each view, whose gradient goes to the view's parameter."""
        tensors = [view.new_tensor(cls) for view in views]
        nodes: list[tuple[list[ParamState], list[torch.Tensor]]] = [([], [])]
        for view, tensor in zip(views, tensors, strict=True):
            param, sharded = view.param, view.param.sharded
            self.views[view.storage_id] = view
            if not sharded.requires_grad:
                continue
            if compat.gradient_hooks(sharded):  # It must not fire if the call leaves its parameter unused.
                nodes.append(([param], [tensor]))
            else:
                nodes[0][0].append(param)
                nodes[0][1].append(tensor)
        if (nodes := [node for node in nodes if node[0]]) and not torch.is_inference_mode_enabled():
            with torch.enable_grad():  # Even under no_grad, because the layer may enable gradients itself.
                for params, unsharded in nodes:
                    PostBackwardFunction.apply(self._backward, params, unsharded, *[param.sharded for param in params])
        return tensors

    def unbind(self) -> list[ParamView]:
        """Put the sharded parameters back, and copy what the call wrote to their shards. Return the views it used."""
        while self.overrides:
            self.overrides.pop().remove()
        for param in self.params:
            param.active_calls -= 1
            param.bound_memory = None
        for view, tensor in self._bound:
            for table, key in self._registrations[view.param]:
                if table.get(key) is tensor:
                    table[key] = view.param.sharded
            if storage_id(tensor) != view.storage_id:  # The module assigned to `.data`.
                view.param.data_assignments += 1
                view.overwrite(tensor.detach())
            view.write_back(force=type(tensor) is UnshardedParam and bool(tensor.aliases))
        # The graph holds `self.views` through its saved-tensor hooks, and must not keep the buffers alive.
        views = list(self.views.values())
        self.views.clear()
        self._bound.clear()
        self._unused = None
        return views


class ForwardOverride:
    """Replaces a module's `forward` until it is removed. If the model keeps, wraps or copies it, it behaves like the
    module's own `forward` after that."""

    __slots__ = ("_forward", "_module", "_previous")

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._module, self._previous = module, vars(module).get("forward")
        self._forward: Callable[..., Any] | None = forward
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._forward or self._previous or partial(type(self._module).forward, self._module))(*args, **kwargs)

    def __reduce__(self) -> Any:
        return partial, (self._previous,) if self._previous else (type(self._module).forward, self._module)

    def remove(self) -> None:
        self._forward = None
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._previous is not None:
                vars(self._module)["forward"] = self._previous


class _SavedParam:
    """The placeholder that autograd saves for a view of a parameter."""

    __slots__ = ("assignments", "changes", "dtype", "layout", "param", "shard", "version")

    def __init__(self, param: ParamState, view: torch.Tensor) -> None:
        self.param, self.version, self.changes = param, version(param.sharded), param.flat.changes
        # One of these changes whenever the parameter's `.data` is assigned, outside a call or inside.
        self.shard, self.assignments = weakref.ref(param.sharded.local_shard), param.data_assignments
        self.dtype, self.layout = view.dtype, (view.shape, view.stride(), view.storage_offset())


class SavedTensorHooks(compat.PassingPackHook):
    """The saved-tensor hooks of one call. Activations go on to the enclosing hooks, such as the user's offloading."""

    def __init__(
        self,
        views: dict[int, ParamView],
        unshard: Callable[[ParamState], ParamView],
        observe: Observer | None,
        differences: Differences,
    ) -> None:
        super().__init__()
        self._views, self._unshard, self._observe, self._differences = views, unshard, observe, differences

    def __call__(self, tensor: torch.Tensor) -> Any:
        try:
            view = self._views.get(storage_id(tensor))
        except RuntimeError:  # Sparse tensors have no storage.
            view = None
        # Any other view of the buffer is saved as it is, and so keeps its memory: Note [Reusing the weight buffers].
        if view is not None and tensor.dtype == view.tensor.dtype and not (tensor.is_conj() or tensor.is_neg()):
            return _SavedParam(view.param, tensor)
        if self._observe is not None:
            self._observe(tensor)
        if self.enclosing is not None:
            return self.enclosing[0](tensor)
        return tensor.detach(), version(tensor)

    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is _SavedParam:
            return self._unpack_param(packed)
        if self.enclosing is not None:
            return self.enclosing[1](packed)
        tensor, saved_version = packed
        if version(tensor) != saved_version:  # Autograd leaves this check to whoever installs hooks.
            raise modified_error(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
        return tensor

    def _unpack_param(self, saved: _SavedParam) -> torch.Tensor:
        if version(saved.param.sharded) != saved.version:
            raise modified_error(saved.param.name)
        full = self._unshard(saved.param).tensor
        if saved.shard() is not saved.param.sharded.local_shard or saved.assignments != saved.param.data_assignments:
            raise RuntimeError(
                f"{saved.param.name}.data was replaced between the forward and the backward pass, and the old values "
                f"are gone. Replace it after backward. {SEE_COMPATIBILITY}"
            )
        if saved.param.flat.changes != saved.changes and saved.dtype != saved.param.sharded.dtype:
            self._differences.warn_once(CHANGED_BEFORE_BACKWARD, saved.param.name)
        # Under create_graph a new graph saves the result, without these hooks, so it gets a copy.
        if full.dtype != saved.dtype or torch.is_grad_enabled():
            full = full.to(saved.dtype, copy=True)
        return full.as_strided(*saved.layout)


def _unshard_param(hooks: BackwardHooks, scheduler: Scheduler, weights: WeightBuffers, param: ParamState) -> ParamView:
    scheduler.unshard(param.flat.unit, hooks.track_backward_pass())
    return weights.view_of(param)


def modified_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}"
    )
