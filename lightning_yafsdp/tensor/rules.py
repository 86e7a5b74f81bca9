"""What an operator does with sharded operands.

Note [Rules]
1. A view is lazy: it is the same piece, with other sizes and strides.
2. An elementwise operator runs on the local ranges. Other operands are gathered if need be, broadcast, and cut.
3. A reduction over the whole tensor runs locally, and the ranks combine their results.
4. Anything else gathers, runs, and writes back what it changed.

A sharded result is right only if all ranks would have computed the same whole. So rule 2 gives way to rule 4 wherever
the result may depend on a rank's batch, which includes whatever autograd records. Autograd itself sits above these
rules. It saves the sharded tensor, not a copy, and brings a plain, local gradient to it, which the engine reduces.
"""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_yafsdp.tensor import derivations, reductions
from lightning_yafsdp.tensor.operators import Operator, Rule, classify
from lightning_yafsdp.tensor.piece import Piece, Stage
from lightning_yafsdp.tensor.private import in_backward, tree_leaves, tree_map
from lightning_yafsdp.tensor.sharded import Sharded

Arguments = dict[str, Any]
_KEEPS_ORDER = (None, torch.preserve_format, torch.contiguous_format)


def dispatch(func: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    operator = classify(func)
    result = _apply(func, operator, args, kwargs)
    if operator.written and (operand := next(_sharded((*args, *kwargs.values())), None)) is not None:
        operand.piece.context.peers.after_write()
    return result


def _apply(func: Any, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    match operator.rule:
        case Rule.DECOMPOSE:
            return func.decompose(*args, **kwargs)
        case Rule.VIEW if isinstance(args[0], Sharded):
            return _view(func, args[0], args[1:], kwargs)
        case Rule.NO_DATA:
            return func(args[0].piece.local.new_empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
        case Rule.LIKE:
            return _like(func, args[0], args[1:], kwargs)
        case Rule.RESHAPE_IN_PLACE if isinstance(args[0], Sharded):
            if func is torch.ops.aten.detach_.default:
                return args[0]
            raise RuntimeError(
                f"{func} would change the shape or the memory of a tensor in place, which cannot be done with the "
                f"sharded {args[0].piece.origin}. Use the form that returns a new tensor, or `copy_`. Add and remove "
                "parametrizations before or after the run."
            )
        case Rule.UNSCALE:
            return _unscale(func, *args)
        case Rule.ELEMENTWISE if operator.over_lists:
            return _elementwise_lists(func, operator, operator.bind(args, kwargs))
        case Rule.ELEMENTWISE:
            return _elementwise(func, operator, operator.bind(args, kwargs))
        case Rule.REDUCTION:
            return _reduce(func, operator, operator.bind(args, kwargs))
    return _on_wholes(func, operator, operator.bind(args, kwargs))


def gather(piece: Piece) -> torch.Tensor:
    """The flat whole of a piece, in new memory."""
    flat = piece.context.peers.gather(piece, optional=derivations.can_replay(piece))
    if flat is None:
        assert piece.derivation is not None
        flat = piece.derivation.replay(gather)
    return flat


def _view(func: Any, base: Sharded, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    if func is torch.ops.aten.detach.default:
        return base.alias(base)
    piece = base.piece
    views = func(base.within(torch.empty(piece.span.numel, dtype=piece.local.dtype, device="meta")), *args, **kwargs)
    return base.alias(views) if isinstance(views, torch.Tensor) else [base.alias(view) for view in views]


def _like(func: Any, model: Sharded, args: tuple[Any, ...], kwargs: Arguments) -> torch.Tensor:
    if model.is_view or _may_meet_a_batch(model) or kwargs.get("memory_format") not in _KEEPS_ORDER:
        return func(torch.empty(model.shape, dtype=model.dtype, device=model.device), *args, **kwargs)
    return Sharded.like(model, func(model.piece.local, *args, **kwargs))


def _may_meet_a_batch(tensor: Sharded) -> bool:
    return tensor.piece.is_parameter and (tensor.piece.context.peers.stage is Stage.MODEL or in_backward())


def _elementwise(func: Any, operator: Operator, arguments: Arguments) -> Any:
    anchor = _anchor(operator, arguments)
    if anchor is None:
        return _on_wholes(func, operator, arguments)
    written = [arguments[name] for name in operator.names if name in operator.written and name in arguments]
    local = {name: _local(value, anchor) for name, value in arguments.items()}
    piece = anchor.piece
    if len(written) == 1 and derivations.can_replay(piece) and not piece.context.peers.is_named(piece):
        # Nothing else depends on a temporary, so this write only lengthens its derivation.
        piece.derivation = _derive(func, arguments, anchor)
        piece.context.snapshots.pop(piece, None)
    else:
        _before_write(written)
    result = func(**local)
    if written:
        return written[0] if len(written) == 1 else tuple(written)
    if isinstance(result, tuple):
        return tuple(Sharded.like(anchor, local) for local in result)
    result = Sharded.like(anchor, result)
    result.piece.derivation = _derive(func, arguments, anchor)
    return result


def _derive(func: Any, arguments: Arguments, anchor: Sharded) -> derivations.Derivation | None:
    context = anchor.piece.context
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    if context.peers.stage is Stage.UPDATE:
        return None
    if not all(_fits(tensor, anchor) if isinstance(tensor, Sharded) else not tensor.ndim for tensor in tensors):
        return None
    pieces = {name: value.piece if isinstance(value, Sharded) else value for name, value in arguments.items()}
    return derivations.record(func, pieces, context.writes)


def _elementwise_lists(func: Any, operator: Operator, arguments: Arguments) -> Any:
    """A foreach operator or fused optimizer: one elementwise operator for each row of its lists."""
    lists = [name for name, value in arguments.items() if isinstance(value, list | tuple) and value]
    others = {name: value for name, value in arguments.items() if name not in lists}
    if next(_sharded(others), None) is not None:
        return _on_wholes(func, operator, arguments)
    rows = [dict(zip(lists, row, strict=True)) for row in zip(*(arguments[name] for name in lists), strict=True)]
    anchors = [_anchor(operator, row) for row in rows]
    written = [row[name] for row in rows for name in lists if name in operator.written]
    # A row that has to gather goes on its own, so that only one whole tensor exists at a time.
    if not all(a is not None and all(_fits(t, a) for t in _sharded(row)) for row, a in zip(rows, anchors, strict=True)):
        _before_write(written)
        results = [_one_row(func, operator, row, others, anchor) for row, anchor in zip(rows, anchors, strict=True)]
        return None if operator.written else [result[0] for result in results]
    _before_write(written)
    local = {name: [_local(row[name], a) for row, a in zip(rows, anchors, strict=True)] for name in lists}
    results = func(**local, **others)
    return None if operator.written else [Sharded.like(a, r) for a, r in zip(anchors, results, strict=True)]  # type: ignore[arg-type]


def _one_row(func: Any, operator: Operator, row: Arguments, others: Arguments, anchor: Sharded | None) -> Any:
    if anchor is None:
        return _on_wholes(func, operator, {name: [value] for name, value in row.items()} | others)
    results = func(**{name: [_local(value, anchor)] for name, value in row.items()}, **others)
    return None if operator.written else [Sharded.like(anchor, results[0])]


def _anchor(operator: Operator, arguments: Arguments) -> Sharded | None:
    """The operand whose range the operator can run on, if there is one."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    written = [tensor for name, tensor in tensors.items() if name in operator.written]
    anchor = written[0] if written else next((t for t in tensors.values() if isinstance(t, Sharded)), None)
    if not isinstance(anchor, Sharded) or anchor.is_view or arguments.get("memory_format") not in _KEEPS_ORDER:
        return None
    if not all(_fits(tensor, anchor) for tensor in written):
        return None
    shape = anchor.shape
    if any(t.shape != shape and torch.broadcast_shapes(t.shape, shape) != shape for t in tensors.values()):
        return None
    if written or (shape and anchor.piece.context.peers.stage is Stage.UPDATE):
        return anchor
    # Results of one element get logged, and read later by rank 0 alone, so they are whole. But Lightning's teardown
    # moves every parameter to the CPU, and after a failure the other ranks are not there to gather it.
    is_moved = not anchor.piece.context.peers.in_run and arguments.get("device") not in (None, anchor.device)
    if shape.numel() == 1 and not is_moved:
        return None
    for tensor in tensors.values():
        if tensor.requires_grad and torch.is_grad_enabled():
            return None
        if isinstance(tensor, Sharded):
            if _may_meet_a_batch(tensor):
                return None
        elif tensor.ndim or any(operand.piece.is_parameter for operand in _sharded(tensors)):
            return None  # A number that meets a gradient is a clipping factor. One that meets a weight may be any.
    return anchor


def _fits(tensor: Any, anchor: Sharded) -> bool:
    return tensor is anchor or (
        isinstance(tensor, Sharded)
        and not tensor.is_view
        and tensor.shape == anchor.shape
        and tensor.piece.splits_like(anchor.piece)
    )


def _local(value: Any, anchor: Any) -> Any:
    """The part of an operand that meets the anchor's range."""
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Sharded):
        if _fits(value, anchor):
            return value.piece.local
        value = value.whole()
    if value.is_sparse:
        value = value.to_dense()
    return anchor.piece.cut(value.expand(anchor.shape)) if value.ndim else value


def _unscale(func: Any, gradients: list[torch.Tensor], found_inf: torch.Tensor, scale: torch.Tensor) -> None:
    _before_write(gradients)
    func([g.piece.local if isinstance(g, Sharded) else g for g in gradients], found_inf, scale)
    next(_sharded(gradients)).piece.context.peers.combine_overflow(found_inf)


def _reduce(func: Any, operator: Operator, arguments: Arguments) -> Any:
    name = func.overloadpacket.__name__
    tensors = list(arguments["self"]) if operator.over_lists else [arguments["self"]]
    reduction = reductions.recognise(name, arguments, tensors)
    whole_pieces = [t for t in tensors if isinstance(t, Sharded) and not t.is_view]
    results: dict[int, torch.Tensor] = {}
    if reduction is not None and whole_pieces:
        pieces = [tensor.piece for tensor in whole_pieces]
        optional = any(derivations.can_replay(piece) for piece in pieces)
        values = pieces[0].context.peers.summarize(pieces, reduction, optional=optional)
        if values is not None:
            if name == "mean":
                values = values / tensors[0].numel()
            dtypes = [arguments.get("dtype") or reductions.result_dtype(name, t.dtype) for t in whole_pieces]
            cast = {dtype: values.to(whole_pieces[0].device, dtype).unbind() for dtype in set(dtypes)}
            results = {id(t): cast[dtype][i] for i, (t, dtype) in enumerate(zip(whole_pieces, dtypes, strict=True))}
    if not operator.over_lists:
        return results[id(tensors[0])].clone() if results else _on_wholes(func, operator, arguments)
    return [
        results[id(t)] if id(t) in results else _on_wholes(func, operator, arguments | {"self": [t]})[0]
        for t in tensors
    ]


def _on_wholes(func: Any, operator: Operator, arguments: Arguments) -> Any:
    written = list(_sharded([value for name, value in arguments.items() if name in operator.written]))
    flats: dict[Piece, torch.Tensor] = {}
    stand_ins: dict[int, Sharded] = {}

    def to_whole(value: Any) -> Any:
        if not isinstance(value, Sharded):
            return value
        if value.piece not in flats:
            flats[value.piece] = gather(value.piece)
        whole = value.within(flats[value.piece])
        stand_ins[id(whole)] = value
        return whole

    wholes = tree_map(to_whole, arguments)
    if func.namespace == "c10d":
        written[0].piece.context.peers.before_collective(written[0].piece)
    result = func(**wholes)
    if not written:
        return result
    if func.namespace == "c10d":
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None and (work := torch.distributed.Work.unbox(work)) is not None:
            work.wait()
    _before_write(written)
    for piece in dict.fromkeys(tensor.piece for tensor in written):
        piece.local.copy_(piece.cut(flats[piece]))
    return tree_map(lambda value: stand_ins.get(id(value), value), result)


def _before_write(tensors: list[Any]) -> None:
    pieces = [tensor.piece for tensor in tensors if isinstance(tensor, Sharded)]
    if pieces:
        pieces[0].context.peers.before_write(pieces)
        pieces[0].context.note_write()


def _sharded(values: Any) -> Iterator[Sharded]:
    flat = values.values() if isinstance(values, dict) else values
    for value in flat:
        if isinstance(value, Sharded):
            yield value
        elif isinstance(value, list | tuple):
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, Sharded))
