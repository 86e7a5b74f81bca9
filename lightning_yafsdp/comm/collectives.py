"""The transports: all-gather and reduce-scatter of flat tensors, in place, in the way that suits each backend."""

from abc import ABC, abstractmethod

import torch
import torch.distributed as dist

from lightning_yafsdp.plan.span import Span

# torch 2.13 renames these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Collectives(ABC):
    """Each call runs on the current stream. `full` has a chunk for each rank of the shard group, and `shard` is one."""

    def __init__(self, shard_group: dist.ProcessGroup, replica_group: dist.ProcessGroup | None) -> None:
        self._group, self._replica_group = shard_group, replica_group
        self._rank, self._size = shard_group.rank(), shard_group.size()

    def allocate(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return zeroed memory for shards and buffers. It outlives a step, so it must not be an inference tensor."""
        with torch.inference_mode(False):
            return torch.zeros(count, dtype=dtype, device=device)

    @abstractmethod
    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        """Fill `full` with every rank's shard. The shard may have another dtype, and be stored on another device."""

    @abstractmethod
    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, *, accumulate: bool, all_reduce: bool) -> None:
        """Set `shard` to its chunk of the shard group's mean of `full`, or add that to it. This overwrites `full`.

        With `all_reduce`, the result is also averaged over the replicas, before it is rounded to the shard's dtype.
        """

    def reserve(self, shard: torch.Tensor, dtype: torch.dtype, *, accumulate: bool) -> None:  # noqa: B027
        """Allocate, on the compute stream, the staging memory that such a reduce-scatter will need."""

    def all_reduce_replicas(self, shard: torch.Tensor) -> None:
        """Average the shard over the ranks that hold the same shard in other shard groups."""
        assert self._replica_group is not None
        dist.all_reduce(shard, group=self._replica_group)
        shard.div_(self._replica_group.size())

    def all_reduce(self, partial: torch.Tensor, *, maximum: bool) -> None:
        """Take the sum or the maximum over the shard group."""
        dist.all_reduce(partial, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, group=self._group)

    def gather_tensor(self, local: torch.Tensor, span: Span) -> torch.Tensor:
        """Return one full tensor, in new memory."""
        return gather_tensor(local, span, self._group, self._rank)

    def _own_chunk(self, full: torch.Tensor) -> torch.Tensor:
        length = full.numel() // self._size
        return full.narrow(0, self._rank * length, length)

    def _store_mean(self, shard: torch.Tensor, total: torch.Tensor, accumulate: bool, all_reduce: bool) -> None:
        if all_reduce:
            if accumulate:  # What the shard holds may differ between the replicas too.
                total.add_(shard, alpha=self._size)
                accumulate = False
            self.all_reduce_replicas(total)
        if accumulate:
            shard.add_(total, alpha=1 / self._size)
        elif shard.dtype == total.dtype:
            torch.div(total, self._size, out=shard)
        else:
            shard.copy_(total.div_(self._size))


class NativeCollectives(Collectives):
    """The backend's own collectives, in place: the rank's chunk of `full` is the input or output, as NCCL allows."""

    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        if full.dtype != shard.dtype or full.device != shard.device:
            shard = self._own_chunk(full).copy_(shard, non_blocking=True)
        _all_gather(as_bytes(full), as_bytes(shard), group=self._group)

    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, *, accumulate: bool, all_reduce: bool) -> None:
        total = self._own_chunk(full)
        _reduce_scatter(_as_real(total), _as_real(full), group=self._group)
        self._store_mean(shard, total, accumulate, all_reduce)


class DirectCollectives(Collectives):
    """Sends and receives straight into place. Gloo's own collectives stage through temporaries, and are much slower."""

    def __init__(self, shard_group: dist.ProcessGroup, replica_group: dist.ProcessGroup | None) -> None:
        super().__init__(shard_group, replica_group)
        self._staging = torch.empty(0, dtype=torch.uint8)
        self._send, self._recv = shard_group.send, shard_group.recv  # The engine patches these later.
        # In each round every rank sends to one peer and receives from another.
        self._rounds = [((self._rank + n) % self._size, (self._rank - n) % self._size) for n in range(1, self._size)]

    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        chunks = full.chunk(self._size)
        pending = [self._recv([chunks[source]], source, 0) for _, source in self._rounds]
        own = chunks[self._rank].copy_(shard)
        pending += [self._send([own], target, 0) for target, _ in self._rounds]
        for work in pending:
            work.wait()

    def reserve(self, shard: torch.Tensor, dtype: torch.dtype, *, accumulate: bool) -> None:
        size = shard.numel() * dtype.itemsize
        if self._rounds and (accumulate or shard.dtype != dtype) and self._staging.numel() < size:
            with torch.inference_mode(False):
                self._staging = torch.empty(size, dtype=torch.uint8)

    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, *, accumulate: bool, all_reduce: bool) -> None:
        chunks = full.chunk(self._size)
        total = chunks[self._rank]
        inbox = shard  # A shard that is about to be overwritten can receive, which saves the staging memory.
        if self._rounds and (accumulate or shard.dtype != full.dtype):
            inbox = self._staging[: total.nbytes].view(full.dtype)
        for target, source in self._rounds:
            for work in (self._recv([inbox], source, 0), self._send([chunks[target]], target, 0)):
                work.wait()
            total.add_(inbox)
        self._store_mean(shard, total, accumulate, all_reduce)


def gather_tensor(local: torch.Tensor, span: Span, group: dist.ProcessGroup, shard_rank: int) -> torch.Tensor:
    """Put one tensor together from the first ranks of `group`, each of which passes its local shard."""
    owners = span.owners()
    if len(owners) > 4:  # One all-gather of padded chunks is then faster than a broadcast from each owner.
        chunks = local.new_empty(group.size(), span.chunk)
        start = (span.offset + span.of(shard_rank).start) % span.chunk
        if group.rank() in owners:
            chunks[group.rank(), start : start + local.numel()] = local
        _all_gather(as_bytes(chunks.view(-1)), as_bytes(chunks[group.rank()]), group=group)
        return chunks.view(-1)[span.offset : span.offset + span.numel].clone()
    full = local.new_empty(span.numel)
    for owner in owners:
        held = span.of(owner)
        part = full[held.start : held.stop]
        if owner == group.rank():
            part.copy_(local)
        dist.broadcast(as_bytes(part), group=group, group_src=owner)
    return full


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends support only some dtypes, and a collective that only moves data needs none."""
    return tensor.view(torch.uint8)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
