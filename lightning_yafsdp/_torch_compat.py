"""Every private name of torch and its extensions that the package uses. tests/unit/test_torch_compat.py checks them.

Each name of torch is looked up or declared through `_names`, so that `check` can refuse a release that lacks one.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils import checkpoint

from lightning_yafsdp._compat import PrivateNames

P = ParamSpec("P")
T = TypeVar("T")

_names = PrivateNames()
_get = functools.partial(_names.get, torch)


@functools.cache
def check() -> None:
    """Raise if the installed torch lacks a name. Call this when a run is set up."""
    import torch._dynamo  # These two are slow to import, and so their names are not declared with the others.
    import torch.distributed.checkpoint

    _names.expect(torch, "_dynamo.trace_rules.add", "distributed.checkpoint.filesystem._StorageInfo")
    _names.expect(torch, "distributed.checkpoint._state_dict_stager.StateDictStager")
    optimizer = torch.optim.SGD([torch.empty(0, device="meta")])
    _names.expect(optimizer, "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    _names.check()


# Tensors and storages

# The identity of a tensor's storage, and the number of tensors and storage objects that refer to it.
storage_id: Callable[[torch.Tensor], int] = _get("_C._storage_id")
storage_users: Callable[[int], int] = _get("_C._storage_Use_Count")
# The number of in-place changes of a tensor and its views.
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
# A tensor of the given class that shares another's memory and version, but not its autograd history.
detached_as: Callable[[type, torch.Tensor], torch.Tensor] = _get("Tensor._make_subclass")
# A subclass instance that has no memory of its own, and the `__torch_function__` that leaves all functions alone.
make_wrapper: Callable[..., Any] = _get("Tensor._make_wrapper_subclass")
# Without this, C++ code that asks such an instance for its memory gets a null pointer. With it, it gets this error.
forbid_data_pointer: Callable[[torch.Tensor], None] = _get("_C._set_throw_on_mutable_data_ptr")
NO_DATA_POINTER = "Cannot access data pointer of Tensor"
no_torch_function: Any = _get("_C._disabled_torch_function_impl")
without_torch_function: Callable[[], Any] = _get("_C.DisableTorchFunctionSubclass")
# The value of `F.linear`, unless a library has replaced it.
stock_linear: Any = _get("_C._nn.linear")
foreach_norm: Callable[..., Any] = _get("_foreach_norm")
# The tensor types for which optimizers and gradient clipping use their multi-tensor forms.
foreach_type_lists: tuple[list[type], ...] = (
    _names.get(inspect.getmodule(Optimizer), "_foreach_supported_types"),
    _get("utils._foreach_utils._foreach_supported_types"),
)
# The attribute that makes a tensor of any class count as a Parameter.
IS_PARAMETER = "_is_param"
gradient_hooks: Callable[[torch.Tensor], Any] = operator.attrgetter("_backward_hooks")
post_accumulate_hooks: Callable[[torch.Tensor], Any] = operator.attrgetter("_post_accumulate_grad_hooks")
_names.expect(torch.Tensor, "_base", "_version", "_backward_hooks", "_post_accumulate_grad_hooks")

tree_leaves: Callable[..., list[Any]] = _get("utils._pytree.tree_leaves")
tree_map: Callable[..., Any] = _get("utils._pytree.tree_map")
tree_leaves_with_path: Callable[..., list[Any]] = _get("utils._pytree.tree_leaves_with_path")
tree_map_with_path: Callable[..., Any] = _get("utils._pytree.tree_map_with_path")
tree_map_only: Callable[..., Any] = _get("utils._pytree.tree_map_only")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


_lazy_clone = _get("_lazy_clone")
# Whether nothing has asked for write access to a tensor's memory since `watch_for_writes`.
is_unwritten: Callable[[torch.Tensor], bool] = _get("_C._is_cow_tensor")


def watch_for_writes(tensor: torch.Tensor) -> bool:
    """Mark the storage as copy-on-write. It has no other owner, so a write only removes the mark, and copies nothing.

    Return False if its memory is shared with NumPy or another process, whose writes torch cannot see.
    """
    if (
        type(tensor) is not torch.Tensor
        or not tensor.untyped_storage().resizable()
        or (tensor.is_cpu and tensor.is_shared())
    ):
        return False
    with suppress(RuntimeError), without_dispatch_modes():  # Some allocators do not support it.
        _lazy_clone(tensor.detach())
    return is_unwritten(tensor)


_swap_tensor_impl = _get("_C._swap_tensor_impl")


_no_python_dispatch = _get("_C._DisableTorchDispatch")


def set_geometry(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Give a subclass instance that has no memory the sizes, strides and offset of another tensor."""
    with _no_python_dispatch():
        wrapper.as_strided_(like.shape, like.stride(), like.storage_offset())


