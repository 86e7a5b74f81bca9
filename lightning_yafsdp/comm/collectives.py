"""Gather and reduce flat tensors in place, in the way that suits the backend."""

from abc import ABC, abstractmethod

import torch
import torch.distributed as dist

from lightning_yafsdp.plan.span import Span

# torch 2.13 renames the two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Collectives(ABC):
    """Each call runs on the current stream. `whole` has one chunk per rank of the shard group; `shard` is one chunk."""

    def __init__(self, sharing: dist.ProcessGroup, replicating: dist.ProcessGroup | None) -> None:
        self._group = sharing
        self._replicating = replicating
        self._rank, self._size = sharing.rank(), sharing.size()

    @abstractmethod
    def gather(self, whole: torch.Tensor, shard: torch.Tensor) -> None:
        """Fill `whole` with every rank's shard, cast to its dtype."""

    @abstractmethod
    def reduce(self, shard: torch.Tensor, whole: torch.Tensor, *, accumulate: bool, across_groups: bool) -> None:
        """Set `shard` to its chunk of the ranks' mean of `whole`, or add that. `whole` is spent afterwards. With
        `across_groups` the mean includes the other shard groups, before it is rounded to the shard's dtype."""

    def reserve(self, shard: torch.Tensor, dtype: torch.dtype, *, accumulate: bool) -> None:  # noqa: B027
        """Allocate, on the compute stream, whatever such a reduce will need."""

    def average_replicas(self, shard: torch.Tensor) -> None:
        assert self._replicating is not None
        dist.all_reduce(shard, group=self._replicating)
        shard.div_(self._replicating.size())

    def fetch(self, local: torch.Tensor, span: Span) -> torch.Tensor:
        """One tensor, whole, in new memory."""
        return fetch(local, span, self._group, self._rank)

    def combine(self, partial: torch.Tensor, *, maximum: bool) -> None:
        dist.all_reduce(partial, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, group=self._group)

    def _chunk(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        length = whole.numel() // self._size
        return whole.narrow(0, rank * length, length)

    def _store_mean(self, shard: torch.Tensor, total: torch.Tensor, accumulate: bool, across_groups: bool) -> None:
        if across_groups:
            if accumulate:  # What the shard holds may differ between the groups too.
                total.add_(shard, alpha=self._size)
                accumulate = False
            self.average_replicas(total)
        if accumulate:
            shard.add_(total, alpha=1 / self._size)
        elif shard.dtype == total.dtype:
            torch.div(total, self._size, out=shard)
        else:
            shard.copy_(total.div_(self._size))


class NativeCollectives(Collectives):
    """The backend's own collectives, in place: the rank's chunk of `whole` is the input or output, as NCCL allows."""

    def gather(self, whole: torch.Tensor, shard: torch.Tensor) -> None:
        if whole.dtype != shard.dtype:
            shard = self._chunk(whole, self._rank).copy_(shard)
        _all_gather(as_bytes(whole), as_bytes(shard), group=self._group)

    def reduce(self, shard: torch.Tensor, whole: torch.Tensor, *, accumulate: bool, across_groups: bool) -> None:
        total = self._chunk(whole, self._rank)
        _reduce_scatter(_as_real(total), _as_real(whole), group=self._group)
        self._store_mean(shard, total, accumulate, across_groups)


class DirectCollectives(Collectives):
    """Sends and receives straight into place. Gloo's own collectives stage through temporaries, and are much slower."""

    def __init__(self, sharing: dist.ProcessGroup, replicating: dist.ProcessGroup | None) -> None:
        super().__init__(sharing, replicating)
        self._staging = torch.empty(0, dtype=torch.uint8)
        # In each round every rank sends to one peer and receives from another.
        self._rounds = [((self._rank + n) % self._size, (self._rank - n) % self._size) for n in range(1, self._size)]

    def gather(self, whole: torch.Tensor, shard: torch.Tensor) -> None:
        chunks = whole.chunk(self._size)
        pending = [self._group.recv([chunks[source]], source, 0) for _, source in self._rounds]
        own = chunks[self._rank].copy_(shard)
        pending += [self._group.send([own], target, 0) for target, _ in self._rounds]
        for work in pending:
            work.wait()

    def reserve(self, shard: torch.Tensor, dtype: torch.dtype, *, accumulate: bool) -> None:
        size = shard.numel() * dtype.itemsize
        if self._rounds and (accumulate or shard.dtype != dtype) and self._staging.numel() < size:
            with torch.inference_mode(False):
                self._staging = torch.empty(size, dtype=torch.uint8)

    def reduce(self, shard: torch.Tensor, whole: torch.Tensor, *, accumulate: bool, across_groups: bool) -> None:
        chunks = whole.chunk(self._size)
        total = chunks[self._rank]
        inbox = shard  # A shard that is about to be overwritten can receive, which spares the staging memory.
        if self._rounds and (accumulate or shard.dtype != whole.dtype):
            inbox = self._staging[: total.nbytes].view(whole.dtype)
        for target, source in self._rounds:
            for work in (
                self._group.recv([inbox], source, 0),
                self._group.send([chunks[target]], target, 0),
            ):
                work.wait()
            total.add_(inbox)
        self._store_mean(shard, total, accumulate, across_groups)


def fetch(local: torch.Tensor, span: Span, group: dist.ProcessGroup, shard_rank: int) -> torch.Tensor:
    """Put one tensor together from the first ranks of `group`, each of which passes its range."""
    owners = span.owners()
    if len(owners) > 4:  # One gather of equal pieces then beats a broadcast from each owner.
        pieces = local.new_empty(group.size(), span.chunk)
        start = (span.offset + span.of(shard_rank).start) % span.chunk
        if group.rank() in owners:
            pieces[group.rank(), start : start + local.numel()] = local
        _all_gather(as_bytes(pieces.view(-1)), as_bytes(pieces[group.rank()]), group=group)
        return pieces.view(-1)[span.offset : span.offset + span.numel].clone()
    whole = local.new_empty(span.numel)
    for owner in owners:
        held = span.of(owner)
        part = whole[held.start : held.stop]
        if owner == group.rank():
            part.copy_(local)
        dist.broadcast(as_bytes(part), group=group, group_src=owner)
    return whole


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends know only some dtypes, and moving data needs none."""
    return tensor.view(torch.uint8)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
