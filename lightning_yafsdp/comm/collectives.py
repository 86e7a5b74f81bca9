"""The transports: all-gather and reduce-scatter of flat tensors, in place, in the way that suits each backend.

Note [Summing 16-bit buffers in fp32]
A backend's reduce-scatter in 16 bits rounds after each rank, so it is used only if `reduce_dtype` asks for it.
Otherwise each rank sends its 16-bit values to the chunk's owner, which sums them in fp32. That all-to-all gives the sum
that an fp32 reduce-scatter gives, with half of its bytes. But across nodes it would load the network several times more
than NCCL's ring does, so there the values are cast to fp32 and reduce-scattered. Both ways need *staging* memory, and
move a flat parameter that does not fit into it in parts.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
import torch.distributed as dist

from lightning_yafsdp.plan.layout import ALIGNMENT
from lightning_yafsdp.plan.span import Span

# torch 2.13 renames these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# The CPU casts and adds this many bytes at a time, so that they stay in its cache in between. Smaller blocks are
# slower, because each operator has to take the GIL back from the thread that computes.
_BLOCK_BYTES = 2 << 20


class Collectives(ABC):
    """Each call runs on the current stream. `full` has a chunk for each rank of the shard group, and `shard` is one."""

    uses_all_to_all = True  # See Note [Summing 16-bit buffers in fp32].
    cast_staging: torch.Tensor | None = None  # Offloaded shards pass through this device memory to be cast.

    def __init__(
        self, shard_group: dist.ProcessGroup, replica_group: dist.ProcessGroup | None, *, within_node: bool
    ) -> None:
        self._group, self._replica_group = shard_group, replica_group
        self._rank, self._size = shard_group.rank(), shard_group.size()
        self._send, self._recv = shard_group.send, shard_group.recv  # The engine patches these later.

    def allocate(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return zeroed memory that outlives a step, and so must not be an inference tensor."""
        with torch.inference_mode(False):
            return torch.zeros(count, dtype=dtype, device=device)

    def allocate_source(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """The same for what a rank sends: the `shard` of an all-gather, and the `full` of a reduce-scatter."""
        return self.allocate(count, dtype, device)

    @abstractmethod
    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        """Fill `full` with every rank's shard. The shard may have another dtype, and be stored on another device."""

    @abstractmethod
    def staging_bytes(
        self, chunk: int, dtype: torch.dtype, sum_dtype: torch.dtype, accumulate: bool, limit: int
    ) -> int:
        """The staging memory that a reduce-scatter of a buffer in `dtype` needs. The sum must be at least as exact as
        one in `sum_dtype`. `limit` is the same on all ranks."""

    @abstractmethod
    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, staging: torch.Tensor, accumulate: bool) -> None:
        """Set `shard` to its chunk of the shard group's mean of `full`, or add that to it. This may overwrite `full`.

        `shard` is in fp32 or wider, and `staging` has exactly `staging_bytes` bytes.
        """

    def all_reduce_replicas(self, shard: torch.Tensor, staging: torch.Tensor | None) -> None:
        """Average the shard over the ranks that hold the same shard in other shard groups, in `staging`'s dtype."""
        total = shard if staging is None else staging.copy_(shard)
        store_mean(shard, total, self._sum_over_replicas(total), accumulate=False)

    def all_reduce(self, partial: torch.Tensor, *, maximum: bool) -> None:
        """Take the sum or the maximum over the shard group."""
        dist.all_reduce(partial, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, group=self._group)

    def gather_tensor(self, local: torch.Tensor, span: Span) -> torch.Tensor:
        """Return one full tensor, in new memory."""
        return gather_tensor(local, span, self._group, self._rank)

    def all_to_all(
        self, received: dict[int, torch.Tensor], sent: dict[int, torch.Tensor], device: torch.device
    ) -> None:
        """Exchange flat tensors of any sizes with some of the other ranks."""
        pending = [self._recv([as_bytes(tensor)], source, 0) for source, tensor in received.items()]
        pending += [self._send([as_bytes(tensor)], target, 0) for target, tensor in sent.items()]
        for work in pending:
            work.wait()

    def all_to_all_rows(self, result: torch.Tensor, rows: torch.Tensor, received: list[int], sent: list[int]) -> None:
        """Send each rank, this one included, its count of consecutive rows. All ranks must call this."""
        outputs, inputs = (
            {rank: part for rank, part in enumerate(tensor.split_with_sizes(counts)) if counts[rank]}
            for tensor, counts in ((result, received), (rows, sent))
        )
        if self._rank in inputs:
            outputs.pop(self._rank).copy_(inputs.pop(self._rank))
        self.all_to_all(outputs, inputs, rows.device)

    # These two are for a transport that has connections besides the process groups.

    def abort(self) -> None:  # noqa: B027
        """Make pending and later collectives raise. Any thread may call this."""

    def close(self) -> None:  # noqa: B027
        pass

    def _sum_over_replicas(self, total: torch.Tensor) -> int:
        """Return the number of replicas."""
        assert self._replica_group is not None
        dist.all_reduce(total, group=self._replica_group)
        return self._replica_group.size()