def swap_contents(param: torch.Tensor, source: torch.Tensor, attributes: dict[str, Any]) -> None:
    """Give `param` the class and contents of `source` in place, so that optimizers and ties keep pointing at it.

    `torch.utils.swap_tensors` does the same, but drops hooks, and refuses a tensor that an old graph or a weak
    reference holds. Neither does harm here: the graph keeps the old contents, and the reference keeps the same object.
    """
    hooks = gradient_hooks(param), post_accumulate_hooks(param)
    torch.clear_autocast_cache()  # It is the one holder of weak references that would block the swap.
    _swap_tensor_impl(param, source)
    param.__class__, source.__class__ = source.__class__, param.__class__
    param.__dict__ = attributes
    if hooks[0] is not None:
        param._backward_hooks = hooks[0]
    if hooks[1] is not None:
        param._post_accumulate_grad_hooks = hooks[1]


# The dispatcher

TorchDispatchMode: Any = _get("utils._python_dispatch.TorchDispatchMode")
without_dispatch_modes: Callable[[], Any] = _get("utils._python_dispatch._disable_current_modes")
OpOverload: Any = _get("_ops.OpOverload")
fake_tensor: Any = _get("_subclasses.fake_tensor")
schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
_names.expect(torch.ops.aten.add.Tensor, "_schema")

_count_modes, _mode_at = _get("_C._len_torch_dispatch_stack"), _get("_C._get_dispatch_stack_at")
_push_mode, _pop_mode = _get("utils._python_dispatch._push_mode"), _get("utils._python_dispatch._pop_mode")
_SELECTIVE_MODES = tuple(_names.get(checkpoint, f"_{kind}TorchDispatchMode") for kind in ("Caching", "Cached"))
_shallow_copy_check = _get("ops.aten._has_compatible_shallow_copy_type.default")


