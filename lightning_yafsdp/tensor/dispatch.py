"""Run an op that has sharded operands.

Note [Dispatch rules]
1. A view does not communicate. It is a ShardedTensor on the same local shard, with other sizes and strides.
2. An elementwise op runs on the local shards. One sharded operand, the *reference*, decides the sharding. An operand
   that is sharded differently is all-gathered. It is then broadcast and sliced to match, as a plain operand is.
3. A reduction of the full tensor to one number runs on the local shards, and the ranks all-reduce the results.
4. Any other op all-gathers its operands, runs on the full tensors, and copies what it changed back into the shards.

A sharded result is correct only if all ranks would have computed the same full tensor. So rule 4 replaces rule 2
wherever the result may depend on a rank's batch, which includes every op that autograd records. Autograd runs above
these rules. It saves the sharded tensor, not a copy, and gives it a plain, full gradient from this rank's batch, which
the engine reduce-scatters. A write cannot turn to rule 4's plain result: see Note [Values that differ between ranks].

A copy to the CPU is the user's own, for any thread or single rank to use, so it also follows rule 4.

Note [Losses that read the head's weight]
A chunked or fused loss uses `head.weight` without calling the head. Under rule 4 each such op unshards the head's unit
as a call would, and runs on the buffer itself. Autograd saves the sharded tensor, so backward does the same. Under
autocast the op is autocast's own cast, to the dtype that is in the buffer. Its result is then a view of the buffer,
which stays in place while autograd holds it. A cast that the user asks for by a method is a real copy.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from lightning_yafsdp._torch_compat import in_backward, set_geometry, storage_id, tree_leaves, tree_map, tree_map_only
from lightning_yafsdp.comm.collectives import as_bytes
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.tensor import provenance, reductions, replay
from lightning_yafsdp.tensor.local_shard import Caller, LocalShard
from lightning_yafsdp.tensor.operators import OpInfo, Rule, classify
from lightning_yafsdp.tensor.provenance import GradientUse, Provenance
from lightning_yafsdp.tensor.sharded import ShardedTensor

Arguments = dict[str, Any]
_ROW_MAJOR_FORMATS = (None, torch.preserve_format, torch.contiguous_format)
_LINEAR_OPS = ("add", "sub", "neg", "copy", "clone", "to_copy")
_LINEAR_REDUCTIONS = (torch.distributed.ReduceOp.SUM.value, torch.distributed.ReduceOp.AVG.value)


def dispatch(func: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    info = classify(func)
    result = _apply(func, info, args, kwargs)
    if info.written and (operand := next(_sharded((*args, *kwargs.values())), None)) is not None:
        operand.local_shard.context.communicator.after_write()
    return result


def _apply(func: Any, info: OpInfo, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    match info.rule:
        case Rule.DECOMPOSE:
            return func.decompose(*args, **kwargs)
        case Rule.VIEW if isinstance(args[0], ShardedTensor):
            return _view(func, args[0], args[1:], kwargs)
        case Rule.NEW:
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        case Rule.LIKE:
            return _like(func, info, args[0], args[1:], kwargs)
        case Rule.INPLACE_VIEW if isinstance(args[0], ShardedTensor):
            return _view_in_place(func, info, args[0], args[1:], kwargs)
        case Rule.UNSCALE:
            return _unscale(func, *args)
        case Rule.ELEMENTWISE if info.is_foreach:
            return _foreach(func, info, info.bind(args, kwargs))
        case Rule.ELEMENTWISE:
            return _elementwise(func, info, info.bind(args, kwargs))
        case Rule.REDUCTION:
            return _reduce(func, info, info.bind(args, kwargs))
    return _run_unsharded(func, info, info.bind(args, kwargs))


def all_gather(shard: LocalShard, reader: str) -> torch.Tensor:
    """Return the flattened full tensor, in new memory. See Note [Reading a temporary on one rank]."""
    flat = shard.context.communicator.gather(shard, optional=replay.can_replay(shard), reader=reader)
    if flat is None:
        assert shard.trace is not None
        flat = shard.trace.replay(lambda source: all_gather(source, reader))
    return flat


def _view(func: Any, base: ShardedTensor, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    if func is torch.ops.aten.detach.default:
        return base.alias(base)
    views = func(_on_meta(base), *args, **kwargs)
    return base.alias(views) if isinstance(views, torch.Tensor) else [base.alias(view) for view in views]


def _view_in_place(func: Any, info: OpInfo, tensor: ShardedTensor, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    if info.name == "detach_":
        return tensor
    if isinstance(tensor, torch.nn.Parameter) or info.name.startswith(("set_", "resize_")):
        raise RuntimeError(
            f"{func} would change the shape or the memory of a tensor in place, which cannot be done with the "
            f"sharded {tensor.local_shard.origin}. Use the form that returns a new tensor, or `copy_`. "
            f"Add and remove parametrizations before or after the run. {SEE_COMPATIBILITY}"
        )
    view = tensor.alias(func(_on_meta(tensor), *args, **kwargs))
    set_geometry(tensor, view)
    tensor.is_view = view.is_view
    return tensor


def _on_meta(tensor: ShardedTensor) -> torch.Tensor:
    shard = tensor.local_shard
    return tensor.view_in(torch.empty(shard.span.numel, dtype=shard.memory.dtype, device="meta"))


def _like(func: Any, info: OpInfo, tensor: ShardedTensor, args: tuple[Any, ...], kwargs: Arguments) -> torch.Tensor:
    communicator, device = tensor.local_shard.context.communicator, kwargs.get("device")
    for_host = communicator.in_run and communicator.caller is not Caller.UPDATE and device and device.type == "cpu"
    if tensor.is_view or for_host or _is_used_by_model(tensor) or kwargs.get("memory_format") not in _ROW_MAJOR_FORMATS:
        return func(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)
    return _result(tensor, func(tensor.local_shard.load(), *args, **kwargs), _derive(info, tensor, list(args)))


def _result(ref: ShardedTensor, local: torch.Tensor, origin: Provenance | None) -> ShardedTensor:
    result = ShardedTensor.like(ref, local)
    result.local_shard.provenance = origin
    return result


def _derive(info: OpInfo, ref: ShardedTensor, operands: list[Any]) -> Provenance | None:
    """Return the provenance of an elementwise result. See Note [Values that differ between ranks]."""
    communicator = ref.local_shard.context.communicator
    in_update = communicator.caller is Caller.UPDATE
    # Such a scalar is a clipping factor or a trust ratio, and checking it would make the host wait in every step.
    trusts_scalars = in_update or (communicator.has_taken_norm and not ref.local_shard.is_parameter)
    inputs: list[Provenance | None] = []
    for value in operands:
        if isinstance(value, ShardedTensor):
            inputs.append(value.local_shard.provenance or (None if in_update else communicator.current_version()))
        elif isinstance(value, torch.Tensor):
            if value.ndim or not trusts_scalars:
                is_due = not (info.written or in_update) or communicator.is_check_due(ref.local_shard)
                inputs.append(provenance.of_plain(value) if is_due else provenance.UNCHECKED)
        elif type(value) in (int, float, complex) and in_update:
            ref.local_shard.context.numbers_of_update.append(value)
        elif type(value) in (int, float, complex):
            inputs.append(provenance.of_constant(value))
    known = [each for each in inputs if each is not None]
    origin = provenance.combine(known) if len(known) > 1 else next(iter(known), None)
    if origin and origin.is_unsynchronized and not _is_linear(info, operands):
        return origin._replace(gradient=GradientUse.NONLINEAR)
    return origin


def _is_linear(info: OpInfo, operands: list[Any]) -> bool:
    """Whether the op only adds, copies or scales its sharded operands."""
    name = info.name.removeprefix("_foreach").strip("_")
    return name in _LINEAR_OPS or (name in ("mul", "div") and next(_sharded(operands[1:]), None) is None)


def _inputs(info: OpInfo, arguments: Arguments) -> list[Any]:
    """The operands that the op's result depends on."""
    return [value for name, value in arguments.items() if name != "out" and not (name == "self" and info.overwrites)]


