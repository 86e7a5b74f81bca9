"""Record init graphs for plain meta tensors, which keep no record of what the constructor did to them.

The module's initializers run while deferred placeholders take the place of all its tensors. So they change no real
tensor, and the placeholders record what they write. Only one trace of the constructor remains: torch counts in-place
writes, even on meta. A tensor that the constructor wrote more often than the initializers do would get another value
than the constructor meant, so it is refused.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from lightning_yafsdp._torch_compat import version
from lightning_yafsdp.deferred_init.graph import Geometry, InitGraph, WriteLog, seeded
from lightning_yafsdp.deferred_init.module_tensors import group_ties, map_tensors, named_tensors
from lightning_yafsdp.deferred_init.recording import empty_init
from lightning_yafsdp.deferred_init.tensor import DeferredTensor, copy_param_metadata, init_graph_of

_INITIALIZERS = ("reset_parameters", "_reset_parameters", "init_weights")

InitialValues = dict[str, InitGraph | torch.Tensor]


def count_writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


def run_initializers(module: nn.Module, write_counts: dict[str, int], seed: int) -> tuple[InitialValues, list[str]]:
    """Record the initialization of the tensors in `write_counts`, which says how often the constructor wrote each.

    Return their values, and the names of those for which the initializers do not reproduce the constructor. A tensor
    that the initializers do not write is in neither.
    """
    names = [name for names, _ in group_ties(named_tensors(module)) if names[0] in write_counts for name in names]
    paths = {".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)}
    values, unreproducible, runner = InitialValues(), [], _InitializerRunner(paths)
    with _with_placeholders(module) as before, seeded(seed), torch.no_grad(), torch.device("cpu"), empty_init():
        runner.initialize(module)
        after = named_tensors(module)
        for name, count in write_counts.items():
            tensor = after.get(name, before[name])
            graph = init_graph_of(tensor)
            if tensor.is_meta or tensor.shape != before[name].shape or (graph and graph.is_uninitialized()):
                continue
            if tensor is before[name] and not runner.reproduces(tensor, count):
                unreproducible.append(name)
            else:
                values[name] = graph or (tensor.value() if isinstance(tensor, DeferredTensor) else tensor.detach())
    return values, unreproducible


class _InitializerRunner:
    """Calls the initializers of the submodules at the given paths, and tracks their writes by each tensor's id."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._skipped_on_meta: Counter[int] = Counter()  # The writes that a constructor leaves out on meta.
        self._writers: defaultdict[int, set[type]] = defaultdict(set)  # The module classes that may set the value.

    def initialize(self, module: nn.Module, path: str = "") -> None:
        """Initialize children before their parents, which is the order in which their constructors finished."""
        # Look on the class: wrappers such as peft's pass unknown attributes on to the model inside them.
        from_transformers = all(hasattr(type(module), name) for name in ("initialize_weights", "_init_weights"))
        with _untied(module) if from_transformers else nullcontext():
            for name, child in module.named_children():
                if (child_path := f"{path}.{name}" if path else name) in self._paths:
                    self.initialize(child, child_path)
            for name in ("initialize_weights",) if from_transformers else _INITIALIZERS:
                if hasattr(type(module), name) and _takes_no_arguments(method := getattr(module, name)):
                    self._call(module, method, skipped_on_meta=from_transformers)

    def _call(self, module: nn.Module, method: Callable[[], object], *, skipped_on_meta: bool) -> None:
        own = {id(tensor) for tensor in module.parameters(recurse=False)}
        before = [(t, init_graph_of(t), count_writes(t)) for t in (*module.parameters(), *module.buffers())]
        method()
        for tensor, graph, count in before:
            if skipped_on_meta:
                self._skipped_on_meta[id(tensor)] += count_writes(tensor) - count
            if init_graph_of(tensor) != graph:
                # If two layers share a weight, either may have given it to the other, so it is unknown whose
                # initializer counts. A parent's initializer overrides both.
                writers = self._writers[id(tensor)] if id(tensor) in own else set()
                self._writers[id(tensor)] = writers | {type(module)}

    def reproduces(self, tensor: torch.Tensor, constructor_writes: int) -> bool:
        """Whether the initializers wrote the tensor as often as the constructor did, and it is clear whose counts."""
        repeated = count_writes(tensor) - self._skipped_on_meta[id(tensor)] or count_writes(tensor)
        return constructor_writes <= repeated and len(self._writers[id(tensor)]) <= 1


@contextmanager
def _untied(model: nn.Module) -> Iterator[None]:
    """transformers initializes first and ties afterwards, so only a weight's first owner may write to it."""
    first: dict[int, nn.Module] = {}
    later = [
        (owner, name, parameter)
        for owner in model.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if first.setdefault(id(parameter), owner) is not owner
    ]
    for owner, name, parameter in later:
        setattr(owner, name, _placeholder_for(parameter))
    yield
    for owner, name, parameter in later:
        setattr(owner, name, parameter)


def _takes_no_arguments(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True


def _placeholder_for(tensor: torch.Tensor) -> torch.Tensor:
    """Return an uninitialized deferred tensor with the same shape, dtype and metadata."""
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    graph = InitGraph(WriteLog(meta.nbytes, from_empty=True), 0, Geometry.of(meta))
    return copy_param_metadata(DeferredTensor.from_graph(graph, torch.device("cpu")), like=tensor)


@contextmanager
def _with_placeholders(module: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Replace every tensor of the module with a placeholder inside the context, and yield them by name."""
    originals = named_tensors(module)
    placeholders = {id(tensor): _placeholder_for(tensor) for tensor in originals.values()}
    map_tensors(module, lambda _, tensor: placeholders.get(id(tensor), tensor))
    by_placeholder = {id(placeholders[id(tensor)]): tensor for tensor in originals.values()}
    try:
        yield named_tensors(module)
    finally:
        map_tensors(module, lambda name, tensor: originals.get(name, by_placeholder.get(id(tensor), tensor)))