def hidden_from_selective_checkpointing(function: Callable[P, T]) -> Callable[P, T]:
    """Selective checkpointing needs a recomputation to run the same operators as its forward, but the operators that
    unshard a unit differ between the two. Other dispatch modes still see the decorated function's operators."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        depth = _count_modes()
        if not depth or not any(isinstance(_mode_at(i), _SELECTIVE_MODES) for i in range(depth)):
            return function(*args, **kwargs)
        with without_dispatch_modes() as modes:
            others = [mode for mode in reversed(modes) if not isinstance(mode, _SELECTIVE_MODES)]
            for mode in others:
                _push_mode(mode)
            try:
                return function(*args, **kwargs)
            finally:
                for _ in others:
                    _pop_mode()

    return call


_set_excluded = _get("_C._SetExcludeDispatchKeyGuard")
_KEYS_ABOVE_PYTHON = [
    _get(f"_C.DispatchKey.{key}") for key in ("ADInplaceOrView", "ZeroTensor", "Negative", "Conjugate")
]


@contextmanager
def with_autograd() -> Iterator[None]:
    """Let autograd work as usual, even in inference mode or inside a `__torch_dispatch__`. In the latter,
    `inference_mode(False)` alone would record graphs that silently lack the writes through views."""
    with torch.inference_mode(False), ExitStack() as stack:
        for key in _KEYS_ABOVE_PYTHON:
            stack.enter_context(_set_excluded(key, False))
        yield


def check_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> Callable[[], None]:
    """Call `check(a, b)` in `a.data = b` if either tensor dispatches to Python. Return the function that ends this."""

    def kernel(target: torch.Tensor, value: torch.Tensor) -> bool:
        check(target, value)
        return _shallow_copy_check.decompose(target, value)

    library = torch.library.Library("aten", "IMPL")
    library.impl(_shallow_copy_check, kernel, "PythonTLSSnapshot")  # Only this key of theirs is above autograd's.
    return library._destroy


_names.expect(torch.library.Library, "_destroy")

# Autograd

# A number for each backward pass, or -1 outside of one.
graph_task_id: Callable[[], int] = _get("_C._current_graph_task_id")
_top_hooks = _get("_C._autograd._top_saved_tensors_default_hooks")
_pop_hooks = _get("_C._autograd._pop_saved_tensors_default_hooks")
push_saved_tensor_hooks: Callable[..., None] = _get("_C._autograd._push_saved_tensors_default_hooks")
# False within `autograd.grad` and `backward(inputs=...)`, which compute only some gradients.
backward_fills_all_grads: Callable[[], bool] = _get("autograd._is_checkpoint_valid")
# Runs a callback when the current backward pass has succeeded.
after_backward: Callable[[Callable[[], None]], None] = _get("autograd.Variable._execution_engine.queue_callback")
# True under `torch.func`, which allows neither saved-tensor hooks nor plain autograd Functions.
in_function_transform: Callable[[], bool] = _get("_C._are_functorch_transforms_active")
# Whether a tensor was made under `torch.func`. It stays a wrapper after the transform has ended.
is_from_function_transform: Callable[[torch.Tensor], bool] = _get("_C._functorch.is_functorch_wrapped_tensor")
is_profiling: Callable[[], bool] = _get("autograd._profiler_enabled")

PackAndUnpack = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, without the Python around it that only `torch.func` and its tensors need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def in_backward() -> bool:
    return graph_task_id() != -1


def entering_backward(note: Callable[[Any, Any, bool], None], replace: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return a wrapper for the entry to autograd's engine. It passes each of its `inputs` through `replace`. If the
    pass is going to fill `.grad`, it first calls `note` with the outputs, their gradients and `create_graph`."""

    def run_mapped(run: Any, outputs: Any, grads: Any, keep: bool, create: bool, inputs: Any, *a: Any, **k: Any) -> Any:
        if k["accumulate_grad"]:
            note(outputs, grads, create)
        return run(outputs, grads, keep, create, tuple(map(replace, inputs)), *a, **k)

    return run_mapped


def pop_saved_tensor_hooks() -> PackAndUnpack:
    hooks = _top_hooks(False)
    _pop_hooks()
    return hooks


class PassingPackHook:
    """A pack hook that passes activations on to the enclosing hooks. From torch 2.16, selective checkpointing raises
    under any hook that does not have these two attributes."""

    _checkpoint_internal = True

    def __init__(self) -> None:
        self.enclosing = self._user_hooks = _top_hooks(False)

    @staticmethod
    def is_innermost() -> bool:
        """Whether the hooks that are in force now are of this class."""
        hooks = _top_hooks(False)
        return hooks is not None and isinstance(hooks[0], PassingPackHook)


# The function to which `checkpoint` passes the code that it will run again. Later releases add a suffix to its name.
CHECKPOINT_SET_UP = "_checkpoint_without_reentrant_generator"
CHECKPOINT_SET_UP += "_impl" if hasattr(checkpoint, f"{CHECKPOINT_SET_UP}_impl") else ""
_names.expect(checkpoint, CHECKPOINT_SET_UP)
_StopRecomputation = _names.get(checkpoint, "_StopRecomputationError")


class _FinishingPackHook(PassingPackHook):
    """Passes tensors on to a recomputation's hook, and ignores its signal to stop."""

    def __call__(self, tensor: torch.Tensor) -> Any:
        with suppress(_StopRecomputation):
            return self.enclosing[0](tensor)
        return tensor.detach()


@contextmanager
def without_early_stop() -> Iterator[None]:
    """Within a recomputation by `checkpoint`, run the block to its end, and not only until the last tensor is saved."""
    pack = _FinishingPackHook()
    with torch.autograd.graph.saved_tensors_hooks(pack, pack.enclosing[1]):
        yield


# The compiler

_get_eval_frame = _get("_C._dynamo.eval_frame.get_eval_frame_callback")
_set_eval_frame = _get("_C._dynamo.eval_frame.set_eval_frame")
_compile_context = _get("_guards.CompileContext.try_get")