def _is_used_by_model(tensor: ShardedTensor) -> bool:
    """Whether a result computed from this tensor may be combined with values from the rank's own batch."""
    shard = tensor.local_shard
    return shard.is_parameter and (shard.context.communicator.caller is Caller.MODEL or in_backward())


def _elementwise(func: Any, info: OpInfo, arguments: Arguments) -> Any:
    ref = _find_reference(info, arguments)
    if ref is None:
        return _run_unsharded(func, info, arguments)
    written = [arguments[name] for name in info.names if name in info.written and name in arguments]
    local = {name: _to_local(value, ref) for name, value in arguments.items()}
    shard, origin = ref.local_shard, _derive(info, ref, _inputs(info, arguments))
    if len(written) == 1 and replay.can_replay(shard) and not shard.context.communicator.is_addressable(shard):
        # No other tensor depends on a temporary, so this write only extends its trace.
        _check_synchronized(shard, origin)
        shard.trace, shard.provenance = _trace(func, arguments, ref), origin
        shard.context.snapshots.pop(shard, None)
    else:
        _before_write([(tensor, origin) for tensor in written])
    result = func(**local)
    if written:
        _store(info, arguments, local)
        return written[0] if len(written) == 1 else tuple(written)
    if isinstance(result, tuple):
        return tuple(_result(ref, local, origin) for local in result)
    result = _result(ref, result, origin)
    result.local_shard.trace = _trace(func, arguments, ref)
    return result


