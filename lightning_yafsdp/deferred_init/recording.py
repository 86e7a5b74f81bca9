"""Record the ops on deferred tensors in their init graphs, or run them if that is impossible.

See Note [Deferred init].
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_yafsdp._torch_compat import OpOverload, TorchDispatchMode, tree_leaves, tree_map
from lightning_yafsdp.deferred_init import graph
from lightning_yafsdp.deferred_init.graph import Geometry, InitGraph, RecordedOp, WriteLog, tensors_in
from lightning_yafsdp.deferred_init.tensor import DeferredStorage, DeferredTensor
from lightning_yafsdp.tensor.operators import written_arguments

# Shorter vectors stay real. They are a negligible part of a model, and constructors compute with them.
_MIN_DEFERRED_LENGTH = 2**16
# The new value of these ops' first operand does not depend on its old value.
_OVERWRITING_OPS = {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_EMPTY_OPS = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_NO_META_OUTPUT = object()


@contextmanager
def empty_init() -> Iterator[None]:
    """A context in which new matrices take no memory until a `Materializer` gives each rank its shard of them."""
    with _DeferredInitMode(), _DataAssignmentMode():
        yield


class _DeferredInitMode(TorchDispatchMode):
    """Makes new matrices deferred. Outside this mode, `DeferredTensor.__torch_dispatch__` goes on recording."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default and isinstance(args[0], DeferredTensor):
            return DeferredTensor.__torch_dispatch__(func, types, args)
        operands = tensors_in((args, kwargs))
        is_factory = not operands or _reads_only_shapes(func)
        if graph.is_recording_paused.get() or not (is_factory or any(isinstance(t, DeferredTensor) for t in operands)):
            return func(*args, **kwargs or {})
        return OpCall(func, args, kwargs or {}, in_empty_init=True).dispatch()


