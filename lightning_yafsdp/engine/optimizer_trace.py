"""Find out whether an optimizer treats each parameter on its own. See Note [Matrix optimizers]."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.tensor import ShardedTensor

_PLAIN_VALUES = (int, float, str, type(None), torch.dtype, torch.Size)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class UpdateTracer(compat.TorchDispatchMode):
    """Follows each tensor of an update back to the parameter that it was computed from."""

    def __init__(self, optimizer: Optimizer, negotiations: Callable[[], int], *, is_probe: bool) -> None:
        """`obstacle` needs `is_probe`, which keeps a copy of the optimizer that shares its tensors."""
        super().__init__()
        self._before = object.__new__(type(optimizer))
        vars(self._before).update(compat.tree_map(lambda leaf: leaf, vars(optimizer) if is_probe else {}))
        self.communicated: set[torch.Tensor] = set()  # the parameters for which an operator needed other ranks
        self.coupling: str | None = None  # how the update of one parameter depends on another
        self._optimizer, self._negotiations = optimizer, negotiations
        self._has_drawn = False
        self._read: dict[torch.Tensor, None] = {}  # the parameters whose values the host has read, the latest last
        self._source_of: weakref.WeakKeyDictionary[Any, torch.Tensor] = weakref.WeakKeyDictionary()
        for param in _params(optimizer):
            for tensor in _tensors((param, param.grad, optimizer.state.get(param))):
                self._source_of[_memory(tensor)] = param

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._negotiations()
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in ("_foreach_norm", "_foreach_max"):
            result = [each.clone() for each in result]  # They may be views of one tensor.
        self._has_drawn |= torch.Tag.nondeterministic_seeded in func.tags
        if func.namespace == "c10d":
            self.coupling = "it calls collectives, or reads a whole tensor on the host"
        for inputs, outputs in _rows(func, args, kwargs or {}, result):
            sources = {self._source_of.get(_memory(tensor)) for tensor in _tensors(inputs)} - {None}
            if len(sources) > 1:
                self.coupling = f"{func.name()} combines several parameters"
            for source in filter(torch.is_tensor, sources):
                self._source_of.update(dict.fromkeys(map(_memory, _tensors(outputs)), source))
                self._note_use(source, is_read=not _READS_VALUES.isdisjoint(func.tags))
                if self._negotiations() > before:
                    self.communicated.add(source)
        return result

    def obstacle(self) -> str | None:
        """After the update: why other ranks could not take over some of its parameters."""
        state = [self._optimizer.state.get(param, {}) for param in self.communicated]
        if self.coupling is not None:
            return self.coupling
        if self._has_drawn:
            return "it draws random numbers"
        if not all(isinstance(leaf, (torch.Tensor, *_PLAIN_VALUES)) for leaf in compat.tree_leaves(state)):
            return "its state holds other objects than tensors and numbers"
        earlier = [self._before.state.get(param) for param in self.communicated]
        known = set(map(_memory, _tensors([state, earlier, [(param, param.grad) for param in self.communicated]])))
        if any(source in self.communicated and memory not in known for memory, source in self._source_of.items()):
            return "it keeps tensors outside its `state`"
        if not self._steps_without_gradients():
            return "it does not simply skip a parameter whose `.grad` is None"
        if _settings_of(self._before) != _settings_of(self._optimizer):
            return "it keeps numbers that depend on its parameters outside their `state`"
        return None

    def _note_use(self, param: torch.Tensor, *, is_read: bool) -> None:
        """A Python number cannot be followed. But a norm over all parameters, say, takes two loops over them."""
        if param in self._read and next(reversed(self._read)) is not param:
            self.coupling = "it reads numbers from several parameters before it has finished with the first"
        if is_read:
            self._read[param] = None

    def _steps_without_gradients(self) -> bool:
        """Repeat the step on the copy. Return False if that does anything with a parameter."""
        if any(isinstance(value, Optimizer) for value in compat.tree_leaves(vars(self._before))):
            return False
        compat.drop_step_hooks(self._before)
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


def _settings_of(optimizer: Optimizer) -> list[Any]:
    """The numbers that the optimizer keeps besides the state of its parameters."""
    own_state = [value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)]
    attributes = [value for key, value in vars(optimizer).items() if key != "state"]
    return [leaf for leaf in compat.tree_leaves([own_state, attributes]) if isinstance(leaf, int | float)]


class _NoOperators(compat.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_effect = compat.schema_of(func).is_mutable or torch.Tag.nondeterministic_seeded in func.tags
        if has_effect or any(isinstance(tensor, ShardedTensor) for tensor in _tensors((args, kwargs))):
            raise RuntimeError(f"{func} runs without gradients.")
        return func(*args, **kwargs or {})


def _rows(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[list[Any]]:
    """Yield inputs with the outputs that depend on them. A foreach operator has those for each index of its lists."""
    inputs = [*args, *kwargs.values()]
    outputs = [result, args[0]] if compat.schema_of(func).is_mutable else [result]
    if not func.name().startswith(("aten::_foreach", "aten::_fused")):
        yield [inputs, outputs]
        return
    for index in range(len(args[0])):
        yield [[v[index] if isinstance(v, list | tuple) and v else v for v in each] for each in (inputs, outputs)]


def _params(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    leaves = compat.tree_leaves(tree)
    return (leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)


def _memory(tensor: torch.Tensor) -> Any:
    """An object that a tensor shares with its views."""
    return tensor.local_shard if isinstance(tensor, ShardedTensor) else tensor.untyped_storage()