def _store(info: OpInfo, arguments: Arguments, local: Arguments) -> None:
    """Copy what the op has written back to the host, for the operands that are offloaded."""
    for name in info.written & arguments.keys():
        if isinstance(tensor := arguments[name], ShardedTensor):
            tensor.local_shard.store(local[name])


def _trace(func: Any, arguments: Arguments, ref: ShardedTensor) -> replay.OpTrace | None:
    """Return an elementwise op's trace, or None if it runs in an optimizer or cannot run on flat tensors."""
    context = ref.local_shard.context
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    if context.communicator.caller is Caller.UPDATE:
        return None
    if not all(_sharded_like(t, ref) if isinstance(t, ShardedTensor) else not t.ndim for t in tensors):
        return None
    sharded = {name: value for name, value in arguments.items() if isinstance(value, ShardedTensor)}
    operands = {name: replay.as_operand(value.local_shard, context.writes) for name, value in sharded.items()}
    return replay.record(func, arguments | operands, context.writes)


def _foreach(func: Any, info: OpInfo, arguments: Arguments) -> Any:
    """Run a foreach op or a fused optimizer as one elementwise op for each row, which is one index of its lists."""
    lists = [name for name, value in arguments.items() if isinstance(value, list | tuple) and value]
    others = {name: value for name, value in arguments.items() if name not in lists}
    if next(_sharded(others), None) is not None:
        return _run_unsharded(func, info, arguments)
    rows = [dict(zip(lists, row, strict=True)) for row in zip(*(arguments[name] for name in lists), strict=True)]
    refs = [_find_reference(info, row) for row in rows]
    origins = [
        None if ref is None else _derive(info, ref, _inputs(info, row | others))
        for row, ref in zip(rows, refs, strict=True)
    ]
    written = [name for name in lists if name in info.written]
    _before_write([(row[name], origin) for row, origin in zip(rows, origins, strict=True) for name in written])
    # If any row needs an all-gather or a copy from the host, the rows run one by one, which saves memory.
    if not all(map(_is_local_row, rows, refs)):
        results = [_foreach_row(func, info, others, *each) for each in zip(rows, refs, origins, strict=True)]
        return None if info.written else [result[0] for result in results]
    local = {name: [_to_local(row[name], ref) for row, ref in zip(rows, refs, strict=True)] for name in lists}
    results = func(**local, **others)
    return None if info.written else list(map(_result, refs, results, origins))  # type: ignore[arg-type]


