"""Find out whether an optimizer treats each parameter on its own. See Note [Matrix optimizers]."""

import enum
import inspect
import pickle
import random
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.tensor import ShardedTensor

_PLAIN_VALUES = (int, float, str, type(None), torch.dtype, torch.Size)
# A step on a copy of the optimizer cannot change the original through attributes of these types.
_HARMLESS = (*_PLAIN_VALUES, torch.Tensor, torch.device, enum.Enum, type, types.FunctionType, frozenset)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class UpdateTracer(compat.TorchDispatchMode):
    """Follows each tensor of an update back to the parameter that it was computed from. Compiled code stays compiled,
    and is not followed."""

    ignores_flags = True  # The host may ask whether a result is finite, say.

    def __init__(self, optimizer: Optimizer, negotiations: Callable[[], int]) -> None:
        super().__init__()
        self.coupling: str | None = None  # how the update of one parameter depends on another
        self.communicated: set[torch.Tensor] = set()  # the parameters for which an operator needed other ranks
        self._optimizer, self._negotiations = optimizer, negotiations
        self._has_drawn = False
        self._read: dict[torch.Tensor, None] = {}  # the parameters whose values the host has read, the latest last
        self._written: weakref.WeakSet[Any] = weakref.WeakSet()
        self._source_of: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()
        for param in _params(optimizer):
            for tensor in _tensors((param, param.grad, optimizer.state.get(param))):
                self._source_of[_memory(tensor)] = param

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def has_written(self, tensor: torch.Tensor) -> bool:
        return _memory(tensor) in self._written

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._negotiations()
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in ("_foreach_norm", "_foreach_max"):
            result = [each.clone() for each in result]  # They may be views of one tensor.
        self._has_drawn |= torch.Tag.nondeterministic_seeded in func.tags
        if func.namespace == "c10d":
            self.coupling = "it calls collectives, or reads a whole tensor on the host"
        is_read = not _READS_VALUES.isdisjoint(func.tags) and not (self.ignores_flags and isinstance(result, bool))
        for inputs, outputs in _rows(func, args, kwargs or {}, result):
            memories = list(map(_memory, _tensors(outputs)))
            if compat.schema_of(func).is_mutable:
                self._written.update(memories)
            sources = {self._source_of[each] for each in map(_memory, _tensors(inputs)) if each in self._source_of}
            if len(sources) > 1:
                self.coupling = f"{func.name()} combines several parameters"
            for source in sources:
                self._source_of.update(dict.fromkeys(memories, source))
                self._note_use(source, is_read=is_read)
                if self._negotiations() > before:
                    self.communicated.add(source)
        return result

    def _note_use(self, param: torch.Tensor, *, is_read: bool) -> None:
        """A Python number cannot be followed. But a norm over all parameters, say, takes two loops over them."""
        if param in self._read and next(reversed(self._read)) is not param:
            self.coupling = "it reads numbers from several parameters before it has finished with the first"
        if is_read:
            self._read[param] = None


class UpdateProbe(UpdateTracer):
    """Traces an update that all ranks run on sharded tensors. The caller must turn the compiler off."""

    ignores_flags = False

    def __init__(self, optimizer: Optimizer, negotiations: Callable[[], int]) -> None:
        super().__init__(optimizer, negotiations)
        self._generators = _generator_states()
        self._before = object.__new__(type(optimizer))  # It shares the optimizer's tensors, but not its containers.
        vars(self._before).update(compat.tree_map(lambda leaf: leaf, vars(optimizer)))
        compat.drop_step_hooks(self._before)

    def obstacle(self) -> str | None:
        """After the update: why single ranks could not take over the parameters that needed communication."""
        if self.coupling is not None:
            return self.coupling
        if self._has_drawn or self._generators != _generator_states():
            return "it draws random numbers"
        attributes = compat.tree_leaves(_attributes(self._optimizer))
        if strange := {type(leaf).__name__ for leaf in attributes if not isinstance(leaf, _HARMLESS)}:
            return f"it holds a {min(strange)} object, which may depend on the parameters"
        if obstacle := self._obstacle_in_state(attributes):
            return obstacle
        if not self._steps_without_gradients():
            return "it does not simply skip a parameter whose `.grad` is None"
        if _numbers_of(self._before) != _numbers_of(self._optimizer):
            return "it keeps numbers that depend on its parameters outside their `state`"
        return None

    def _obstacle_in_state(self, attributes: list[Any]) -> str | None:
        state = [self._optimizer.state.get(param, {}) for param in self.communicated]
        if not all(isinstance(leaf, (torch.Tensor, *_PLAIN_VALUES)) for leaf in compat.tree_leaves(state)):
            return "its state holds other objects than tensors and numbers"
        moved = list(map(_memory, _tensors([state, [(param, param.grad) for param in self.communicated]])))
        if len(set(moved)) < len(moved):
            return "a tensor in its state shares memory with another one, a parameter or a gradient"
        earlier = _tensors([self._before.state.get(param) for param in self.communicated])
        alive = {memory for memory, source in self._source_of.items() if source in self.communicated}
        outside = {_memory(tensor) for tensor in _tensors(attributes) if tensor not in self.communicated}
        if alive & outside or alive.difference(moved, map(_memory, earlier)):
            return "it keeps tensors outside its `state`"
        return None

    def _steps_without_gradients(self) -> bool:
        """Repeat the step on the copy. Return False if that does anything with a parameter."""
        grads = {param: param.grad for param in _params(self._before)}
        try:
            for param in grads:
                param.grad = None
            with torch.no_grad(), _NoOperators():
                inspect.unwrap(type(self._before).step)(self._before, lambda: None)
        except Exception:
            return False
        finally:
            for param, grad in grads.items():
                param.grad = grad
        return True


class _NoOperators(compat.TorchDispatchMode):
    """Raises for any operator that uses a parameter, or has a lasting effect."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_effect = compat.schema_of(func).is_mutable or torch.Tag.nondeterministic_seeded in func.tags
        if has_effect or any(isinstance(tensor, ShardedTensor) for tensor in _tensors((args, kwargs))):
            raise RuntimeError(f"{func} runs without gradients.")
        return func(*args, **kwargs or {})


def _attributes(optimizer: Optimizer) -> list[Any]:
    """What the optimizer keeps besides its hooks and the state of its parameters."""
    own_state = [value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)]
    return [
        own_state,
        [value for key, value in vars(optimizer).items() if key != "state" and not key.endswith("_hooks")],
    ]


def _numbers_of(optimizer: Optimizer) -> list[float]:
    return [leaf for leaf in compat.tree_leaves(_attributes(optimizer)) if isinstance(leaf, int | float)]


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _rows(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[list[Any]]:
    """Yield inputs with the outputs that depend on them. A foreach operator has those for each index of its lists."""
    inputs = [*args, *kwargs.values()]
    outputs = [result, args[0]] if compat.schema_of(func).is_mutable and "out" not in kwargs else [result]
    first = next(
        (value for value in args[:2] if isinstance(value, list | tuple) and any(map(torch.is_tensor, value))), ()
    )
    if not (first and func.name().startswith(("aten::_foreach", "aten::_fused"))):
        yield [inputs, outputs]
        return
    for index in range(len(first)):
        yield [[v[index] if isinstance(v, list | tuple) and v else v for v in each] for each in (inputs, outputs)]


def _params(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    leaves = compat.tree_leaves(tree)
    return (leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)


def _memory(tensor: torch.Tensor) -> Any:
    """An object that a tensor shares with its views."""
    return tensor.local_shard if isinstance(tensor, ShardedTensor) else tensor.untyped_storage()
