"""The tensor subclass, and its methods that never reach the dispatcher. Operators follow `rules`."""

import copy
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer
from torch.utils import _foreach_utils

from lightning_yafsdp.tensor.piece import Piece, Stage
from lightning_yafsdp.tensor.private import IS_PARAMETER, make_wrapper, no_torch_function

OWN_ATTRIBUTES = ("piece", "is_view", IS_PARAMETER)


class Sharded(torch.Tensor):
    """Looks like the whole tensor, and holds a range of it. It has no memory of its own: sizes, strides and offset say
    where it lies in the whole of its piece, which is all that a view needs."""

    piece: Piece
    is_view = False  # True unless it is all of its piece, in order

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, piece: Piece, shape: torch.Size, view: torch.Tensor | None = None) -> "Sharded":
        local = piece.local
        if view is None:
            self = make_wrapper(cls, shape, dtype=local.dtype, device=local.device)
        else:
            self = make_wrapper(cls, shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=local.device)
            self.is_view = not (view.is_contiguous() and view.numel() == piece.span.numel and view.dtype == local.dtype)
        self.piece = piece
        return self

    def __init__(self, *_: Any) -> None:  # `torch.Tensor(sharded)` calls it too.
        pass

    @staticmethod
    def like(other: "Sharded", local: torch.Tensor) -> "Sharded":
        """A tensor of the same shape, split the same way, with `local` as this rank's range."""
        return Sharded(other.piece.like(local), other.shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return rules.dispatch(func, args, kwargs or {})

    def whole(self) -> torch.Tensor:
        """A plain copy of the whole tensor."""
        return self.within(rules.gather(self.piece))

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        """This tensor as a view of the flat whole of its piece."""
        return flat.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def alias(self, view: torch.Tensor) -> "Sharded":
        """Another tensor on the same piece, laid out like `view`."""
        if self.is_inference() == torch.is_inference_mode_enabled():
            return Sharded(self.piece, view.shape, view)
        with torch.inference_mode(self.is_inference()):  # Autograd wants a view to be of its base's kind.
            return Sharded(self.piece, view.shape, view)

    @property
    def data(self) -> "Sharded":
        return self.alias(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        piece = self.piece
        same_kind = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
        if isinstance(value, Sharded) and value.piece is piece and same_kind and value.stride() == self.stride():
            return
        if isinstance(value, Sharded) and not value.is_view and not piece.context.peers.in_run:
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.piece, value.piece.is_parameter = value.piece, piece.is_parameter
            return
        if not same_kind or self.is_view:
            raise RuntimeError(
                f"{piece.origin} is sharded, so its shape, dtype and device cannot change during a run. "
                "Make the change before the run, or in `configure_model`."
            )
        if isinstance(value, Sharded) and value.piece.is_parameter and piece.is_parameter:
            warnings.warn(
                f"Assigning to `.data` copies {value.piece.origin} into {piece.origin}: sharded parameters cannot "
                "share memory. To tie them, use one Parameter in both modules. To copy, use `copy_`.",
                stacklevel=2,
            )
        # The range must stay in the shard. So tensors that aliased it move out, and keep the old values.
        self.piece = Piece(piece.local, piece.span, piece.context, piece.origin, piece.is_parameter)
        piece.local, piece.is_parameter = piece.local.clone(), False
        self.data.copy_(value.detach())

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.whole().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def data_ptr(self) -> int:
        return self._snapshot().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._snapshot().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._snapshot().__dlpack__(*args, **kwargs)

    def _snapshot(self) -> torch.Tensor:
        """A whole copy for code that reads raw memory, such as safetensors. It lasts until the next write or step."""
        context = self.piece.context
        if context.peers.stage is Stage.UPDATE:
            raise RuntimeError(
                f"The optimizer asks for a raw pointer to {self.piece.origin}, of which this rank holds only a range. "
                "Use an optimizer written in torch operators, such as torch.optim.AdamW(fused=True)."
            )
        if self.piece not in context.snapshots:
            context.snapshots[self.piece] = rules.gather(self.piece)
        return self.within(context.snapshots[self.piece])

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        result = memo[id(self)] = self._as_plain(self.whole())
        vars(result).update(copy.deepcopy(users_attributes(self), memo))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Off the device, as torch.save holds all tensors until it writes.
        plain = self._as_plain(self.whole().cpu())
        vars(plain).update(users_attributes(self))
        return plain.__reduce_ex__(protocol)

    def _as_plain(self, whole: torch.Tensor) -> torch.Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(whole, self.requires_grad)
        return whole.requires_grad_(self.requires_grad)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        # No collective: debuggers and error messages call this on one rank, at any time.
        held = self.piece.held
        return f"Sharded({self.piece.origin}, shape={tuple(self.shape)}, {self.dtype}, held={held.start}:{held.stop})"


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if key not in OWN_ATTRIBUTES}


# Optimizers and gradient clipping choose their multi-tensor forms by these lists.
optimizer._foreach_supported_types.append(Sharded)
_foreach_utils._foreach_supported_types.append(Sharded)  # type: ignore[arg-type]

from lightning_yafsdp.tensor import rules  # noqa: E402  (the class and its rules refer to each other)