def _is_local_row(row: Arguments, ref: ShardedTensor | None) -> bool:
    return ref is not None and all(_sharded_like(t, ref) and not t.local_shard.is_offloaded for t in _sharded(row))


def _foreach_row(
    func: Any, info: OpInfo, others: Arguments, row: Arguments, ref: ShardedTensor | None, origin: Provenance | None
) -> Any:
    if ref is None:
        return _run_unsharded(func, info, {name: [value] for name, value in row.items()} | others)
    local = {name: _to_local(value, ref) for name, value in row.items()}
    results = func(**{name: [value] for name, value in local.items()}, **others)
    _store(info, row, local)
    return None if info.written else [_result(ref, results[0], origin)]


def _find_reference(info: OpInfo, arguments: Arguments) -> ShardedTensor | None:
    """Return the operand on whose local shard an elementwise op can run, or None if the op must all-gather."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    written = [tensor for name, tensor in tensors.items() if name in info.written]
    ref = written[0] if written else next((t for t in tensors.values() if isinstance(t, ShardedTensor)), None)
    if not isinstance(ref, ShardedTensor) or ref.is_view or arguments.get("memory_format") not in _ROW_MAJOR_FORMATS:
        return None
    if not all(_sharded_like(tensor, ref) for tensor in written):
        return None
    shape = ref.shape
    if any(t.shape != shape and torch.broadcast_shapes(t.shape, shape) != shape for t in tensors.values()):
        return None
    if written or (shape and ref.local_shard.context.communicator.caller is Caller.UPDATE):
        return ref
    # A result of one element is often logged, and read later by rank 0 alone, so it must be a plain tensor. The
    # exception is Lightning's teardown, which moves every parameter to the CPU: after a failure, the other ranks are
    # not there for an all-gather.
    in_run, device = ref.local_shard.context.communicator.in_run, arguments.get("device")
    if shape.numel() == 1 and (in_run or device in (None, ref.device)):
        return None
    if in_run and (ref.is_host_copy or (device is not None and device.type == "cpu")):
        return None
    for tensor in tensors.values():
        if tensor.requires_grad and torch.is_grad_enabled():
            return None
        if isinstance(tensor, ShardedTensor):
            if _is_used_by_model(tensor):
                return None
        elif tensor.ndim or any(operand.local_shard.is_parameter for operand in _sharded(tensors)):
            # A plain operand may differ between ranks. Only a scalar that is applied to no parameter is trusted to
            # be the same, because with a gradient it is a clipping factor.
            return None
    return ref


def _sharded_like(tensor: Any, ref: ShardedTensor) -> bool:
    return tensor is ref or (
        isinstance(tensor, ShardedTensor)
        and not tensor.is_view
        and tensor.shape == ref.shape
        and tensor.local_shard.splits_like(ref.local_shard)
    )


def _to_local(value: Any, ref: Any) -> Any:
    """Return the part of an operand that corresponds to the reference's local shard."""
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, ShardedTensor):
        if _sharded_like(value, ref):
            return value.local_shard.load()
        value = value.unsharded()
    if value.is_sparse:
        value = value.to_dense()
    return ref.local_shard.slice_of(value.expand(ref.shape)) if value.ndim else value


def _unscale(func: Any, gradients: list[torch.Tensor], found_inf: torch.Tensor, scale: torch.Tensor) -> None:
    _before_write([(g, g.local_shard.provenance) for g in _sharded(gradients)])
    on_device = []
    for gradient in gradients:
        if not isinstance(gradient, ShardedTensor):
            on_device.append(gradient)
        elif (shard := gradient.local_shard).is_offloaded:
            func([loaded := shard.load()], found_inf, scale)
            shard.store(loaded)
        else:
            on_device.append(shard.memory)
    if on_device:
        func(on_device, found_inf, scale)
    next(_sharded(gradients)).local_shard.context.communicator.all_reduce_overflow(found_inf)