@functools.cache
def hide_from_compiler() -> None:
    """Make `torch.compile` run this package's functions eagerly, and go on compiling the code that they call."""
    from torch._dynamo import trace_rules

    trace_rules.add(__package__)  # Patch.DYNAMO_SKIP_LIST


def current_compiler() -> Any:
    """The callback that compiles the functions called from here, if the caller was reached through `torch.compile`."""
    return _get_eval_frame() or None


def is_compiler_at_work() -> bool:
    """Whether the caller is the compiler itself. `torch.compiler.is_compiling` is for the code that it traces."""
    return _compile_context() is not None


def call_under(compiler: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function with a result of `current_compiler` in force, or with none."""
    previous = _set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        _set_eval_frame(previous)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile(module)` wraps."""
    return module._modules.get("_orig_mod", module)  # type: ignore[return-value]


def has_compiled_part(module: nn.Module) -> bool:
    return any(
        "_orig_mod" in inner._modules
        or hasattr(inner.forward, "_torchdynamo_orig_callable")
        or (inner is not module and hasattr(inner._compiled_call_impl, "_torchdynamo_orig_callable"))
        for inner in module.modules()
    )


# Modules

parameter_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
_names.expect(nn.Module(), "_parameters", "_buffers", "_modules", "_call_impl", "_compiled_call_impl")
_names.expect(nn.Module(), "_forward_hooks_with_kwargs")
_names.expect(nn.Conv1d, "_conv_forward")
_names.expect(nn.RNN(1, 1, device="meta"), "_flat_weights", "_flat_weights_names")
_names.expect(nn.Module(), "_load_from_state_dict", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


# The Python module that compiles an `nn.Module` to TorchScript, or None in a release without TorchScript.
script_compiler: Any = getattr(torch.jit, "_recursive", None)


def loading_code_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The methods that `load_state_dict` runs for this module itself."""
    return [module.load_state_dict, module._load_from_state_dict, module.set_extra_state]


def has_load_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def is_marked_ignored(param: torch.Tensor) -> bool:
    return getattr(param, "_ddp_ignored", False)


def ignored_by_ddp(module: nn.Module) -> Collection[str]:
    """The names of the parameters and buffers that DDP would leave alone."""
    marked = {name for name, param in module.named_parameters() if is_marked_ignored(param)}
    return marked | set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def inherit_ignored_by_ddp(parent: nn.Module) -> None:
    """Make DDP's list for a module name all that the lists of its children do."""
    names = [f"{key}.{name}" for key, child in parent.named_children() for name in ignored_by_ddp(child)]
    vars(parent)["_ddp_params_and_buffers_to_ignore"] = names


_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def conv_forward_of(module: nn.Module) -> Callable[..., torch.Tensor] | None:
    """The bound method `(input, weight, bias)` that does a convolution module's work."""
    return module._conv_forward if isinstance(module, _CONVOLUTIONS) else None


def refresh_flat_weights(module: nn.RNNBase) -> None:
    """A recurrent module keeps a list of its weights, which would keep the unsharded ones alive."""
    module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]


_NO_HOOK = -1  # No hook has this id.


class CallWrapper:
    """Sends a module's calls, hooks included, through `wrapper`.

    It takes the slot in which `Module.compile` puts the compiled call. Unlike a pair of hooks, that allows a `finally`
    and a second run, lies outside of what is compiled, and is left out of copies and pickles.
    """

    def __init__(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        self._module, self._wrapper = module, _CallSlot(module, wrapper)
        self.compiled: Callable[..., Any] | None = None
        self.eager: Callable[..., Any] = functools.partial(nn.Module._call_impl, module)
        # Dynamo would skip the wrapper and trace `forward` if all tables of hooks were empty. This entry does nothing.
        module._forward_hooks_with_kwargs[_NO_HOOK] = False
        self.renew()

    def renew(self) -> None:
        """Wrap the module again if it has been compiled since the last call."""
        if self._module._compiled_call_impl is not self._wrapper:
            self.compiled = self._module._compiled_call_impl
            vars(self._module)["_compiled_call_impl"] = self._wrapper

    def remove(self) -> None:
        self.renew()
        del vars(self._module)["_compiled_call_impl"]
        self._module._forward_hooks_with_kwargs.pop(_NO_HOOK, None)
        if self.compiled is not None:
            vars(self._module)["_compiled_call_impl"] = self.compiled


class _CallSlot:
    """The wrapper as it sits in the module's `__dict__`, which libraries copy into modules of their own."""

    def __init__(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        self._module, self._wrapper = module, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch does not pass the module, so only the frame of `Module.__call__` tells whether it is a shallow copy.
        called = sys._getframe(1).f_locals.get("self")
        if called is not self._module and getattr(called, "_compiled_call_impl", None) is self:
            return nn.Module._call_impl(called, *args, **kwargs)  # type: ignore[arg-type]
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()


# Optimizers

_names.expect(torch.optim.Adam, "_init_group")


def has_step_hooks(optimizer: Optimizer) -> bool:
    """False for wrappers that skip `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def run_first_after_step(optimizer: Optimizer, hook: Callable[..., None]) -> torch.utils.hooks.RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def drop_step_hooks(optimizer: Optimizer) -> None:
    vars(optimizer).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})


def step_without_hooks(optimizer: Optimizer) -> None:
    """Call the class's `step` beneath the wrapper that runs the hooks."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def torchao_moment(optimizer: Any, param: torch.Tensor, signed: bool) -> torch.Tensor:
    """The zeros with which an optimizer of torchao starts a moment. They are quantized if the parameter is large."""
    return optimizer._new_buffer(param, signed)


def bitsandbytes_matmul() -> type:
    """The autograd Function of a 4-bit layer."""
    from bitsandbytes.autograd._functions import MatMul4Bit

    return MatMul4Bit


def steps_like(optimizer: Optimizer, stock: type[Optimizer]) -> bool:
    """Whether the optimizer is `stock`, or a subclass that computes as it does."""
    # The profiler wraps `step` in each class, and the first `torch.compile` in a process wraps `_init_group`.
    return isinstance(optimizer, stock) and all(
        inspect.unwrap(getattr(type(optimizer), method)) is inspect.unwrap(getattr(stock, method))
        for method in ("step", "_init_group")
    )


# Data loaders

# The base class of a DataLoader's iterators, and the attribute from which they give their workers `worker_init_fn`.
LoaderIterator: type = _get("utils.data.dataloader._BaseDataLoaderIter")
WORKER_INIT = "_worker_init_fn"

# Serialization

WeightsOnlyUnpickler: Any = _get("_weights_only_unpickler.Unpickler")
validate_loaded_sparse_tensors: Callable[[], None] = _get("_utils._validate_loaded_sparse_tensors")
_names.expect(torch.TypedStorage, "_pickle_storage_type")


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """The public way warns that typed storages are deprecated, though the format of `torch.save` consists of them."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def unwrap_storage(
    storage: torch.TypedStorage | torch.UntypedStorage,
) -> tuple[torch.UntypedStorage, type, torch.dtype]:
    """Return a storage's bytes, the class that stands for it in a file, and the dtype in which its size is counted."""
    if isinstance(storage, torch.UntypedStorage):
        return storage, torch.UntypedStorage, torch.uint8
    return storage._untyped_storage, getattr(torch, storage._pickle_storage_type()), storage.dtype


def dcp_stager() -> type:
    """The class that copies a state dict to the host for `dcp.async_save`."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    return StateDictStager


def dcp_storage_info(file: str, offset: int, length: int) -> Any:
    """The entry of a torch.distributed.checkpoint's metadata that says where an item's bytes are."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


# Process groups

_world = _names.get(dist, "distributed_c10d._world")
_names.expect(_world, "pg_map")


def all_process_groups() -> list[dist.ProcessGroup]:
    """Every group that this rank is a member of, including the default group and the user's."""
    return list(_world.pg_map)


def is_group_of_this_job(group: Any) -> bool:
    """Whether the group was made from the default group's ranks. Any other has a rendezvous store of its own."""
    if group is dist.group.WORLD:
        return True
    stores = {known: store for known, (_, store) in _world.pg_map.items()}
    return group in stores and root_store(stores[group]) is root_store(stores[dist.group.WORLD])


def root_store(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def nccl_options(timeout: timedelta) -> Any:
    """Some releases run collectives on the process group's own stream, so that stream needs a high priority too."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # `new_group` warns if this differs from its own argument.
    return options
