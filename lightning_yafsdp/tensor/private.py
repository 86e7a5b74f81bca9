"""The private names of torch's autograd, storages and compiler that the package relies on. Each has a test."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

PackHook = Callable[[torch.Tensor], Any]
UnpackHook = Callable[[Any], torch.Tensor]

# The identity of a tensor's storage, and how many tensors and storage objects refer to it.
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
storage_users: Callable[[int], int] = torch._C._storage_Use_Count
# The count of the in-place changes of a tensor and its views.
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
# A tensor of the given class that shares another's memory and version, but not its history.
detached_as: Callable[[type, torch.Tensor], torch.Tensor] = torch.Tensor._make_subclass
# For subclasses: one that has no memory of its own, and one that leaves torch's functions alone.
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
# What `F.linear` is, unless a library has replaced it.
stock_linear: Any = torch._C._nn.linear
# The attribute that makes a tensor of any class count as a Parameter.
IS_PARAMETER = "_is_param"
# Nested containers.
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_fills_all_grads() -> bool:
    """False within `autograd.grad` and `backward(inputs=...)`, which want only some gradients."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    """Run when the backward pass that is under way has succeeded."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def mapping_backward_inputs(replace: Callable[[Any], Any]) -> Iterator[None]:
    """Replace each of the `inputs` of `autograd.grad` and of `backward`, however those were imported."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def run_mapped(outputs: Any, gradients: Any, keep: bool, create: bool, inputs: Any, *args: Any, **more: Any) -> Any:
        return run(outputs, gradients, keep, create, tuple(map(replace, inputs)), *args, **more)

    autograd._engine_run_backward = run_mapped
    try:
        yield
    finally:
        autograd._engine_run_backward = run


def before_data_is_assigned(check: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Call `check(a, b)` in `a.data = b`, if either dispatches to Python, for as long as the result is kept."""
    compatible = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, value: torch.Tensor) -> bool:
        check(target, value)
        return compatible.decompose(target, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(compatible, kernel, "PythonTLSSnapshot")  # the only key of such tensors that lies above autograd's
    return library


def enclosing_saved_tensor_hooks() -> tuple[PackHook, UnpackHook] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]


class PassingPackHook:
    """One that hands activations on to the enclosing hooks. From torch 2.16, selective checkpointing raises under any
    hook that it is not told to look past."""

    _checkpoint_internal = True

    def __init__(self) -> None:
        self.enclosing = self._user_hooks = enclosing_saved_tensor_hooks()


def pop_saved_tensor_hooks() -> tuple[PackHook, UnpackHook]:
    hooks = enclosing_saved_tensor_hooks()
    assert hooks is not None
    torch._C._autograd._pop_saved_tensors_default_hooks()
    return hooks


def push_saved_tensor_hooks(pack: PackHook, unpack: UnpackHook) -> None:
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def in_function_transform() -> bool:
    """Under `torch.func`, which allows neither saved-tensor hooks nor plain autograd Functions."""
    return torch._C._are_functorch_transforms_active()


@functools.cache
def hide_from_compiler() -> None:
    """Make `torch.compile` break its graph at this package's functions, run them as they are, and go on below them."""
    from torch._dynamo import trace_rules

    trace_rules.add("lightning_yafsdp")


def current_compiler() -> Any:
    """What compiles the functions that are called from here, if the caller was reached through `torch.compile`."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() or None  # type: ignore[attr-defined]


def is_compiler_at_work() -> bool:
    """Whether the caller is the compiler itself. `torch.compiler.is_compiling` is for the code that it traces."""
    return torch._guards.CompileContext.try_get() is not None


def call_under(compiler: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    previous = torch._C._dynamo.eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(previous)


def gradient_hooks(param: torch.Tensor) -> Any:
    return param._backward_hooks


def post_accumulate_hooks(param: torch.Tensor) -> Any:
    return param._post_accumulate_grad_hooks


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def become(param: torch.Tensor, donor: torch.Tensor, attributes: dict[str, Any]) -> None:
    """Give `param` the class and contents of `donor`, in place: optimizers and ties keep pointing at it.

    `torch.utils.swap_tensors` does the same, but drops hooks, and refuses a tensor that an old graph or a weak
    reference holds. Neither does harm here: the graph keeps the old contents, and the reference keeps the same object.
    """
    hooks = gradient_hooks(param), post_accumulate_hooks(param)
    torch.clear_autocast_cache()  # the one holder of weak references that would block the swap
    torch._C._swap_tensor_impl(param, donor)
    param.__class__, donor.__class__ = donor.__class__, param.__class__
    param.__dict__ = attributes
    if hooks[0] is not None:
        param._backward_hooks = hooks[0]
    if hooks[1] is not None:
        param._post_accumulate_grad_hooks = hooks[1]
