"""Compare provenances between ranks, as part of a negotiation. See Note [Values that differ between ranks].

A *claim* says that some value is the same on all ranks. It is sent with the next barrier as an interval, under a text
that describes the value. The negotiation intersects the intervals, and an empty intersection ends the run.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import nn

from lightning_yafsdp._torch_compat import ignored_by_ddp, is_marked_ignored
from lightning_yafsdp.comm.errors import SEE_COMPATIBILITY
from lightning_yafsdp.comm.negotiation import Intervals
from lightning_yafsdp.tensor import ShardedTensor, provenance
from lightning_yafsdp.tensor.provenance import Provenance

# A check that makes the host wait for the device runs in at most two of any 64 steps.
CHECK_PERIOD, CHECKED_STEPS = 64, 2

# Each kind of claim has a message for the case that it is false.
_MESSAGES = {
    "write": "The ranks write different values to {}, or to a tensor that is written soon after it. Each rank holds "
    "only a shard, so the result would be a mix of them. Use the same numbers, the same random seed and copies from "
    "the same step on all ranks, or all-reduce or broadcast them first.",
    "skip": "Some ranks have left out a write that the others made, at or soon after the one to {}. Each rank holds "
    "only a shard, so the result is a mix. Make the same writes on all ranks.",
    "update": "The step of {} uses a number that differs between ranks, such as the loss. Each rank updates only its "
    "shard, so the weights are a mix. All-reduce that number first.",
    "read": provenance.DIFFERENT_INPUTS,
    "layer": "The ranks write different values to {} during its layer's call, as `Embedding(max_norm=...)` or an "
    "initialization from the batch does. Each rank keeps only a shard, so the result would be a mix of them. "
    "All-reduce or broadcast what is written, or write it in a hook from values that all ranks share.",
    "unsharded": "{} differs between ranks, because it is trained but not sharded, and so its gradients are not "
    "averaged. If it was added during the run, call `trainer.strategy.setup(trainer)` on all ranks after adding it. If "
    "it is named in `_ddp_params_and_buffers_to_ignore`, take it off that list. If each rank is meant to have its own, "
    "set its attribute `_ddp_ignored` to True.",
}


class Claims:
    """The claims that this rank has made since the last barrier. Only ranks that make the same claim are compared."""

    def __init__(self, current_step: Callable[[], int]) -> None:
        self._current_step = current_step
        self._checked_steps: dict[Hashable, deque[int]] = defaultdict(lambda: deque(maxlen=CHECKED_STEPS))
        self._pending: dict[tuple[str, ...], Provenance] = {}
        self._writes: list[tuple[str, Provenance]] = []
        self.are_pending = False
        self.are_in_shards = False  # Weights or optimizer state were changed before these claims could be checked.

    def is_due(self, check: Hashable) -> bool:
        """Whether to make a check that needs a fingerprint. One that comes up for the first time is always due."""
        step, checked = self._current_step(), self._checked_steps[check]
        if step not in checked and (len(checked) < CHECKED_STEPS or step - checked[0] >= CHECK_PERIOD):
            checked.append(step)
        return step in checked

    def add(self, kind: str, name: str, origin: Provenance) -> None:
        """This replaces an earlier claim of the same kind and name."""
        self._pending[kind, name] = origin
        self.are_pending = True

    def add_write(self, name: str, origin: Provenance) -> None:
        self._writes.append((name, origin))
        self.are_pending = True

    def add_gradient(self, name: str, grad: torch.Tensor) -> None:
        """Claim that a parameter's `.grad` is the same on all ranks, if the user has assigned it."""
        if isinstance(grad, ShardedTensor):
            origin = grad.local_shard.provenance
            if origin is not None and (origin.fingerprint is None or self.is_due(("grad", name))):
                self.add_write(f"{name}.grad", origin)
        elif self.is_due(("grad", name)):
            self.add_write(f"{name}.grad", provenance.of_plain(grad))

    def intervals(self) -> Intervals:
        """This waits for the device if there is a fingerprint."""
        claims, writes = dict(self._pending), self._writes
        claims |= {("write", name, str(i)): origin for i, (name, origin) in enumerate(writes) if origin.fingerprint}
        # The other writes share one claim, which keeps messages short. A rank that writes from a sharded tensor what
        # the others write from a plain copy of it has another list of them, and is not compared.
        if others := [(name, origin) for name, origin in writes if not origin.fingerprint]:
            names = provenance.of_constant([name for name, _ in others]).digest
            claims["write", others[0][0], f"{names:08x}"] = provenance.combine(origin for _, origin in others)
        intervals: Intervals = {}
        for key, origin in claims.items():
            digest, low, high = origin.summary()
            intervals[*key, "digest"], intervals[*key, "fingerprint"] = (digest, digest), (low, high)
        return intervals

    def verify(self, agreed: Intervals) -> RuntimeError | None:
        """Return the error for the first false claim, or else forget the claims."""
        for (kind, name, *_), (low, high) in agreed.items():
            if low > high:
                return RuntimeError(f"{_MESSAGES[kind].format(name)} {SEE_COMPATIBILITY}")
        self.forget()
        return None

    def forget(self) -> None:
        self._pending.clear()
        self._writes.clear()
        self.are_pending = self.are_in_shards = False


class UnshardedParams:
    """Finds trainable parameters that the engine does not average, and that DDP's user would expect it to."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        ignored = ignored_by_ddp(module)
        listed = [param for name, param in module.named_parameters() if name in ignored]
        # A list of trainable parameters alone asks for one copy per rank. One with frozen ones only saves memory.
        self._per_rank = set(listed) if all(param.requires_grad for param in listed) else set()

    def claim_equal(self, claims: Claims) -> None:
        for name, param in self._unaveraged():
            claims.add("unsharded", name, provenance.of_plain(param, exact=True))

    def _unaveraged(self) -> Iterator[tuple[str, nn.Parameter]]:
        for name, param in self._module.named_parameters():
            is_plain = not isinstance(param, ShardedTensor) and not nn.parameter.is_lazy(param)
            if is_plain and param.requires_grad and param not in self._per_rank and not is_marked_ignored(param):
                yield name, param
