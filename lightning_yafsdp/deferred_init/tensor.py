"""The tensor subclass that records ops instead of holding values. See Note [Deferred init].

A deferred tensor reports the device that was asked for, not meta, because `nn.init`, transformers and peft all skip
their initialization on meta. It supports everything that a real tensor does. An op that cannot be recorded runs at
once on replayed values. If that op writes to the tensor, the tensor is materialized: it gets real memory for good.
"""

import copy
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import nn

from lightning_yafsdp._torch_compat import IS_PARAMETER, make_wrapper, no_torch_function, swap_contents
from lightning_yafsdp.deferred_init.graph import Geometry, InitGraph, WriteLog
from lightning_yafsdp.tensor.sharded import ShardedTensor, user_attributes

_META = torch.device("meta")


@dataclass(eq=False, slots=True)
class DeferredStorage:
    """What a deferred tensor shares with its views: a log of writes or, once it is materialized, real memory."""

    content: WriteLog | torch.UntypedStorage


class DeferredTensor(torch.Tensor):
    """A tensor that has an init graph in place of its values, until it is materialized."""

    backing: DeferredStorage
    _device: torch.device

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, backing: DeferredStorage, view: Geometry, device: torch.device) -> "DeferredTensor":
        # The wrapper is a meta tensor. Otherwise torch would let `real.data = deferred` adopt a null pointer.
        tensor = make_wrapper(
            cls, view.shape, view.stride, view.offset, dtype=view.dtype, device=_META, dispatch_device=True
        )
        tensor.backing, tensor._device = backing, device
        return tensor

    @classmethod
    def from_graph(cls, graph: InitGraph, device: torch.device) -> "DeferredTensor":
        assert graph.count == len(graph.log.ops)
        return cls(DeferredStorage(graph.log), graph.geometry, device)

    @classmethod
    def from_real(cls, tensor: torch.Tensor) -> "DeferredTensor":
        """Return a tensor that is already materialized, and shares the memory of the given one."""
        return cls(DeferredStorage(tensor.untyped_storage()), Geometry.of(tensor), tensor.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0]._device
        from lightning_yafsdp.deferred_init.recording import OpCall  # That module imports this one.

        return OpCall(func, args, kwargs or {}, in_empty_init=False).dispatch()

    def init_graph(self) -> InitGraph | None:
        """Return the graph of the current value, or None if the tensor is materialized."""
        content = self.backing.content
        return InitGraph(content, len(content.ops), Geometry.of(self)) if isinstance(content, WriteLog) else None

    def value(self) -> torch.Tensor:
        """Return a plain tensor for reading only. This tensor stays deferred if it is."""
        graph = self.init_graph()
        return graph.replay().to(self.device) if graph else self.materialize()

    def materialize(self) -> torch.Tensor:
        """Give this tensor and its views real memory from now on, and return a plain tensor that shares it."""
        if graph := self.init_graph():
            self.backing.content = graph.replay().untyped_storage().to(device=self.device)
        assert isinstance(self.backing.content, torch.UntypedStorage)
        return Geometry.of(self).view_in(self.backing.content)

    def assign(self, graph: InitGraph) -> None:
        """Overwrite the tensor with the value of a graph that nothing else uses."""
        old = self.init_graph()
        if old and old.geometry == graph.geometry and old.geometry.covers(old.log.nbytes):
            self.backing.content = graph.log
        else:
            self.detach().copy_(DeferredTensor.from_graph(graph, self.device))

    # The methods below reach a tensor's memory without passing through the dispatcher.

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, DeferredTensor):
            tensor = DeferredTensor.from_real(tensor)
        torch.Tensor.data.__set__(self, tensor)  # type: ignore[attr-defined]
        self.backing, self._device = tensor.backing, tensor._device

    def tolist(self) -> Any:
        return self.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().numpy(force=force)

    def data_ptr(self) -> int:
        return self.materialize().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.materialize().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.materialize().__dlpack__(*args, **kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if self.init_graph():
            return f"DeferredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"
        return repr(self.materialize())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _with_metadata(self.detach().clone(), *copy.deepcopy(_metadata_of(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A pickled module must stay small, but a saved state_dict must open without this package.
        if isinstance(self, nn.Parameter):
            return _reduce_without_replay(self)
        return copy_param_metadata(self.value(), like=self).__reduce_ex__(protocol)


def init_graph_of(value: Any) -> InitGraph | None:
    """Return None for anything but a deferred tensor that is not yet materialized."""
    return value.init_graph() if isinstance(value, DeferredTensor) else None


def copy_param_metadata(tensor: torch.Tensor, *, like: torch.Tensor) -> torch.Tensor:
    """Make a tensor a parameter if the other is one, with the other's `requires_grad` and attributes."""
    return _with_metadata(tensor, *_metadata_of(like))


def replace_in_place(old: torch.Tensor, new: torch.Tensor) -> None:
    """Give the old tensor object the new one's class and values, so that ties and lists of parameters stay valid."""
    new, attributes = copy_param_metadata(new, like=old), vars(old)
    swap_contents(old, new, vars(new))
    new.__dict__ = attributes  # It now holds the old contents, which a view may still refer to.


def _metadata_of(tensor: torch.Tensor) -> tuple[bool, bool, dict[str, Any]]:
    """Return the arguments of `_with_metadata` that describe this tensor."""
    internal = ("backing", "_device", IS_PARAMETER) if isinstance(tensor, DeferredTensor) else ()
    attributes = user_attributes(tensor) if isinstance(tensor, ShardedTensor) else vars(tensor)
    kept = {name: value for name, value in attributes.items() if name not in internal}
    return isinstance(tensor, nn.Parameter), tensor.requires_grad, kept


def _with_metadata(tensor: torch.Tensor, is_param: bool, requires_grad: bool, attrs: dict[str, Any]) -> torch.Tensor:
    tensor = nn.Parameter(tensor, requires_grad) if is_param else tensor.requires_grad_(requires_grad)
    vars(tensor).update(attrs)
    return tensor


def _reduce_without_replay(tensor: DeferredTensor) -> Any:
    """Pickle the tensor's init graph, or its memory if it is materialized."""
    if tensor.init_graph():
        return _unpickle, (tensor.backing, Geometry.of(tensor), tensor.device, *_metadata_of(tensor))
    return _with_metadata, (tensor.materialize(), *_metadata_of(tensor))


def _unpickle(backing: DeferredStorage, view: Geometry, device: torch.device, *metadata: Any) -> torch.Tensor:
    return _with_metadata(DeferredTensor(backing, view, device), *metadata)


# Tensors go to spawned ranks as shared memory, and that of a replayed value would be freed before they open it.
ForkingPickler.register(DeferredTensor, _reduce_without_replay)
