"""A layer's call: unshard its unit, bind the full parameters to its modules, run it, and unbind them.

Autograd must not keep the weights, because their buffer will hold another layer before backward. So during the call,
`SavedTensorHooks` replaces each saved view of a weight with a placeholder. Unpacking that unshards the unit again, so
backward needs no hook on the layer's outputs.

Forward hooks would not enclose the user's own hooks, nor allow recomputation. So `CallWrapper` in _torch_compat.py
takes over the module's whole call, in the same way as `Module.compile` does.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp._torch_compat import storage_id, version
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.engine import validation
from lightning_yafsdp.engine.activation_checkpoint import Observer, RecomputePolicy, call_with_recompute
from lightning_yafsdp.engine.backward import BackwardHooks
from lightning_yafsdp.engine.differences import CHANGED_BEFORE_BACKWARD, Differences
from lightning_yafsdp.engine.generation import NoGradPasses
from lightning_yafsdp.engine.mixed_precision import LowPrecisionGathers, cast_inputs
from lightning_yafsdp.engine.overrides import WeightOverride
from lightning_yafsdp.engine.quantized import QuantizedWeights
from lightning_yafsdp.engine.scheduler import Phase, Scheduler
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.engine.unsharded_param import UnshardedParam
from lightning_yafsdp.engine.weight_buffers import ParamView, WeightBuffers
from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.layout import Parts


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
        self._modules = layer.own_modules()
        self._quantized = QuantizedWeights(self._modules, parts)
        self._params = _LayerParams(self._modules, self._quantized, parts, state, weights, scheduler, backward)
        # Usually two: the root unit, for biases and norm weights, and then the layer's own.
        self._units = sorted({param.flat.unit for param in self._params.places}, key=lambda unit: unit.index)
        self._recurrent = [module for module in self._modules if isinstance(module, nn.RNNBase)]
        # Layers of one kind have the same class, and the same parameter names within it.
        names = tuple(param.name.removeprefix(layer.name) for param in self._params.places)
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
        binding = ParamBinding(self._params)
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
            binding.override_forwards()
        quantized = self._quantized.bound(binding.views, hooks=part is None) if self._quantized.table else nullcontext()
        if part is not None:  # Its first run saved through the checkpoint's hooks, and so must this one.
            with quantized:
                return part(*args, **kwargs)
        saved = SavedTensorHooks(binding.views, self._params.unshard, self.observer(), self._differences)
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


class _LayerParams:
    """What all calls of a layer need to bind its parameters."""

    def __init__(
        self,
        modules: list[nn.Module],
        quantized: QuantizedWeights,
        parts: Parts,
        state: ShardedModelState,
        weights: WeightBuffers,
        scheduler: Scheduler,
        backward: BackwardHooks,
    ) -> None:
        self.weights, self.backward = weights, backward
        # The graph holds this. A method would make a cycle through the layer, which the garbage collector cannot see.
        self.unshard = partial(_unshard_param, backward, scheduler, weights)
        # Where modules hold each parameter: a module's table of parameters, and the key in it.
        self.places: dict[ParamState, list[tuple[dict[str, Any], str]]] = {}
        self.overrides: list[WeightOverride] = []
        for module in modules:
            table = compat.parameter_table(module)
            for key, tensor in table.items():
                param = None if tensor in parts else state.by_tensor.get(tensor)
                if param is not None and not param.flat.unit.holds_experts:
                    self.places.setdefault(param, []).append((table, key))
                    if WeightOverride.is_useful(module, key, param):
                        self.overrides.append(WeightOverride(module, param, backward))
        self.places |= {state.by_name[key]: [(quantized.table, key)] for key in quantized.table}
        self.first_places = [(param, *places[0]) for param, places in self.places.items()]
        # The overridden weights whose gradients autograd computes.
        self.indirect_weights = list(dict.fromkeys(each.param for each in self.overrides if not each.is_direct))


class ParamBinding:
    """For one call, replaces the sharded parameters in a layer's modules with full tensors that view the buffer."""

    def __init__(self, prepared: _LayerParams) -> None:
        self._prepared = prepared
        # An enclosing call may have bound some already, and `torch.func.functional_call` puts in tensors of its own.
        self.params = [param for param, table, key in prepared.first_places if table.get(key) is param.sharded]
        self.views: dict[int, ParamView] = {}  # by storage
        self._overrides: list[WeightOverride] = []
        self._bound: list[tuple[ParamView, torch.Tensor]] = []
        self._unused: dict[ParamView, torch.Tensor] | None = None  # See `tensor_for_one_use`.
        for param in self.params:
            param.active_calls += 1

    def bind(self, params: list[ParamState], cls: type) -> None:
        self._bound = self._make_tensors(params, cls)
        for view, tensor in self._bound:
            param = view.param
            param.bound_memory = view.tensor
            for table, key in self._prepared.places[param]:
                if table.get(key) is param.sharded:
                    table[key] = tensor

    def override_forwards(self) -> None:
        for override in self._prepared.overrides:
            if override.param in self.params and override.install_for(self):
                self._overrides.append(override)

    def unshard(self, param: ParamState) -> ParamView:
        view = self._prepared.unshard(param)
        self.views[view.storage_id] = view
        return view

    def tensor_for_one_use(self, view: ParamView, *, alone: bool) -> torch.Tensor:
        """Each use of a low-precision weight gets a tensor of its own, so that their gradients are summed in fp32.
        Unless `alone`, the first uses of the layer's `indirect_weights` share one autograd node."""
        if self._unused is None and not alone:
            params = [p for p in self._prepared.indirect_weights if p.flat is view.param.flat and p.active_calls]
            self._unused = dict(self._make_tensors(params, torch.Tensor))
        tensor = self._unused.pop(view, None) if self._unused else None
        if tensor is None or tensor.requires_grad != view.param.sharded.requires_grad:
            ((_, tensor),) = self._make_tensors([view.param], torch.Tensor)
        return tensor

    def _make_tensors(self, params: list[ParamState], cls: type) -> list[tuple[ParamView, torch.Tensor]]:
        """Return each parameter's view, and a new tensor on it whose gradient goes to the parameter."""
        made: list[tuple[ParamView, torch.Tensor]] = []
        together: dict[ParamState, torch.Tensor] = {}
        nodes, view_of = [together], self._prepared.weights.view_of
        for param in params:
            view = view_of(param)
            self.views[view.storage_id] = view
            made.append((view, tensor := view.new_tensor(cls)))
            if not param.sharded.requires_grad:
                continue
            if compat.gradient_hooks(param.sharded):  # It must not fire if the call leaves its parameter unused.
                nodes.append({param: tensor})
            else:
                together[param] = tensor
        for tensors in filter(None, nodes):
            self._prepared.backward.connect(tensors)
        return made

    def unbind(self) -> list[ParamView]:
        """Put the sharded parameters back, and copy what the call wrote to their shards. Return the views it used."""
        while self._overrides:
            self._overrides.pop().remove()
        for param in self.params:
            param.active_calls -= 1
            param.bound_memory = None
        for view, tensor in self._bound:
            for table, key in self._prepared.places[view.param]:
                if table.get(key) is tensor:
                    table[key] = view.param.sharded
            if storage_id(tensor) != view.storage_id:  # The module assigned to `.data`.
                view.param.data_assignments += 1
                view.overwrite(tensor.detach())
            has_aliases = type(tensor) is UnshardedParam and bool(tensor.aliases)
            if has_aliases or version(view.tensor) != view.version:
                view.write_back(force=has_aliases)
        # The graph holds `self.views` through its saved-tensor hooks, and must not keep the buffers alive.
        views = list(self.views.values())
        self.views.clear()
        self._bound.clear()
        self._unused = None
        return views


