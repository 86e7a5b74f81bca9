"""Send rows to the ranks that hold their experts, and bring the results back.

A *pair* is a token and one of the experts that it is routed to, and each pair travels as one row. The sizes of the
all-to-alls depend on the routing, so the ranks first exchange their counts, and the host waits for those.
"""

from dataclasses import dataclass
from functools import partial

import torch

from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.streams import Wait

NO_TOKENS = 0  # the tag of a rank that only serves the others


@dataclass(frozen=True, slots=True)
class TokenDispatcher:
    """The pairs of those ranks of a shard group that have the same tag. All ranks of the group must use it together."""

    comm: CommContext
    name: str
    tag: int
    pairs: int  # of this rank
    order: torch.Tensor  # the pairs that this rank sends, sorted by expert
    sent: list[int]  # the number of rows, by rank
    received: list[int]
    counts: torch.Tensor  # of the received rows, by rank and local expert

    def dispatch(self, rows: torch.Tensor, pairs_per_row: int = 1) -> torch.Tensor:
        """Return the rows for this rank's experts, sorted by the rank that sent them, and then by expert."""
        outgoing = rows.index_select(0, self.order if pairs_per_row == 1 else self.order // pairs_per_row)
        return _all_to_all(self.comm, self.name, outgoing, self.sent, self.received)

    def local_experts(self) -> torch.Tensor:
        """The expert of each row that `dispatch` returns, counted from this rank's first."""
        ends, rows = self.counts.flatten().cumsum(0), torch.arange(sum(self.received), device=self.comm.device)
        return torch.searchsorted(ends, rows, right=True) % self.counts.shape[1]

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        """The reverse of `dispatch`. Return a row for each of this rank's pairs."""
        returned = _all_to_all(self.comm, self.name, rows.contiguous(), self.received, self.sent)
        allocate = returned.new_empty if len(self.order) == self.pairs else returned.new_zeros
        return allocate(self.pairs, returned.shape[1]).index_copy_(0, self.order, returned)


def make_dispatchers(
    comm: CommContext, name: str, num_experts: int, index: torch.Tensor | None, tag: int
) -> list[TokenDispatcher]:
    """Return a dispatcher for each tag that some rank of the shard group has given, which is usually one.

    `index` has each pair's expert. A pair with the index `num_experts` goes nowhere, as in transformers.
    """
    size, device = comm.mesh.shard_size, comm.device
    local = num_experts // size
    experts = torch.empty(0, dtype=torch.int64, device=device) if index is None else index.flatten().long()
    experts, order = experts.sort(stable=True)
    # `bincount` would make the host wait once more.
    counts = torch.searchsorted(experts, torch.arange(num_experts + 2, device=device)).diff()
    header = counts.new_full((size, local + 1), tag)
    header[:, :local] = counts[:-1].view(size, local)
    headers = _all_to_all(comm, name, header, [1] * size, [1] * size)

    numbers = comm.read(torch.cat([counts, headers.flatten()]), f"the token counts of {name}")
    if numbers is None:  # A dry run has no values, and takes the routing to be even.
        even = [(len(order) + expert) // num_experts for expert in range(num_experts)]
        numbers = [*even, 0, *[*even[:local], tag] * size]
    own, others = numbers[: num_experts + 1], numbers[num_experts + 1 :]
    if sum(own) != len(order):
        raise ValueError(f"{name} has {num_experts} experts, but was given an index below 0 or above {num_experts}.")
    sent = [sum(own[start : start + local]) for start in range(0, num_experts, local)]
    received = [sum(others[start : start + local]) for start in range(0, len(others), local + 1)]
    tags = others[local :: local + 1]

    dispatchers, distinct = [], sorted(set(tags) - {NO_TOKENS})
    for each in distinct:
        from_others = [count if other == each else 0 for count, other in zip(received, tags, strict=True)]
        by_expert = headers[:, :local] if len(distinct) == 1 else headers[:, :local] * (headers[:, local:] == each)
        pairs, to_others = (len(order), sent) if each == tag else (0, [0] * size)
        dispatchers.append(
            TokenDispatcher(comm, name, each, pairs, order[: sum(to_others)], to_others, from_others, by_expert)
        )
    return dispatchers


def _all_to_all(comm: CommContext, name: str, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    """This is a job, so that it follows the communicator's other collectives, but not the all-reduces between replicas.
    The compute stream waits for it at once, so it may use temporaries."""
    result = rows.new_empty(sum(received), rows.shape[1])
    work = partial(comm.collectives.all_to_all_rows, result, rows, received, sent)
    comm.wait(comm.streams.submit("all-to-all", name, work, reason=Wait.ROWS_WRITTEN), Wait.ROWS_RECEIVED)
    return result
