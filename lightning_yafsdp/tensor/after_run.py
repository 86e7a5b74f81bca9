"""Reading tensors that are still sharded when their run has ended."""

import torch
import torch.distributed as dist

from lightning_yafsdp.comm.collectives import fetch
from lightning_yafsdp.comm.roll_call import roll_call
from lightning_yafsdp.tensor.piece import Peers, Piece


class PeersAfterRun(Peers):
    """Uses the default group, which outlives the run's. Nobody serves a lone rank now: all must make the same reads."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device, self._timeout = device, timeout

    def gather(self, piece: Piece, *, optional: bool) -> torch.Tensor:
        roll_call(f"reading {piece.origin}, which is still sharded after the run", self._timeout)
        assert dist.group.WORLD is not None
        local = piece.local.to(self._device)
        return fetch(local, piece.span, dist.group.WORLD, piece.context.shard_rank).to(piece.local.device)
