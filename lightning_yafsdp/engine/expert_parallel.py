"""`expert_parallel`: each rank keeps its experts, and the tokens travel.

Note [Expert parallelism]
Each stacked parameter of an experts module is a flat parameter without padding, so a rank's shard is whole experts. The
module's `forward` is replaced by an *exchange*: dispatch the rows, run the local experts, and send the results back.
Backward is an exchange too. A local gradient then covers the tokens of the whole shard group, so it takes the place of
the reduce-scatter's sum. Exchanges are ops of the schedule, so a rank without a call of its own takes part with no
tokens.

The graph of the local experts depends on every rank's tokens, so it is no part of the model's graph. It is only a
cache. It lives as long as a *handle*, a tensor that the model's graph saves, so activation checkpointing drops it and
makes it again like any activation. Backward uses it if all ranks are at the backward of the same exchange. Otherwise
the ranks that have a gradient send their tokens again, and the experts are recomputed.

Some uses need this rank's own gradient of all experts, such as `autograd.grad` and hooks on the parameters. Those
all-gather the experts for that one backward.
"""

import inspect
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.routing import NO_TOKENS, TokenDispatcher, make_dispatchers
from lightning_yafsdp.engine.activation_checkpoint import Observer
from lightning_yafsdp.engine.backward import BackwardHooks
from lightning_yafsdp.engine.expert_modules import ExpertModule, weighted_sum
from lightning_yafsdp.engine.forward import modified_error
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.local_experts import CallSettings, LocalExperts, LocalGraph
from lightning_yafsdp.engine.overrides import ForwardOverride
from lightning_yafsdp.engine.remote_ops import Address, GatherTensor
from lightning_yafsdp.engine.scheduler import Scheduler
from lightning_yafsdp.engine.slow_path_warnings import EXPERTS_GATHERED, SlowPathWarnings
from lightning_yafsdp.engine.state import ParamState, ShardedModelState
from lightning_yafsdp.plan.prefetch import EXPERTS_BACKWARD, EXPERTS_FORWARD, Op

_Graphs = list[tuple[TokenDispatcher, LocalGraph | None]]


@dataclass(eq=False, slots=True)
class _Call:
    """This rank's own part in an exchange."""

    op: Op
    tokens: torch.Tensor
    index: torch.Tensor  # the experts of each token
    settings: CallSettings
    keeps_graph: bool = False
    observe: Observer | None = None
    grad: torch.Tensor | None = None  # of the forward's result
    exchange: int = 0  # the number of the forward exchange that made `graphs`, if there are any
    graphs: _Graphs | None = None
    result: torch.Tensor | None = None  # a row for each pair of a token and an expert