def _reduce(func: Any, info: OpInfo, arguments: Arguments) -> Any:
    name = func.overloadpacket.__name__
    tensors = list(arguments["self"]) if info.is_foreach else [arguments["self"]]
    reduction = reductions.recognize(name, arguments, tensors)
    sharded = [t for t in tensors if isinstance(t, ShardedTensor) and not t.is_view]
    results: dict[int, torch.Tensor] = {}
    if reduction is not None and sharded:
        shards = [tensor.local_shard for tensor in sharded]
        optional = any(replay.can_replay(shard) for shard in shards)
        values = shards[0].context.communicator.reduce(shards, reduction, optional=optional)
        if values is not None:
            if name == "mean":
                values = values / tensors[0].numel()
            dtypes = [arguments.get("dtype") or reductions.result_dtype(name, t.dtype) for t in sharded]
            cast = {dtype: values.to(sharded[0].device, dtype).unbind() for dtype in set(dtypes)}
            results = {id(t): cast[dtype][i] for i, (t, dtype) in enumerate(zip(sharded, dtypes, strict=True))}
    if not info.is_foreach:
        return results[id(tensors[0])].clone() if results else _run_unsharded(func, info, arguments)
    return [
        results[id(t)] if id(t) in results else _run_unsharded(func, info, arguments | {"self": [t]})[0]
        for t in tensors
    ]


def _run_unsharded(func: Any, info: OpInfo, arguments: Arguments) -> Any:
    """Apply rule 4 of Note [Dispatch rules]."""
    written = list(_sharded([value for name, value in arguments.items() if name in info.written]))
    flats: dict[LocalShard, torch.Tensor] = {}
    originals: dict[int, ShardedTensor] = {}
    only_reads, in_buffers = not written, set()

    def unshard(value: ShardedTensor) -> torch.Tensor:
        if only_reads and (full := _read_in_buffer(info, arguments, value)) is not None:
            in_buffers.add(storage_id(full))
            return full
        if value.local_shard not in flats:
            flats[value.local_shard] = all_gather(value.local_shard, info.name)
        full = value.view_in(flats[value.local_shard])
        originals[id(full)] = value
        return full

    full_arguments = tree_map_only(ShardedTensor, unshard, arguments)
    if func.namespace == "c10d":
        result, changed = _run_collective(func, info, full_arguments, flats)
        written = [tensor for tensor in written if tensor.local_shard in changed]
    elif in_buffers and (cast := _cast_as_view(info, arguments)) is not None:
        return cast
    else:
        result = func(**full_arguments)
    if in_buffers:  # An op may return its operand, though its schema does not say so.
        result = tree_map_only(torch.Tensor, lambda t: t.clone() if _storage_of(t) in in_buffers else t, result)
    if not info.written:
        return result
    is_unsynchronized = any(shard.provenance and shard.provenance.is_unsynchronized for shard in flats)
    gradient = GradientUse.NONLINEAR if is_unsynchronized else GradientUse.NONE
    targets, writes = {tensor.local_shard: tensor for tensor in written}, []
    for shard, tensor in targets.items():
        is_due = shard.context.communicator.is_check_due(shard)
        origin = provenance.of_plain(flats[shard]) if is_due else provenance.UNCHECKED
        writes.append((tensor, origin._replace(gradient=gradient)))
    _before_write(writes)
    for shard in targets:
        shard.memory.copy_(shard.slice_of(flats[shard]), non_blocking=shard.is_offloaded)
    return tree_map(lambda value: originals.get(id(value), value), result)


