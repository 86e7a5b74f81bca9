"""Operations that one rank can request alone, because every rank can run them at any point of its own program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from lightning_yafsdp._torch_compat import tree_leaves
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.engine.grad_buffers import GradBuffers
from lightning_yafsdp.engine.state import ShardedModelState
from lightning_yafsdp.engine.weight_buffers import WeightBuffers
from lightning_yafsdp.tensor import ShardedTensor, reductions
from lightning_yafsdp.tensor.local_shard import LocalShard, Reduction
from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper


class Address(NamedTuple):
    """Identifies a parameter, its gradient, its average or an entry of its state, in the same way on all ranks."""

    param: int
    role: Literal["param", "grad", "state", "average"]
    owner: int = 0  # the index of the optimizer, or of the averaged model
    key: Any = None
    leaf: int = 0  # The entry may be a list of tensors.


@dataclass(frozen=True, slots=True)
class GatherTensor:
    """Give every rank the full tensor, flattened."""

    address: Address


@dataclass(frozen=True, slots=True)
class ReduceTensors:
    """Give every rank one number for each full tensor."""

    addresses: list[Address]
    reduction: Reduction


@dataclass(frozen=True, slots=True)
class UseFullPrecision:
    """All-gather these flat parameters in their own dtype from now on."""

    flats: list[int]


@dataclass(frozen=True, slots=True)
class WidenGradients:
    """Keep this flat parameter's gradients in fp32 from now on. See Note [16-bit gradient buffers]."""

    flat: int


RemoteOp = GatherTensor | ReduceTensors | UseFullPrecision | WidenGradients


class RemoteOps:
    """Runs remote operations once the ranks have agreed on them, and translates between tensors and addresses."""

    def __init__(self, state: ShardedModelState, weights: WeightBuffers, grads: GradBuffers, comm: CommContext) -> None:
        self._state, self._weights, self._grads, self._comm = state, weights, grads, comm

    def run(self, op: RemoteOp) -> torch.Tensor | None:
        match op:
            case GatherTensor(address):
                return self.gather(self._find(address))
            case ReduceTensors(addresses, reduction):
                return self.reduce([self._find(address) for address in addresses], reduction)
            case UseFullPrecision(flats):
                for index in flats:
                    self._weights.use_full_precision(self._state.flats[index])
            case WidenGradients(index):
                self._grads.widen(self._state.flats[index])
        return None

    def gather(self, shard: LocalShard) -> torch.Tensor:
        with self._comm.collective(f"the shards of {shard.origin}") as collectives:
            return collectives.gather_tensor(shard.load().to(self._comm.device), shard.span).to(shard.device)

    def reduce(self, shards: Sequence[LocalShard], reduction: Reduction) -> torch.Tensor:
        with self._comm.collective(f"the other ranks' parts of a {reduction.kind}") as collectives:
            return reductions.reduce(shards, reduction, collectives.all_reduce, self._comm.device)

    def address_of(self, shard: LocalShard) -> Address | None:
        """Return None for a temporary, which the other ranks have only if they are at the same line of code."""
        param = self._state.by_name[shard.origin]
        if shard.is_parameter:
            return Address(param.index, "param")
        if getattr(param.sharded.grad, "local_shard", None) is shard:
            return Address(param.index, "grad")
        for index, optimizer in enumerate(self._state.optimizers):
            entries = optimizer.state.get(param.sharded)
            for key, value in entries.items() if isinstance(entries, dict) else ():
                for leaf, tensor in enumerate(_leaves(value)):
                    if isinstance(tensor, ShardedTensor) and tensor.local_shard is shard:
                        return Address(param.index, "state", index, key, leaf)
        for index, average in enumerate(self._state.averages):
            if getattr(average.get(param), "local_shard", None) is shard:
                return Address(param.index, "average", index)
        return None

    def describe(self, address: Address) -> str:
        name = self._state.params[address.param].name
        if address.role == "state":
            return f"the optimizer's {address.key} of {name}"
        return {"param": name, "grad": f"{name}.grad", "average": f"the average of {name}"}[address.role]

    def _find(self, address: Address) -> LocalShard:
        """Return this rank's local shard of the tensor."""
        param = self._state.params[address.param]
        tensor: Any = param.sharded
        if address.role == "grad":
            tensor = param.sharded.grad
            if tensor is None and param.flat in self._grads.shards:  # This rank is ahead, and has cleared it.
                return param.sharded.local_shard.like(self._grads.shards[param.flat].local(param), self._comm.device)
        elif address.role == "average":
            tensor = self._state.averages[address.owner][param]
        elif address.role == "state":
            entry = self._state.optimizers[address.owner].state.get(param.sharded, {}).get(address.key)
            tensor = dict(enumerate(_leaves(entry))).get(address.leaf)
        if not isinstance(tensor, ShardedTensor):
            raise RuntimeError(f"Another rank reads {self.describe(address)}, which rank {self._comm.rank} lacks.")
        return tensor.local_shard


def _leaves(entry: Any) -> list[Any]:
    if is_wrapper(entry):
        return [tensor for _, tensor in inner_tensors(entry)]
    return tree_leaves(entry) if isinstance(entry, list | tuple | dict) else [entry]