class _SavedParam:
    """The placeholder that autograd saves for a view of a parameter."""

    __slots__ = ("assignments", "changes", "dtype", "layout", "param", "version")

    def __init__(self, param: ParamState, tensor: torch.Tensor) -> None:
        self.param, self.version = param, version(param.sharded)
        self.changes, self.assignments = param.flat.changes, param.data_assignments
        self.dtype, self.layout = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())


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
        # A tuple for each tensor would make the garbage collector run more often, and most versions are 0.
        return (tensor.detach(), saved_version) if (saved_version := version(tensor)) else tensor.detach()

    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is _SavedParam:
            return self._unpack_param(packed)
        if self.enclosing is not None:
            return self.enclosing[1](packed)
        tensor, saved_version = packed if type(packed) is tuple else (packed, 0)
        if version(tensor) != saved_version:  # Autograd leaves this check to whoever installs hooks.
            raise modified_error(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
        return tensor

    def _unpack_param(self, saved: _SavedParam) -> torch.Tensor:
        param = saved.param
        if version(param.sharded) != saved.version:
            raise modified_error(param.name)
        full = self._unshard(param).tensor
        if saved.assignments != param.data_assignments:
            raise RuntimeError(
                f"{param.name}.data was replaced between the forward and the backward pass, and the old values "
                f"are gone. Replace it after backward. {SEE_COMPATIBILITY}"
            )
        if param.flat.changes != saved.changes and saved.dtype != param.sharded.dtype:
            self._differences.warn_once(CHANGED_BEFORE_BACKWARD, param.name)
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