def _read_in_buffer(info: OpInfo, arguments: Arguments, value: ShardedTensor) -> torch.Tensor | None:
    """Return a parameter, or a view of one, as it is gathered, if that serves the op."""
    shard = value.local_shard
    if not _is_used_by_model(value) or value.dtype != shard.memory.dtype:
        return None
    dtype, is_cast = value.dtype, info.name == "_to_copy"
    if is_cast:
        dtype = arguments.get("dtype") or dtype
    elif info.rule is Rule.ALL_GATHER:  # Under `param_dtype`, a product needs the weight in its other operand's dtype.
        plain = (t for t in arguments.values() if isinstance(t, torch.Tensor) and not isinstance(t, ShardedTensor))
        dtype = next((t.dtype for t in plain if t.is_floating_point()), dtype)
    read = partial(shard.context.communicator.read_in_buffer, shard, reader=info.name, is_cast=is_cast)
    flat = read(dtype)
    if flat is None and dtype != value.dtype:
        flat = read(value.dtype)
    return None if flat is None else flat.as_strided(value.shape, value.stride(), value.storage_offset())


def _cast_as_view(info: OpInfo, arguments: Arguments) -> torch.Tensor | None:
    """See Note [Losses that read the head's weight]."""
    if info.name != "_to_copy" or arguments.keys() != {"self", "dtype"}:
        return None
    value, dtype = arguments["self"], arguments["dtype"]
    full = None if dtype == value.dtype else value.local_shard.context.communicator.view_for_cast(value.local_shard)
    if full is None or full.dtype != dtype:
        return None
    with torch.overrides.enable_reentrant_dispatch():  # So that it shares the version, and a write is noticed.
        cast = full.as_strided(value.shape, value.stride(), value.storage_offset()).detach()
    cast.views_buffer = True  # type: ignore[attr-defined]
    return cast


def _storage_of(tensor: torch.Tensor) -> int | None:
    return storage_id(tensor) if tensor.layout == torch.strided and not tensor.is_nested else None


def _run_collective(
    func: Any, info: OpInfo, arguments: Arguments, flats: dict[LocalShard, torch.Tensor]
) -> tuple[Any, list[LocalShard]]:
    """Run a torch.distributed op on the full tensors, and return the shards that it has changed too. A write needs all
    ranks, and the source of a broadcast may be the only one that has passed a sharded tensor."""
    first = next(iter(flats))
    first.context.communicator.before_collective(first)
    if info.name == "send":  # It changes nothing, and to wait for it could block a ring of sends.
        return func(**arguments), []
    before = {shard: flat.clone() for shard, flat in flats.items()}
    result = func(**arguments)
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None and (work := torch.distributed.Work.unbox(work)) is not None:
        work.wait()
    if info.name.startswith("allreduce") and arguments["reduce_op"].op() in _LINEAR_REDUCTIONS:
        for shard in flats:
            if shard.provenance and shard.provenance.gradient is GradientUse.LINEAR:  # It is averaged by hand.
                shard.provenance = shard.provenance._replace(gradient=GradientUse.NONE)
    return result, [shard for shard, flat in flats.items() if not torch.equal(as_bytes(flat), as_bytes(before[shard]))]


def _before_write(tensors: Sequence[tuple[Any, Provenance | None]]) -> None:
    """Each tensor comes with the provenance of its new values."""
    writes = [(tensor.local_shard, origin) for tensor, origin in tensors if isinstance(tensor, ShardedTensor)]
    for shard, origin in writes:
        _check_synchronized(shard, origin)
    if writes:
        context = writes[0][0].context
        context.communicator.before_write(writes)
        context.mark_written()


def _check_synchronized(target: LocalShard, origin: Provenance | None) -> None:
    if origin and origin.is_unsynchronized and not (target.provenance and target.provenance.is_unsynchronized):
        name = target.origin if target.is_parameter else f"a tensor that is sharded like {target.origin}"
        raise provenance.unsynchronized_error(name)


def _sharded(values: Any) -> Iterator[ShardedTensor]:
    """Yield the sharded operands. Only nested lists go through pytree, which is too slow for every op of a step."""
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, ShardedTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, ShardedTensor))