class _DataAssignmentMode(TorchFunctionMode):
    """Materializes the value in `real.data = deferred`, which does not pass through the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sets_data = func == torch.Tensor.data.__set__  # type: ignore[attr-defined]
        if sets_data and isinstance(args[1], DeferredTensor) and not isinstance(args[0], DeferredTensor):
            args = (args[0], args[1].materialize())
        return func(*args, **kwargs or {})


def _reads_only_shapes(func: OpOverload) -> bool:
    name = func.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")


def _is_deferred(value: Any) -> bool:
    return isinstance(value, DeferredTensor) and isinstance(value.backing.content, WriteLog)


def _is_worth_deferring(tensor: torch.Tensor) -> bool:
    return tensor.ndim >= 2 or tensor.numel() >= _MIN_DEFERRED_LENGTH


def _is_recordable(value: Any) -> bool:
    """Whether the value is a tensor that its storage and its `Geometry` describe completely."""
    return (
        type(value) in (torch.Tensor, nn.Parameter, DeferredTensor)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_conj() or value.is_neg())
    )


class OpCall:
    """One call of an operator. It is recorded if possible, and otherwise run."""

    def __init__(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], *, in_empty_init: bool) -> None:
        self.func, self.args, self.kwargs, self.in_empty_init = func, args, kwargs, in_empty_init
        self.name = func.overloadpacket.__name__
        self.operands = tensors_in((args, kwargs))
        self.written = tensors_in([args[i] if i < len(args) else kwargs.get(key) for i, key in written_arguments(func)])
        self.reads_values = not _reads_only_shapes(func)
        devices = [tensor.device for tensor in self.operands if isinstance(tensor, DeferredTensor) or tensor.ndim]
        self.device = torch.device(kwargs.get("device") or (devices[0] if devices else "cpu"))
        # `Module.to` keeps a parameter's identity, and so its ties, only if the converted tensor has the same class.
        self.copies_deferred = str(func) in graph.COPY_OPS and isinstance(args[0], DeferredTensor)
        self.meta_operands: dict[int, torch.Tensor] = {}  # by the id of the operand

    def dispatch(self) -> Any:
        output = self._run_on_meta() if self._may_record() else _NO_META_OUTPUT
        if output is not _NO_META_OUTPUT and self.written:
            return self._record_in_place(output)
        results = tree_leaves(output)
        if not results or not all(map(_is_recordable, results)):
            return self._run()
        if base := self._aliased_storage(results[0]):  # A view only needs a new geometry, so nothing is recorded.
            return tree_map(lambda view: DeferredTensor(base, Geometry.of(view), self.device), output)
        if self.copies_deferred or any(map(_is_worth_deferring, results)):
            return self._record_out_of_place(output)
        return self._run()

    def _may_record(self) -> bool:
        if self.device.type == "meta" or not all(map(_is_recordable, self.operands)):
            return False
        if self.reads_values and any(tensor.is_meta for tensor in self.operands):
            return False
        # Batch norms update their running statistics, though not all of their schemas say so.
        if not all(map(_is_deferred, self.written)) or "batch_norm" in self.name:
            return False
        if self.func.is_view:
            return isinstance(self.args[0], DeferredTensor)
        real = [tensor for tensor in self.operands if self.reads_values and not _is_deferred(tensor)]
        if self.written or self.in_empty_init:
            # A real operand is copied into the init graph, which saves memory only if the operand is small.
            return all(tensor.numel() < _MIN_DEFERRED_LENGTH for tensor in real)
        # After `empty_init`, real operands are the inputs of a forward pass, whose results must be real too.
        return not any(tensor.ndim for tensor in real) and any(map(_is_deferred, self.operands))

    def _run_on_meta(self) -> Any:
        """Return the op's output for meta operands, or `_NO_META_OUTPUT` if its shapes depend on values."""
        args, kwargs = tree_map(self._to_meta, (self.args, self.kwargs))
        if "device" in kwargs or not self.operands:
            kwargs["device"] = torch.device("meta")
        try:
            return self.func(*args, **kwargs)
        except (RuntimeError, TypeError):  # If the call itself is wrong, `_run` raises the usual error.
            return _NO_META_OUTPUT

    def _to_meta(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None if isinstance(value, torch.Generator) else value
        if id(value) not in self.meta_operands:
            content = value.backing.content if isinstance(value, DeferredTensor) else value.untyped_storage()
            nbytes = content.nbytes if isinstance(content, WriteLog) else content.nbytes()
            self.meta_operands[id(value)] = Geometry.of(value).view_in(torch.UntypedStorage(nbytes, device="meta"))
        return self.meta_operands[id(value)]

    def _aliased_storage(self, result: torch.Tensor) -> DeferredStorage | None:
        """Return the storage of the deferred operand of which this meta result is a view, if there is one."""
        for t in self.operands:
            if isinstance(t, DeferredTensor) and self._to_meta(t).untyped_storage() is result.untyped_storage():
                return t.backing
        return None

    def _record_in_place(self, meta_output: Any) -> Any:
        targets = [tensor for tensor in self.written if isinstance(tensor, DeferredTensor)]
        first, first_meta = targets[0], self._to_meta(targets[0])
        log = first.backing.content
        assert isinstance(log, WriteLog)
        if torch.Tag.inplace_view in self.func.tags:
            if len(self.operands) > 1 or first_meta.untyped_storage().nbytes() != log.nbytes:
                return self._run()
            first.data = DeferredTensor(first.backing, Geometry.of(first_meta), first.device)
            return first
        if any(Geometry.of(self._to_meta(tensor)) != Geometry.of(tensor) for tensor in targets):
            return self._run()
        op = self._to_recorded_op()
        if self.name in _OVERWRITING_OPS and Geometry.of(first).covers(log.nbytes):
            # Start a new log, so that an initializer which a later one overwrites is never replayed.
            first.backing.content = WriteLog(log.nbytes)
            op.args = (first.init_graph(), *op.args[1:])
        op.append_to([written.log for tensor in targets if (written := tensor.init_graph())])
        originals = {id(self._to_meta(tensor)): tensor for tensor in targets}
        return tree_map(lambda result: originals.get(id(result), result), meta_output)

    def _record_out_of_place(self, meta_output: Any) -> Any:
        is_empty = self.name in _EMPTY_OPS

        def defer(result: torch.Tensor) -> DeferredTensor:
            log = WriteLog(result.untyped_storage().nbytes(), from_empty=is_empty)
            return DeferredTensor(DeferredStorage(log), Geometry.of(result), self.device)

        output = tree_map(defer, meta_output)
        if not is_empty:
            op = self._to_recorded_op()
            op.results = [tensor.init_graph() for tensor in tree_leaves(output)]
            op.append_to([result.log for result in op.results])
        return output

    def _to_recorded_op(self) -> RecordedOp:
        args, kwargs = tree_map(self._to_recorded_argument, (self.args, self.kwargs))
        seed = self._draw_seed() if torch.Tag.nondeterministic_seeded in self.func.tags else None
        return RecordedOp(target=str(self.func), args=args, kwargs=kwargs, seed=seed)

    def _to_recorded_argument(self, value: Any) -> Any:
        """Return the argument in a form that later writes do not change, and that can be replayed on the CPU."""
        if isinstance(value, torch.Tensor):
            if not self.reads_values:
                return InitGraph(WriteLog(self._to_meta(value).untyped_storage().nbytes()), 0, Geometry.of(value))
            if isinstance(value, DeferredTensor):
                return value.init_graph() or value.materialize().to("cpu", copy=True)
            return value.detach().to("cpu", copy=True)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return None if isinstance(value, torch.Generator) else value

    def _draw_seed(self) -> int:
        """Draw once from the generator that the op would have used, so that the user's seed decides the values."""
        generator = next((x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Generator)), None)
        return int(torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu"))

    def _run(self) -> Any:
        """Run the op on real tensors. The deferred operands that it writes to or views are materialized."""
        aliased = [t for t in (self.operands if self.func.is_view else self.written) if isinstance(t, DeferredTensor)]
        # Materialize these first, so that other operands which view the same storage get the same memory.
        real = {id(tensor): tensor.materialize() for tensor in aliased}
        args, kwargs = tree_map(lambda leaf: self._to_real(real.get(id(leaf), leaf)), (self.args, self.kwargs))
        output = self.func(*args, **kwargs)
        for tensor in aliased:
            if torch.Tag.inplace_view in self.func.tags or Geometry.of(tensor) != Geometry.of(real[id(tensor)]):
                tensor.data = real[id(tensor)]
        if self.copies_deferred and not output.is_meta:
            return DeferredTensor.from_real(output)
        originals = {id(real[id(tensor)]): tensor for tensor in aliased}
        return tree_map(lambda result: originals.get(id(result), result), output)

    def _to_real(self, value: Any) -> Any:
        if not isinstance(value, DeferredTensor):
            return value
        if self.reads_values and self.device.type != "meta":
            return value.value()
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=self.device)
