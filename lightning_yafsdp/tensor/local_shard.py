"""One rank's local shard of a tensor, and the interface through which ops reach the other ranks' shards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.tensor.provenance import Provenance

if TYPE_CHECKING:
    from lightning_yafsdp.tensor.replay import OpTrace

ReductionKind = Literal["sum", "max", "min", "norm"]


class Reduction(NamedTuple):
    """A reduction of a full tensor to one number."""

    kind: ReductionKind
    order: float = 1.0  # of a norm


class Caller(Enum):
    """Whose code uses a sharded tensor at the moment. That tells whether plain operands are the same on all ranks."""

    HOOK = "hook"  # Any other code, such as a callback.
    MODEL = "model"  # A step method, in which any value may depend on the rank's batch.
    UPDATE = "update"  # An optimizer's step after its closure, in which no value depends on the rank's batch.


class ShardCommunicator(ABC):
    """Communicates with the other ranks of the shard group on behalf of a ShardedTensor's ops.

    With `optional`, a method returns None if the other ranks do not make the same call.
    """

    caller = Caller.HOOK
    in_run = False
    optimizer_name = ""  # of the latest update
    has_taken_norm = False  # of sharded tensors, since the step began

    @abstractmethod
    def gather(self, shard: "LocalShard", *, optional: bool, reader: str) -> torch.Tensor | None:
        """All-gather the full tensor, flattened, into new memory. `reader` names the operator, for messages."""

    def read_in_buffer(
        self, shard: "LocalShard", dtype: torch.dtype, *, reader: str, is_cast: bool
    ) -> torch.Tensor | None:
        """For one op of the model that only reads a parameter in `dtype`: return its flattened values, without a copy
        if possible. Return None if it is not gathered in that dtype. See Note [Losses that read the head's weight]."""
        return None

    def view_for_cast(self, shard: "LocalShard") -> torch.Tensor | None:
        """Right after `read_in_buffer`: return those values in a form that may outlive the op, if there is one."""
        return None

    def reduce(self, shards: Sequence["LocalShard"], reduction: Reduction, *, optional: bool) -> torch.Tensor | None:
        """Return the reduction of each full tensor, or None to make the caller all-gather instead."""
        return None

    def all_reduce_overflow(self, flag: torch.Tensor) -> None:
        raise RuntimeError("Sharded gradients can be unscaled only during a run of the Trainer.")

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        """Whether this very object is one of the run's parameters."""
        return False

    def is_addressable(self, shard: "LocalShard") -> bool:
        """Whether other ranks can find their shard of this tensor without being at the same line of code."""
        return False

    def is_check_due(self, shard: "LocalShard") -> bool:
        """Whether to take a fingerprint of a plain tensor that is about to be written to this shard."""
        return True

    def current_version(self) -> Provenance | None:
        """The provenance of the present values of parameters, gradients and optimizer state."""
        return None

    def before_write(self, writes: Sequence[tuple["LocalShard", Provenance | None]]) -> None:
        """Called before any op changes these shards, each with the provenance of its new values."""
        for shard, origin in writes:
            shard.provenance = origin

    def note_write_by_layer(self, shard: "LocalShard", full: torch.Tensor) -> None:  # noqa: B027
        """Called when a layer has changed its unsharded parameter."""

    def note_assignment(self, shard: "LocalShard", source: torch.Tensor) -> None:  # noqa: B027
        """Called when a tensor has been assigned to a parameter's `.data`."""

    def after_write(self) -> None:  # noqa: B027
        """Called when that op is done."""

    def before_collective(self, shard: "LocalShard") -> None:  # noqa: B027
        """Called when the user passes the tensor to torch.distributed."""


class ShardContext:
    """The state that all local shards of one module share. If they outlive the run, `communicator` changes."""

    def __init__(
        self, shard_rank: int, shard_size: int, communicator: ShardCommunicator, was_built_in_full: bool = True
    ) -> None:
        self.shard_rank, self.shard_size = shard_rank, shard_size
        self.communicator = communicator
        self.was_built_in_full = was_built_in_full  # If not, no rank may have room for the full module.
        self.quantized_parts: set[str] = set()  # their names; see Note [Quantized weights]
        self.patches: Any = None  # See `patch_torch_for`.
        self.writes = 0  # An OpTrace is valid only until this count changes.
        self.snapshots: dict[LocalShard, torch.Tensor] = {}  # See `ShardedTensor._snapshot`.
        self.numbers_of_update: list[float] = []  # the Python numbers that the optimizer has used in this update
        self.first_gather_of_update: tuple[str, str] | None = None  # the parameter, and the operator that needed it
        self.place_state: Callable[[LocalShard], None] | None = None  # It offloads an optimizer's state.
        self.is_loading_state = False  # An optimizer's `load_state_dict` is running, which may deep-copy its argument.

    def mark_written(self) -> None:
        """Invalidate all traces and snapshots, because a shard has changed."""
        self.writes += 1
        self.snapshots.clear()


class LocalShard:
    """This rank's range of a flattened tensor. All ShardedTensors that alias each other share one LocalShard."""

    __slots__ = ("__weakref__", "_gpu", "context", "is_parameter", "memory", "origin", "provenance", "span", "trace")

    def __init__(self, local: torch.Tensor, span: Span, context: ShardContext, origin: str, is_parameter: bool = False):
        self.memory = local  # plain and 1-D; if it is offloaded, copies from it or to it may be pending
        self._gpu: torch.device | None = None  # It is set while the memory is on the host. See Note [Offload].
        self.span = span
        self.context = context
        self.origin = origin  # the name of the parameter that it is, or was computed from
        self.is_parameter = is_parameter
        self.trace: OpTrace | None = None  # how it was computed, if it is a temporary
        self.provenance: Provenance | None = None  # None for the tensors that all ranks keep up to date together

    @property
    def tensor(self) -> torch.Tensor:
        """The memory, ready for any use."""
        if self._gpu is not None:
            torch.accelerator.current_stream(self._gpu).synchronize()
        return self.memory

    @property
    def device(self) -> torch.device:
        """Where operators on it run."""
        return self._gpu or self.memory.device

    @property
    def is_offloaded(self) -> bool:
        return self._gpu is not None

    def load(self) -> torch.Tensor:
        """Return the values on `device`, without making the host wait. Pass them to `store` if they are changed."""
        return self.memory if self._gpu is None else self.memory.to(self._gpu, non_blocking=True)

    def store(self, loaded: torch.Tensor) -> None:
        if self._gpu is not None:
            self.memory.copy_(loaded, non_blocking=True)

    def move_to(self, memory: torch.Tensor, device: torch.device) -> None:
        """Use other memory, which holds the same values. It is offloaded if it is not on `device`."""
        self.memory, self._gpu = memory, None if memory.device == device else device

    @property
    def held(self) -> range:
        """The indices of this shard's elements in the flattened full tensor."""
        return self.span.of(self.context.shard_rank)

    def like(self, local: torch.Tensor, device: torch.device | None = None) -> "LocalShard":
        """For `device`, see `move_to`."""
        shard = LocalShard(local, self.span, self.context, self.origin)
        if device is not None:
            shard.move_to(local, device)
        return shard

    def splits_like(self, other: "LocalShard") -> bool:
        return self.span is other.span or self.span.splits_like(other.span)

    def slice_of(self, full: torch.Tensor) -> torch.Tensor:
        """Return this rank's range of a plain, full tensor. If that is contiguous, no other element is read."""
        held = self.held
        return full.reshape(-1)[held.start : held.stop]