class NativeCollectives(Collectives):
    """The backend's own collectives, in place: the rank's chunk of `full` is the input or output, as NCCL allows."""

    def __init__(
        self, shard_group: dist.ProcessGroup, replica_group: dist.ProcessGroup | None, *, within_node: bool
    ) -> None:
        super().__init__(shard_group, replica_group, within_node=within_node)
        self.uses_all_to_all = within_node

    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        if full.dtype != shard.dtype or full.device != shard.device:
            shard = self._copy_in(self._own_chunk(full), shard)
        self._gather_chunks(full, shard)

    def _copy_in(self, own: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        """An offloaded shard is cast on the device, a part at a time."""
        if self.cast_staging is None or own.dtype == shard.dtype or own.device == shard.device:
            return own.copy_(shard, non_blocking=True)
        staging = self.cast_staging.view(shard.dtype)
        for part, source in zip(own.split(len(staging)), shard.split(len(staging)), strict=True):
            part.copy_(staging[: len(part)].copy_(source, non_blocking=True))
        return own

    def staging_bytes(
        self, chunk: int, dtype: torch.dtype, sum_dtype: torch.dtype, accumulate: bool, limit: int
    ) -> int:
        if dtype == sum_dtype or self._size == 1:
            return 0
        step = ALIGNMENT * self._size * (dtype if self.uses_all_to_all else sum_dtype).itemsize
        return step * max(1, min(chunk // ALIGNMENT, -(-limit // step)))

    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, staging: torch.Tensor, accumulate: bool) -> None:
        if not staging.numel():
            self._reduce_in_place(shard, full, accumulate)
        elif not self.uses_all_to_all:
            for part, chunks, staged in self._parts(shard, full, staging.view(shard.dtype)):
                self._reduce_in_place(part, staged.copy_(chunks).view(-1), accumulate)
        else:
            for part, chunks, received in self._parts(shard, full, staging.view(full.dtype)):
                self._all_to_all_chunks(received, chunks)
                if accumulate:
                    for chunk in received:
                        part.add_(chunk, alpha=1 / self._size)
                else:  # A GPU's kernel casts as it reads, and needs no temporary.
                    torch.sum(received, 0, dtype=part.dtype, out=part).div_(self._size)

    def all_to_all(
        self, received: dict[int, torch.Tensor], sent: dict[int, torch.Tensor], device: torch.device
    ) -> None:
        nothing = torch.empty(0, dtype=torch.uint8, device=device)
        outputs, inputs = (
            [as_bytes(each.get(rank, nothing)) for rank in range(self._size)] for each in (received, sent)
        )
        dist.all_to_all(outputs, inputs, group=self._group)

    def all_to_all_rows(self, result: torch.Tensor, rows: torch.Tensor, received: list[int], sent: list[int]) -> None:
        dist.all_to_all_single(result, rows, received, sent, group=self._group)

    def _reduce_in_place(self, shard: torch.Tensor, full: torch.Tensor, accumulate: bool) -> None:
        total = self._own_chunk(full)
        self._sum_chunks(total, full)
        store_mean(shard, total, self._size, accumulate=accumulate)

    def _parts(
        self, shard: torch.Tensor, full: torch.Tensor, staging: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Yield ranges of the shard, each with that range of every chunk, and staging memory of the same shape."""
        length = staging.numel() // self._size
        for part, chunks in zip(shard.split(length), full.view(self._size, -1).split(length, dim=1), strict=True):
            yield part, chunks, staging[: chunks.numel()].view(chunks.shape)

    def _own_chunk(self, full: torch.Tensor) -> torch.Tensor:
        length = full.numel() // self._size
        return full.narrow(0, self._rank * length, length)

    # The calls of the backend. A dry run replaces them.

    def _gather_chunks(self, full: torch.Tensor, own: torch.Tensor) -> None:
        _all_gather(as_bytes(full), as_bytes(own), group=self._group)

    def _sum_chunks(self, own: torch.Tensor, full: torch.Tensor) -> None:
        _reduce_scatter(_as_real(own), _as_real(full), group=self._group)

    def _all_to_all_chunks(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        dist.all_to_all(list(received), list(sent), group=self._group)


class DirectCollectives(Collectives):
    """Sends and receives straight into place. Gloo's own collectives stage through temporaries, and are much slower."""

    def __init__(
        self, shard_group: dist.ProcessGroup, replica_group: dist.ProcessGroup | None, *, within_node: bool
    ) -> None:
        super().__init__(shard_group, replica_group, within_node=within_node)
        # In each round every rank sends to one peer and receives from another.
        self._rounds = [((self._rank + n) % self._size, (self._rank - n) % self._size) for n in range(1, self._size)]

    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        chunks = full.chunk(self._size)
        pending = [self._recv([chunks[source]], source, 0) for _, source in self._rounds]
        own = chunks[self._rank].copy_(shard)
        pending += [self._send([own], target, 0) for target, _ in self._rounds]
        for work in pending:
            work.wait()

    def staging_bytes(
        self, chunk: int, dtype: torch.dtype, sum_dtype: torch.dtype, accumulate: bool, limit: int
    ) -> int:
        if dtype.itemsize == 2:  # One chunk, and then one block in the shard's dtype.
            return 2 * chunk + block_bytes(chunk)
        # A shard that is about to be overwritten can receive.
        return chunk * dtype.itemsize if self._rounds and accumulate else 0

    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, staging: torch.Tensor, accumulate: bool) -> None:
        chunks = full.chunk(self._size)
        own = chunks[self._rank]
        inbox = staging[: own.nbytes].view(own.dtype) if staging.numel() else shard
        if own.dtype == shard.dtype:
            for target, source in self._rounds:
                own.add_(self._send_recv(chunks[target], target, inbox, source))
            store_mean(shard, own, self._size, accumulate=accumulate)
            return
        block, terms = staging[own.nbytes :], [own]
        for target, source in self._rounds:
            terms.append(self._send_recv(chunks[target], target, inbox, source))
            add_mean(shard, terms, self._size, block, accumulate=accumulate)
            terms, accumulate = [], True
        if terms:
            add_mean(shard, terms, self._size, block, accumulate=accumulate)

    def _send_recv(self, outgoing: torch.Tensor, target: int, inbox: torch.Tensor, source: int) -> torch.Tensor:
        for work in (self._recv([inbox], source, 0), self._send([outgoing], target, 0)):
            work.wait()
        return inbox


def block_bytes(chunk: int) -> int:
    """The staging memory that `add_mean` needs for 16-bit terms."""
    return min(8 * chunk, _BLOCK_BYTES)


def add_mean(
    shard: torch.Tensor, terms: list[torch.Tensor], count: int, staging: torch.Tensor, *, accumulate: bool
) -> None:
    """On the CPU, store or add the share that these terms have in a mean of `count` terms.

    16-bit terms are cast in `staging`, because `add_` would cast each into a temporary.
    """
    if terms[0].dtype == shard.dtype:
        if not accumulate:
            torch.div(terms[0], count, out=shard)
        for term in terms if accumulate else terms[1:]:
            shard.add_(term, alpha=1 / count)
        return
    block = staging.view(shard.dtype)
    for part, first, *others in zip(*(tensor.split(len(block)) for tensor in (shard, *terms)), strict=True):
        wide = block[: part.numel()]
        if not accumulate:
            part.copy_(first).div_(count)
        for term in (first, *others) if accumulate else others:
            part.add_(wide.copy_(term), alpha=1 / count)


def store_mean(shard: torch.Tensor, total: torch.Tensor, count: int, *, accumulate: bool) -> None:
    if accumulate:
        shard.add_(total, alpha=1 / count)
    elif shard.dtype == total.dtype:
        torch.div(total, count, out=shard)
    else:
        shard.copy_(total).div_(count)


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
