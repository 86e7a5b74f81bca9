"""The experts that one rank holds: their forward on the rows that the ranks have sent, and its backward."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_yafsdp._torch_compat import storage_id, version
from lightning_yafsdp.engine.activation_checkpoint import Observer
from lightning_yafsdp.engine.expert_modules import ExpertModule
from lightning_yafsdp.engine.forward import modified_error
from lightning_yafsdp.engine.state import ParamState
from lightning_yafsdp.plan.layout import CAST_DTYPES

_DTYPES = (None, *CAST_DTYPES)


class CallSettings(NamedTuple):
    """What a rank must know to run its experts as the rank with the tokens would."""

    dtype: torch.dtype  # of the tokens
    autocast: torch.dtype | None
    trained: int  # a bit for each parameter that gets a gradient

    def tag(self) -> int:
        """The same as one positive number, which travels with the token counts."""
        return (self.trained * len(_DTYPES) + _DTYPES.index(self.autocast)) * len(_DTYPES) + _DTYPES.index(self.dtype)

    @classmethod
    def from_tag(cls, tag: int) -> "CallSettings":
        rest, dtype = divmod(tag, len(_DTYPES))
        trained, autocast = divmod(rest, len(_DTYPES))
        return cls(CAST_DTYPES[dtype - 1], _DTYPES[autocast], trained)

    def trains(self, position: int) -> bool:
        return bool(self.trained >> position & 1)

    def autocasting(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, self.autocast, enabled=self.autocast is not None)


@dataclass(frozen=True, slots=True)
class LocalGraph:
    """The autograd graph of one run of the local experts. It holds only what their backward has saved."""

    output: GradientEdge
    rows: GradientEdge
    weights: dict[ParamState, GradientEdge]

    def differentiate(self, grad: torch.Tensor) -> tuple[torch.Tensor, dict[ParamState, torch.Tensor]]:
        """Return the gradients of the rows, and of the weights that were used."""
        inputs = [self.rows, *self.weights.values()]
        of_rows, *of_weights = torch.autograd.grad([self.output], inputs, [grad], allow_unused=True)
        used = {param: each for param, each in zip(self.weights, of_weights, strict=True) if each is not None}
        return torch.zeros_like(grad) if of_rows is None else of_rows, used


class LocalExperts:
    """Runs a module on this rank's shards of its parameters, which are whole experts."""

    def __init__(self, source: ExpertModule, params: Sequence[ParamState], device: torch.device) -> None:
        self.source, self.params, self._device = source, params, device
        self.count = params[0].slot.shape[0]  # on all ranks

    def run(self, rows: torch.Tensor, experts: torch.Tensor, settings: CallSettings) -> torch.Tensor:
        if not len(rows):
            return rows
        with settings.autocasting(self._device):
            return self.source.run([_local_weight(param, self._device) for param in self.params], rows, experts)

    def run_with_graph(
        self, rows: torch.Tensor, experts: torch.Tensor, settings: CallSettings, observe: Observer | None
    ) -> tuple[torch.Tensor, LocalGraph | None]:
        if not len(rows):
            return rows, None
        weights = {param: _local_weight(param, self._device) for param in self.params}
        trained = [param for position, param in enumerate(self.params) if settings.trains(position)]
        hooks = _SavedTensorHooks(weights, self._device, observe)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack):
            anchor = torch.empty(0, device=self._device, requires_grad=True)
            _Inputs.apply(anchor, [rows := rows.detach(), *(weights[param] for param in trained)])
            edges = get_gradient_edge(rows), {param: get_gradient_edge(weights[param]) for param in trained}
            with settings.autocasting(self._device):
                output = self.source.run(list(weights.values()), rows, experts)
            if not output.requires_grad:
                return output, None
            # The edge of a view owns the graph behind it, whichever kind of node made the output.
            return output.detach(), LocalGraph(get_gradient_edge(output.view_as(output)), *edges)


def _local_weight(param: ParamState, device: torch.device) -> torch.Tensor:
    """A view of the shard, or a copy if that is offloaded or has another dtype than `param_dtype`."""
    stacked = param.flat.shard.view(-1, *param.slot.shape[1:])
    return stacked.to(device, non_blocking=True).to(param.flat.gather_dtype).detach()


class _Inputs(torch.autograd.Function):
    """Makes tensors require a gradient without making them leaves, which the graph would keep alive. They come in a
    list, so that autograd attaches this node to them and does not make new ones."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return None, None


class _SavedTensorHooks:
    """Saves a placeholder for a copy of a weight, which backward makes again. The enclosing hooks see nothing, because
    the number of rows depends on the other ranks, and may be another in a recomputation."""

    def __init__(self, weights: dict[ParamState, torch.Tensor], device: torch.device, observe: Observer | None) -> None:
        self._device, self._observe = device, observe
        self._params = {storage_id(weight): param for param, weight in weights.items()}
        self._shards = {storage_id(param.flat.shard) for param in weights}
        self._unpacked: dict[ParamState, torch.Tensor] = {}

    def pack(self, tensor: torch.Tensor) -> Any:
        storage = storage_id(tensor) if tensor.layout == torch.strided else None
        if storage in self._shards:  # The exchange checks the versions of the parameters.
            return tensor.detach(), None
        if storage is not None and (param := self._params.get(storage)) and tensor.dtype == param.flat.gather_dtype:
            return param, (tensor.shape, tensor.stride(), tensor.storage_offset())
        if self._observe is not None:
            self._observe(tensor)
        return tensor.detach(), version(tensor)

    def unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed[0], torch.Tensor):
            tensor, saved_version = packed
            if saved_version not in (None, version(tensor)):  # Autograd leaves this check to whoever installs hooks.
                raise modified_error(f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}")
            return tensor
        param, layout = packed
        if param not in self._unpacked:
            self._unpacked[param] = _local_weight(param, self._device)
        return self._unpacked[param].as_strided(*layout)
