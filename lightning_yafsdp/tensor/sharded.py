"""The tensor subclass, and those of its methods that never reach the dispatcher. dispatch.py runs its ops."""

import copy
import warnings
from typing import Any

import torch
from torch import nn

from lightning_yafsdp._torch_compat import IS_PARAMETER, forbid_data_pointer, make_wrapper, no_torch_function
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.tensor.local_shard import Caller, LocalShard

OWN_ATTRIBUTES = ("local_shard", "is_alias", "is_view", "is_host_copy", IS_PARAMETER)


class ShardedTensor(torch.Tensor):
    """A tensor that has the full shape, and holds only this rank's local shard.

    It is a wrapper without memory of its own. Its sizes, strides and offset say where it lies in the full tensor of its
    local shard, so a view needs no communication.
    """

    local_shard: LocalShard
    is_alias = False  # It was made from another tensor with the same local shard, as by `detach` or a view.
    is_view = False  # False if it has exactly the elements of the full tensor, in the same order.
    is_host_copy = False  # It came from `.cpu()` on a CPU rank, and stands for what would be a full copy on a GPU.

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, shard: LocalShard, shape: torch.Size, view: torch.Tensor | None = None) -> "ShardedTensor":
        local = shard.memory
        if view is None:
            self = make_wrapper(cls, shape, dtype=local.dtype, device=shard.device)
        else:
            self = make_wrapper(cls, shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=shard.device)
            self.is_view = not (view.is_contiguous() and view.numel() == shard.span.numel and view.dtype == local.dtype)
        self.local_shard = shard
        forbid_data_pointer(self)
        return self

    def __init__(self, *_: Any) -> None:  # `torch.Tensor(sharded)` calls it too.
        pass

    @staticmethod
    def like(other: "ShardedTensor", local: torch.Tensor) -> "ShardedTensor":
        """Return a tensor of the same shape and sharding, with `local` as this rank's shard."""
        return ShardedTensor(other.local_shard.like(local), other.shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch.dispatch(func, args, kwargs or {})

    def unsharded(self, reader: str = "a copy") -> torch.Tensor:
        """All-gather a plain copy of the full tensor."""
        return self.view_in(dispatch.all_gather(self.local_shard, reader))

    def view_in(self, flat: torch.Tensor) -> torch.Tensor:
        """Return this tensor as a view of `flat`, the flattened full tensor of its local shard."""
        return flat.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def alias(self, view: torch.Tensor) -> "ShardedTensor":
        """Return another tensor on the same local shard, with the sizes, strides and offset of `view`."""
        if self.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(self.is_inference()):  # A view must be an inference tensor if its base is one.
                return self.alias(view)
        alias = ShardedTensor(self.local_shard, view.shape, view)
        alias.is_alias = True
        if self.is_host_copy:
            alias.is_host_copy = True
        return alias

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._as_host_copy(torch.Tensor.cpu(self, *args, **kwargs))

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = _own_copy(torch.Tensor.to(self, *args, **kwargs))  # `super()` could be a quantized weight's class.
        device = kwargs.get("device", args[0] if args else None)
        if self.is_cpu and isinstance(device, str):
            return self._as_host_copy(result)
        # This is usually `.to(self.device)`, which makes no copy on a GPU either.
        if self.is_cpu and isinstance(device, torch.device) and not self.requires_grad:
            return self._as_host_copy(result, may_copy=False)
        return result

    def type(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return _own_copy(super().type(*args, **kwargs))

    def type_as(self, other: torch.Tensor) -> torch.Tensor:
        return _own_copy(super().type_as(other))

    def bfloat16(self, **kwargs: Any) -> torch.Tensor:
        return _own_copy(super().bfloat16(**kwargs))

    def half(self, **kwargs: Any) -> torch.Tensor:
        return _own_copy(super().half(**kwargs))

    def _as_host_copy(self, moved: torch.Tensor, *, may_copy: bool = True) -> torch.Tensor:
        """On a CPU rank nothing is moved. A temporary is copied in full all the same, as on a GPU. For any other
        tensor the result is an alias, as under DDP, whose copies are then made in full."""
        communicator = self.local_shard.context.communicator
        if moved is not self or not communicator.in_run:
            return moved
        alias: Any = torch.ops.aten.alias(self)
        alias.is_host_copy = True
        return alias.clone() if may_copy and not communicator.is_addressable(self.local_shard) else alias

    @property
    def data(self) -> "ShardedTensor":
        return self.alias(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        shard = self.local_shard
        is_compatible = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
        source = value.local_shard if isinstance(value, ShardedTensor) else None
        if source is shard and is_compatible and value.stride() == self.stride():
            return
        if isinstance(value, ShardedTensor) and not value.is_view and not shard.context.communicator.in_run:
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.local_shard, value.local_shard.is_parameter = value.local_shard, shard.is_parameter
            return
        if not is_compatible or self.is_view:
            raise RuntimeError(
                f"{shard.origin} is sharded, so its shape, dtype and device cannot change during a run. "
                f"Make the change before the run, or in `configure_model`. {SEE_COMPATIBILITY}"
            )
        if self.is_alias and shard.context.communicator.in_run and not shard.context.communicator.is_parameter(self):
            # The original keeps its memory and values, unless this alias may be the one that a quantized weight holds.
            if not (shard.is_parameter and shard.origin in shard.context.quantized_parts):
                self.local_shard = shard.like(shard.load().clone())
            self.data.copy_(value.detach())
            return
        if source is not None and source.is_parameter and shard.is_parameter:
            warnings.warn(
                f"YaFSDP differs from DDP: Assigning to `.data` copies {source.origin} into {shard.origin}: sharded "
                "parameters cannot share memory. To tie them, use one Parameter in both modules. To copy, use `copy_`.",
                stacklevel=2,
            )
        # This tensor's memory must stay in the flat parameter's shard. So its aliases get a copy of the old values.
        own = self.local_shard = shard.like(shard.memory, shard.device)
        own.is_parameter, own.provenance = shard.is_parameter, shard.provenance
        shard.memory, shard.is_parameter = shard.tensor.clone(), False
        self.data.copy_(value.detach())
        if self.local_shard.is_parameter:
            shard.context.communicator.note_assignment(shard, value)

    def tolist(self) -> Any:
        return self.unsharded("tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.unsharded("numpy").requires_grad_(self.requires_grad).numpy(force=force)
        if not (force or self.is_host_copy):
            array.flags.writeable = False  # A write would be meant for the tensor, and be lost in this copy.
        return array

    def data_ptr(self) -> int:
        return self._snapshot().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._snapshot().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._snapshot().__dlpack__(*args, **kwargs)

    def _snapshot(self) -> torch.Tensor:
        """A full copy for readers of raw memory, such as safetensors. A write, a step or a collective ends it."""
        context = self.local_shard.context
        if context.communicator.caller is Caller.UPDATE:
            raise RuntimeError(
                f"The optimizer asks for a raw pointer to {self.local_shard.origin}, of which this rank holds "
                "only a shard. Use an optimizer written in torch operators, such as torch.optim.AdamW(fused=True). "
                f"{SEE_COMPATIBILITY}"
            )
        if self.local_shard not in context.snapshots:
            context.snapshots[self.local_shard] = dispatch.all_gather(self.local_shard, "a read of its memory")
        return self.view_in(context.snapshots[self.local_shard])

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if self.local_shard.context.is_loading_state and not self.local_shard.is_parameter:
            return self
        result = memo[id(self)] = self._as_plain(self.unsharded("deepcopy"))
        if isinstance(result, nn.Parameter):
            result.__class__ = getattr(self, "original_class", nn.Parameter)
        vars(result).update(copy.deepcopy(user_attributes(self), memo))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Move it to the CPU, because torch.save holds all tensors until it writes.
        plain = self._as_plain(self.unsharded("pickling").cpu())
        vars(plain).update(user_attributes(self))
        return plain.__reduce_ex__(protocol)

    def _as_plain(self, full: torch.Tensor) -> torch.Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(full, self.requires_grad)
        return full.requires_grad_(self.requires_grad)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        # This must not communicate, because debuggers and error messages call it on one rank, at any time.
        origin, held = self.local_shard.origin, self.local_shard.held
        return f"ShardedTensor({origin}, shape={tuple(self.shape)}, {self.dtype}, held={held.start}:{held.stop})"


def _own_copy(cast: Any) -> Any:
    """The user may write to a cast. See Note [Losses that read the head's weight]."""
    return cast.clone() if getattr(cast, "views_buffer", False) else cast


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the attributes that the user or a library has set on the tensor."""
    return {key: value for key, value in vars(tensor).items() if key not in OWN_ATTRIBUTES}


from lightning_yafsdp.tensor import dispatch  # noqa: E402  (the two modules import each other)
