"""Records the operators of a run, each with its stream and with the bytes and FLOPs that its GPU kernel would have."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_yafsdp._torch_compat import TorchDispatchMode, fake_tensor, tree_leaves
from lightning_yafsdp.timeline.trace import COMPUTE_STREAM, Arithmetic, Operator, RecordEvent, Trace, WaitEvent

# Operators by name. The schema of the first kind does not show that it launches no kernel.
_NO_KERNEL = {"_unsafe_view", "set_", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_OVERWRITES = {"copy_", "_foreach_copy_", "fill_", "zero_"}
# These touch only some rows of their first argument, about as many bytes as the other tensors have.
_SPARSE = {
    "embedding",
    "index",
    "index_select",
    "gather",
    "index_copy_",
    "index_add_",
    "index_put_",
    "nll_loss_forward",
}
# The position of the left matrix among the arguments. The right one follows it.
_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class Recorder(TorchDispatchMode):
    """Enter it inside a FakeTensorMode. Whoever stands in for the streams and collectives adds those to the trace."""

    def __init__(self) -> None:
        super().__init__()
        self.trace: Trace = []
        self.stream = COMPUTE_STREAM  # the current one
        self._events = itertools.count()

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        previous, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = previous

    def record_event(self, stream: int) -> int:
        self.trace.append(RecordEvent(stream, event := next(self._events)))
        return event

    def wait_event(self, stream: int, event: int) -> None:
        self.trace.append(WaitEvent(stream, event))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(cls not in (torch.Tensor, fake_tensor.FakeTensor) for cls in types):
            return NotImplemented  # The subclass goes first, and what it runs on its local tensors comes back here.
        result = func(*args, **kwargs or {})
        if func.namespace not in ("prim", "profiler"):
            self.note(func, args, kwargs or {}, result)
        return result

    def note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = func.overloadpacket.__name__
        moved = 0 if func.is_view or name in _NO_KERNEL else _bytes_moved(name, args, kwargs, result)
        self.trace.append(Operator(self.stream, name, moved, *_arithmetic(name, args, result)))


def _bytes_moved(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    if name.startswith("new_") or name.endswith("_like"):
        return size_of(result)
    if name in _SPARSE:
        return size_of(args[1:]) + (size_of(args[1:]) if name.endswith("_") else 2 * size_of(result))
    if name.endswith("_") and name not in _OVERWRITES:  # It reads and writes the first argument.
        return size_of((args[0], args))
    return size_of((args, kwargs, () if "out" in kwargs or name in _OVERWRITES else result))


def size_of(tree: Any) -> int:
    """The bytes of all tensors in a container. A broadcast dimension counts once."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)
    return sum(
        tensor.element_size() * math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in tensors
    )


def _arithmetic(name: str, args: tuple[Any, ...], result: Any) -> tuple[int, Arithmetic]:
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        flops = 2 * left.numel() * right.size(-1)
    elif name == "convolution":
        left, flops = args[0], 2 * result.numel() * math.prod(args[1].shape[1:])
    elif name == "convolution_backward":  # One product for the input's gradient, and one for the weight's.
        left, flops = args[0], 2 * args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
    elif name.startswith(_ATTENTION):
        # Forward has two products and backward five. A causal mask halves each.
        products, (left, key), mask_at = (2, args[:2], 4) if name == _ATTENTION else (5, args[1:3], 7)
        is_causal = len(args) > mask_at and args[mask_at]
        flops = products * left.numel() * key.size(-2) * (1 if is_causal else 2)
        if left.element_size() == 2:
            return flops, "attention"
    else:
        return 0, "16-bit"
    return flops, "16-bit" if left.element_size() <= 2 else "fp32"
