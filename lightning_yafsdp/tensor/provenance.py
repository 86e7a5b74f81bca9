"""Detect values that differ between ranks before they are spliced together.

Note [Values that differ between ranks]
Under DDP each rank has a full tensor, and nothing stops them from differing. Here there is one tensor, of which each
rank computes its own shard. If the ranks use different inputs for that, the result is a splice that equals none of
DDP's tensors. So each result carries a summary of the inputs that could differ, its *provenance*. The ranks compare
provenances when a temporary is read, and when a parameter, a gradient or optimizer state is written. A temporary that
is never read with the other ranks is never compared.

A gradient that DDP would have left unsynchronized is a case of its own. It is the mean over ranks here, so it may be
logged, but must not be written into another tensor. If the user all-reduces it, the result is the same as under DDP
again, provided that all ops in between were linear.
"""

import math
import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import torch

from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY

_LEAST_TOLERANCE = 1e-4  # Kernels that are not deterministic give each rank other rounding errors.


class Fingerprint(NamedTuple):
    """One number that stands for the values of plain tensors. It stays on their device until ranks compare it."""

    value: torch.Tensor
    tolerance: torch.Tensor  # how far rounding alone may have moved it

    def bounds(self) -> tuple[float, float]:
        return float(self.value - self.tolerance), float(self.value + self.tolerance)


class GradientUse(IntEnum):
    """How a tensor depends on gradients that DDP would not have averaged."""

    NONE = 0
    LINEAR = 1
    NONLINEAR = 2


class Provenance(NamedTuple):
    """What a sharded tensor was computed from. See Note [Values that differ between ranks]."""

    digest: int = 0  # of Python numbers, and of the steps at which it read parameters, gradients and optimizer state
    fingerprint: Fingerprint | None = None  # of plain tensors
    gradient: GradientUse = GradientUse.NONE
    is_unchecked: bool = False  # No fingerprint was due for one of its inputs, so a write of it is not compared.

    @property
    def is_unsynchronized(self) -> bool:
        return self.gradient is not GradientUse.NONE

    def summary(self) -> "Summary":
        """This waits for the device if there is a fingerprint."""
        return Summary(self.digest, *(self.fingerprint.bounds() if self.fingerprint else (0.0, 0.0)))


class Summary(NamedTuple):
    """A provenance as plain numbers, for the comparisons outside a negotiation."""

    digest: int = 0
    low: float = 0.0
    high: float = 0.0

    def agrees_with(self, other: "Summary") -> bool:
        return self.digest == other.digest and max(self.low, other.low) <= min(self.high, other.high)


UNSYNCHRONIZED = Provenance(gradient=GradientUse.LINEAR)
UNCHECKED = Provenance(is_unchecked=True)

DIFFERENT_INPUTS = (
    "The ranks have computed {} from different values, or at different steps. Each rank holds only a shard, so it "
    "would be a mix of them. For a tensor that is each rank's own, start from `copy.deepcopy(param)` or "
    "`torch.zeros(param.shape)`, which are not sharded."
)


def unsynchronized_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"A gradient from a backward pass that DDP does not synchronize is used to change {name}. That is a pass under "
        "`no_sync`, or a plain `loss.backward()`. DDP would use each rank's own gradient, but `.grad` is always "
        "the mean over ranks here. To use the mean, run the pass with `manual_backward`, or through the model that "
        "Fabric has set up, and outside `no_sync`. For each rank's own, use `torch.autograd.grad`, and a "
        f"`copy.deepcopy` of any module that it changes. {SEE_COMPATIBILITY}"
    )


def of_constant(value: object) -> Provenance:
    return Provenance(zlib.crc32(repr(value).encode()))


def of_numbers(numbers: Iterable[float]) -> Provenance:
    """Sum their logarithms, so that a small number counts as much as a large one."""
    total = math.fsum(math.log(abs(number)) for number in numbers if 0 < abs(number) < math.inf)
    value, tolerance = torch.tensor([total, _LEAST_TOLERANCE], dtype=torch.float64, device="cpu")
    return Provenance(fingerprint=Fingerprint(value, tolerance))


@torch.no_grad()
def of_plain(tensor: torch.Tensor, *, exact: bool = False) -> Provenance:
    """Project the tensor on a fixed pseudo-random direction, so that any change of its elements moves the result."""
    if not tensor.numel():
        return Provenance()
    values = tensor.to_dense() if not tensor.is_complex() else torch.view_as_real(tensor.resolve_conj())
    eps = torch.finfo(values.dtype).eps if values.is_floating_point() else 0
    matrix = values.reshape(len(values) if values.ndim else 1, -1).float()
    rows, columns = (_direction(size, matrix.device) for size in matrix.shape)
    with torch.autocast(matrix.device.type, enabled=False):
        value = (matrix @ columns) @ rows
    tolerance = matrix.norm() * (0 if exact else max(_LEAST_TOLERANCE, eps))
    return Provenance(fingerprint=Fingerprint(value.nan_to_num(0, 0, 0), tolerance.nan_to_num(0, 0, 0)))


def combine(inputs: Iterable[Provenance]) -> Provenance:
    digest, total, gradient, is_unchecked = 0, None, GradientUse.NONE, False
    for each in inputs:
        digest = zlib.crc32(each.digest.to_bytes(4), digest)
        gradient, is_unchecked = max(gradient, each.gradient), is_unchecked or each.is_unchecked
        if (part := each.fingerprint) is not None:
            total = part if total is None else Fingerprint(total.value + part.value, total.tolerance + part.tolerance)
    return Provenance(digest, total, gradient, is_unchecked)


def _direction(size: int, device: torch.device) -> torch.Tensor:
    return torch.arange(size, dtype=torch.float64, device=device).square().cos().float()
