"""The rates of GPUs and links, and the time that they take for one entry of a trace.

docs/predictions.md gives the source of each figure.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lightning_yafsdp.timeline.trace import Arithmetic, Collective, Negotiation, Operator

Link = Literal["nvlink", "network"]

KERNEL_LATENCY = 2e-6  # seconds, as are the next four
COLLECTIVE_LATENCY = 14e-6
HOP_LATENCY: Mapping[Link, float] = {"nvlink": 1.9e-6, "network": 4e-6}
NEGOTIATION_ROUND = 100e-6
HOST_TIME_PER_OPERATOR = 15e-6


@dataclass(frozen=True, kw_only=True, slots=True)
class Gpu:
    """Rates per second."""

    flops: Mapping[Arithmetic, float]
    memory: float  # bytes
    nvlink: float  # bytes that one GPU sends in a collective
    network: float  # bytes that a DGX node of this GPU sends


_HOPPER: Mapping[Arithmetic, float] = {"16-bit": 794e12, "attention": 335e12, "fp32": 67e12}
GPUS = {
    "A100": Gpu(
        flops={"16-bit": 271e12, "attention": 230e12, "fp32": 19.5e12}, memory=2039e9, nvlink=240e9, network=200e9
    ),
    "H100": Gpu(flops=_HOPPER, memory=3350e9, nvlink=370e9, network=400e9),
    "H200": Gpu(flops=_HOPPER, memory=4800e9, nvlink=370e9, network=400e9),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Cluster:
    """Nodes of equal GPUs. Each node holds `node_size` consecutive ranks."""

    gpu: Gpu
    network: float  # bytes per second that one node sends
    node_size: int = 8
    host_time_per_operator: float = HOST_TIME_PER_OPERATOR

    def kernel_time(self, operator: Operator) -> float:
        """A roofline: a kernel is bound by its arithmetic or by its memory traffic."""
        if not operator.bytes:
            return 0.0
        bounds = operator.flops / self.gpu.flops[operator.arithmetic], operator.bytes / self.gpu.memory
        return KERNEL_LATENCY + max(bounds)

    def link_of(self, collective: Collective) -> Link:
        return "nvlink" if self._nodes(collective.ranks) == 1 else "network"

    def collective_time(self, collective: Collective) -> float:
        """The time of a ring, which enters and leaves each node once. An all-reduce goes round twice. In an
        all-to-all, each rank sends to the other nodes' ranks itself."""
        size, nodes = len(collective.ranks), self._nodes(collective.ranks)
        bandwidth = self.gpu.nvlink
        if nodes > 1 and collective.kind == "all-to-all":
            bandwidth = min(bandwidth, self.network / self.node_size * (size - 1) / (size - size / nodes))
        elif nodes > 1:  # The node's other ranks are in groups of their own, which send at the same time.
            bandwidth = min(bandwidth, self.network * size / nodes / self.node_size)
        latency = (nodes - 1) * HOP_LATENCY["network"] + (size - nodes) * HOP_LATENCY["nvlink"]
        rounds = 2 if collective.kind == "all-reduce" else 1
        return COLLECTIVE_LATENCY + rounds * (latency + collective.bytes * (size - 1) / size / bandwidth)

    def negotiation_time(self, negotiation: Negotiation) -> float:
        return NEGOTIATION_ROUND * (negotiation.ranks - 1).bit_length()

    def _nodes(self, ranks: range) -> int:
        return len({rank // self.node_size for rank in ranks})