class ExpertParallel:
    """Runs the calls of all modules whose experts stay on their ranks. See Note [Expert parallelism]."""

    def __init__(
        self,
        modules: Sequence[ExpertModule],
        state: ShardedModelState,
        grads: GradBuffers,
        scheduler: Scheduler,
        backward: BackwardHooks,
        comm: CommContext,
        warnings: SlowPathWarnings,
    ) -> None:
        self._grads, self._scheduler, self._backward, self._comm = grads, scheduler, backward, comm
        self._running, self._warnings = state.running_layers, warnings
        self._layers = [
            LocalExperts(each, [state.by_tensor[param] for param in each.module.parameters()], comm.device)
            for each in modules
        ]
        self._overrides = [ForwardOverride(each.module) for each in modules]
        for index, override in enumerate(self._overrides):
            override.install(partial(self._on_call, index))
        self._waiting: _Call | None = None
        self._exchanges = 0  # All ranks run every exchange, so this count is the same on all.
        self._cache: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, _Graphs]] = weakref.WeakKeyDictionary()
        scheduler.register_exchanges(self._run_exchange)

    def close(self) -> None:
        for override in self._overrides:
            override.remove()
        for held in (self._overrides, self._layers, self._cache):
            held.clear()

    # This rank's own calls

    def _on_call(self, layer_index: int, *args: Any, **kwargs: Any) -> Any:
        source, params = self._layers[layer_index].source, self._layers[layer_index].params
        table = compat.parameter_table(source.module)
        has_own_weights = all(table.get(key) is param.sharded for key, param in zip(source.keys, params, strict=True))
        arguments = inspect.signature(source.forward).bind(*args, **kwargs).arguments if kwargs else None
        inputs = args if arguments is None else tuple(arguments.values())
        if not (has_own_weights and _fit_interface(inputs, source.width)) or compat.in_function_transform():
            return source.forward(*args, **kwargs)  # The sharded parameters work there, on the slow path.
        tokens, index, routing_weights = inputs
        return weighted_sum(compat.call_under(None, self._forward, (layer_index, tokens, index), {}), routing_weights)

    def _forward(self, layer_index: int, tokens: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        params, device = [param.sharded for param in self._layers[layer_index].params], tokens.device.type
        trained = sum(param.requires_grad << position for position, param in enumerate(params))
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        settings = CallSettings(tokens.dtype, autocast, trained if torch.is_grad_enabled() else 0)
        call = _Call((EXPERTS_FORWARD, layer_index), tokens, index, settings)
        if not (torch.is_grad_enabled() and (trained or tokens.requires_grad)):
            return self._request_exchange(call)
        if self._running and compat.PassingPackHook.is_innermost():
            call.observe = self._running[-1].observer()
        return _Exchange.apply(self, call, tokens, *params)

    def forward_with_handle(self, call: _Call) -> tuple[torch.Tensor, torch.Tensor]:
        call.keeps_graph = True
        rows, handle = self._request_exchange(call), call.tokens.new_empty(1)
        self._cache[handle.untyped_storage()] = call.exchange, call.graphs or []
        return rows, handle

    def weight_versions(self, layer_index: int) -> list[tuple[int, int]]:
        """These change when a parameter is written to, or when its `.data` is assigned."""
        return [(compat.version(p.sharded), id(p.sharded.local_shard)) for p in self._layers[layer_index].params]

    def backward(self, call: _Call, handle: torch.Tensor, versions: list[tuple[int, int]]) -> Sequence[Any]:
        """Return the gradient of the tokens, and those of the parameters that autograd must see."""
        self._backward.track_backward_pass()
        layer = self._layers[call.op[1]]
        if versions != self.weight_versions(call.op[1]):
            raise modified_error(f"a weight of {layer.source.name}")
        call.exchange, call.graphs = self._cache.pop(handle.untyped_storage(), (0, None))
        trained = _trained(layer, call)
        if torch.is_grad_enabled() or not all(map(self._backward.may_bypass_autograd, trained)):
            call.graphs = None
            return self._backward_with_all_experts(layer, call)
        if trained:
            self._backward.expect_gradients()
        rows = self._request_exchange(call)
        return [rows.view(*call.index.shape, rows.shape[1]).sum(1), *[None] * len(layer.params)]

    def _request_exchange(self, call: _Call) -> torch.Tensor:
        phase = self._backward.track_backward_pass(self._layers[call.op[1]].source.name)
        self._waiting = call
        try:
            self._scheduler.exchange(call.op, phase, lambda: call.result is not None)
        finally:
            self._waiting = None
        assert call.result is not None
        return call.result

    def _backward_with_all_experts(self, layer: LocalExperts, call: _Call) -> list[torch.Tensor | None]:
        self._warnings.warn_once(EXPERTS_GATHERED, layer.source.name)
        weights = {param: self._gather(param) for param in layer.params}
        trained, index, creates_graph = _trained(layer, call), call.index.flatten(), torch.is_grad_enabled()
        with torch.enable_grad(), call.settings.autocasting(self._comm.device):
            tokens = call.tokens.view_as(call.tokens).requires_grad_()
            if trained:  # A second derivative reaches the sharded parameters through this node.
                self._backward.connect({param: weights[param] for param in trained})
                # Without the views, `autograd.grad` would go on to the sharded parameters, and run their hooks.
                weights |= {param: weights[param].view(param.slot.shape) for param in trained}
            rows = tokens.repeat_interleave(call.index.shape[1], 0)
            rows = layer.source.run(list(weights.values()), rows, index.clamp(max=layer.count - 1))
            rows = rows * (index < layer.count)[:, None]
        inputs, found = [tokens, *(weights[param] for param in trained)], [None] * (1 + len(trained))
        if rows.requires_grad:
            found = torch.autograd.grad(rows, inputs, call.grad, create_graph=creates_graph, allow_unused=True)  # type: ignore[assignment]
        return [found[0], *map(dict(zip(trained, found[1:], strict=True)).get, layer.params)]

    def _gather(self, param: ParamState) -> torch.Tensor:
        full = self._scheduler.run_remote(f"reading {param.name}", GatherTensor(Address(param.index, "param")))
        return full.view(param.slot.shape).to(self._comm.device, param.flat.gather_dtype).detach()

    # The exchanges, which every rank runs when the schedule comes to them

    def _run_exchange(self, op: Op, all_reduce: bool) -> None:
        kind, layer_index = op
        call = self._waiting
        if call is not None and (call.op != op or call.result is not None):
            call = None
        if kind == EXPERTS_FORWARD:
            self._exchange_forward(self._layers[layer_index], call)
        else:
            self._exchange_backward(self._layers[layer_index], call, all_reduce)

    def _exchange_forward(self, layer: LocalExperts, call: _Call | None) -> None:
        self._exchanges += 1
        graphs: _Graphs = []
        with self._serving():
            for dispatcher, rows, settings in self._dispatch(layer, call):
                if call is not None and call.keeps_graph:
                    rows, graph = layer.run_with_graph(rows, dispatcher.local_experts(), settings, call.observe)
                    graphs.append((dispatcher, graph))
                else:
                    rows = layer.run(rows, dispatcher.local_experts(), settings)
                rows = dispatcher.combine(rows)
                if call is not None and call.settings == settings:
                    call.result, call.exchange, call.graphs = rows, self._exchanges, graphs

    def _exchange_backward(self, layer: LocalExperts, call: _Call | None, all_reduce: bool) -> None:
        """The hosts negotiate, so unlike forward this does not wait for the device if the cached graphs can be used."""
        exchange, trained = (0, []) if call is None else (call.exchange, _trained(layer, call))
        # The maximum of -x gives the minimum of x. Both show whether all ranks have the graphs of one forward exchange.
        own = int(call is not None), exchange, -exchange, *(int(param in trained) for param in layer.params)
        label = f"in the backward pass of {layer.source.name}"
        is_needed, highest, negated_lowest, *is_trained = self._scheduler.all_reduce_on_hosts(label, own)
        if not is_needed:
            return
        if call is not None and highest != -negated_lowest:
            call.graphs = None
        sums: dict[ParamState, torch.Tensor] = {}
        with self._serving():
            for dispatcher, graph in (
                self._recompute(layer, call) if call is None or call.graphs is None else call.graphs
            ):
                of_weights = self._differentiate(layer, call, dispatcher, graph)
                sums |= {param: sums[param] + each if param in sums else each for param, each in of_weights.items()}
            for param, is_wanted in zip(layer.params, is_trained, strict=True):
                if is_wanted:
                    self._grads.add_expert_gradient(param, sums.get(param), all_reduce=all_reduce)

    def _recompute(
        self, layer: LocalExperts, call: _Call | None
    ) -> Iterator[tuple[TokenDispatcher, LocalGraph | None]]:
        for dispatcher, rows, settings in self._dispatch(layer, call):
            yield dispatcher, layer.run_with_graph(rows, dispatcher.local_experts(), settings, None)[1]

    def _differentiate(
        self, layer: LocalExperts, call: _Call | None, dispatcher: TokenDispatcher, graph: LocalGraph | None
    ) -> dict[ParamState, torch.Tensor]:
        """Bring the results' gradients to the experts, and the tokens' gradients back. Return those of the weights."""
        settings = CallSettings.from_tag(dispatcher.tag)
        own = call if call is not None and call.settings == settings else None
        grad = dispatcher.dispatch(self._no_rows(layer, settings) if own is None or own.grad is None else own.grad)
        self._grads.free_expert_gradients()
        grad, of_weights = (torch.zeros_like(grad), {}) if graph is None else graph.differentiate(grad)
        rows = dispatcher.combine(grad)
        if own is not None:
            own.result = rows
        return of_weights

    def _dispatch(
        self, layer: LocalExperts, call: _Call | None
    ) -> Iterator[tuple[TokenDispatcher, torch.Tensor, CallSettings]]:
        """Yield the rows for this rank's experts. Ranks whose settings differ take turns."""
        index, tag = (None, NO_TOKENS) if call is None else (call.index, call.settings.tag())
        for dispatcher in make_dispatchers(self._comm, layer.source.name, layer.count, index, tag):
            self._grads.free_expert_gradients()
            settings = CallSettings.from_tag(dispatcher.tag)
            if call is not None and dispatcher.tag == tag:
                yield dispatcher, dispatcher.dispatch(call.tokens, call.index.shape[1]), settings
            else:
                yield dispatcher, dispatcher.dispatch(self._no_rows(layer, settings)), settings

    def _no_rows(self, layer: LocalExperts, settings: CallSettings) -> torch.Tensor:
        return torch.empty(0, layer.source.width, dtype=settings.dtype, device=self._comm.device)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        """A rank can be anywhere in its own program when it runs an exchange, so its modes must not apply."""
        no_autocast = torch.autocast(self._comm.device.type, enabled=False)
        with self._comm.must_complete(), compat.with_autograd(), torch.no_grad(), no_autocast:
            yield


class _Exchange(torch.autograd.Function):
    """Computes a row for each pair of a token and an expert, on the ranks of the experts."""

    @staticmethod
    def forward(ctx: Any, experts: ExpertParallel, call: _Call, tokens: torch.Tensor, *params: torch.Tensor) -> Any:
        rows, handle = experts.forward_with_handle(call)
        ctx.experts, ctx.layer_index, ctx.settings = experts, call.op[1], call.settings
        ctx.versions = experts.weight_versions(ctx.layer_index)
        ctx.save_for_backward(tokens, call.index, handle)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        tokens, index, handle = ctx.saved_tensors
        call = _Call((EXPERTS_BACKWARD, ctx.layer_index), tokens, index, ctx.settings, grad=grad)
        return None, None, *ctx.experts.backward(call, handle, ctx.versions)


def _trained(layer: LocalExperts, call: _Call) -> list[ParamState]:
    """A parameter that was frozen after the forward pass gets no gradient."""
    return [p for position, p in enumerate(layer.params) if call.settings.trains(position) and p.sharded.requires_grad]


def _fit_interface(inputs: Sequence[Any], width: int) -> bool:
    if len(inputs) != 3 or not all(isinstance(each, torch.Tensor) and each.ndim == 2 for each in inputs):
        return False
    tokens, index, routing_weights = inputs
    return tokens.shape == (len(index), width) and index.shape == routing_weights.shape and tokens.is_floating_point()
