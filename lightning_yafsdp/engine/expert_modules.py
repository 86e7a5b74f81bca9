"""Choose the modules whose experts stay on their ranks, and run such a module on some of its experts.

The module's own `forward` does all of the computation. It is given one row for each pair of a token and an expert, with
a routing weight of 1, and only the experts of one rank. That is right only if a token's result is the weighted sum of
what each of its experts computes from that token alone. No signature shows that, so each module is tried at set-up.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_yafsdp._torch_compat import parameter_table, without_dispatch_modes
from lightning_yafsdp.comm.context import CommContext
from lightning_yafsdp.comm.errors import SEE_EXPERTS
from lightning_yafsdp.engine.activation_checkpoint import default_rng_state
from lightning_yafsdp.plan.experts import INTERFACE, unsupported_reasons
from lightning_yafsdp.plan.layout import DTypes

_TEST_EXPERTS, _TEST_TOKENS = 4, 16
_TEST_TOLERANCE = 0.03  # relative to the result's norm. Rounding to bf16 stays well below it.
_PRODUCT_NUMEL = 1 << 26  # of the temporary in `weighted_sum`, which is in fp32 if the routing weights are


@dataclass(frozen=True, slots=True)
class ExpertModule:
    """A module of stacked experts, with its `forward` from before the run."""

    name: str
    module: nn.Module
    forward: Callable[..., torch.Tensor]
    keys: tuple[str, ...]  # of its parameters
    width: int  # of a token

    @contextmanager
    def bind_weights(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        """Make the module one of as many experts as these weights have."""
        module: Any = self.module
        table = parameter_table(module)
        params, count = {key: table[key] for key in self.keys}, module.num_experts
        module.num_experts = len(weights[0])
        table.update(zip(self.keys, weights, strict=True))
        try:
            yield
        finally:
            table.update(params)
            module.num_experts = count

    def run(self, weights: Sequence[torch.Tensor], rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """Pass each row through one expert."""
        with self.bind_weights(weights):
            return self.forward(rows, experts[:, None], rows.new_ones(len(rows), 1)).to(rows.dtype)


def weighted_sum(rows: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
    """Combine the rows of each token, which follow one another."""
    by_token, weights = rows.view(*routing_weights.shape, rows.shape[1]), routing_weights.unsqueeze(-1)
    if (parts := -(-rows.numel() // _PRODUCT_NUMEL)) <= 1:
        return (by_token * weights).sum(1).to(rows.dtype)
    pairs = zip(by_token.chunk(parts), weights.chunk(parts), strict=True)
    return torch.cat([(some * their_weights).sum(1).to(rows.dtype) for some, their_weights in pairs])


def choose_experts(
    root: nn.Module, dtypes: DTypes, quantized: Collection[torch.Tensor], comm: CommContext
) -> tuple[list[ExpertModule], dict[str, str]]:
    """Return the modules for expert parallelism, and for each other module of experts the reason against it."""
    chosen, gathered = [], {}
    for name, reason in unsupported_reasons(root, comm.mesh.shard_size, quantized).items():
        result = reason or _try_module(name, root.get_submodule(name), dtypes, comm)
        if isinstance(result, str):
            gathered[name] = result
        else:
            chosen.append(result)
    if not (chosen or gathered):
        raise ValueError(
            f"expert_parallel=True, but the model has no experts. It looks for a module with {INTERFACE}. Leave the "
            f"option unset for other models. Under Fabric, set up the model with the experts first. {SEE_EXPERTS}"
        )
    return chosen, gathered


@torch.no_grad()
def _try_module(name: str, module: nn.Module, dtypes: DTypes, comm: CommContext) -> ExpertModule | str:
    """Run it with a few random experts. A token's width is one of the matrices' sizes, and a wrong one raises."""
    params, device = dict(module.named_parameters()), comm.device
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1, generator=generator)

    sizes = sorted(size for param in params.values() if param.ndim == 3 for size in param.shape[1:])
    weights = [
        random(_TEST_EXPERTS, *p.shape[1:], dtype=dtypes.param or p.dtype).mul_(sizes[-1] ** -0.5)
        for p in params.values()
    ]
    dtype, reasons = next(weight.dtype for weight in weights if weight.ndim == 3), []
    for width in sorted(set(sizes), key=lambda size: (-sizes.count(size), size)):
        experts = ExpertModule(name, module, module.forward, tuple(params), width)
        tokens, routing_weights = random(_TEST_TOKENS, width, dtype=dtype), random(_TEST_TOKENS, 2, dtype=dtype) + 1
        autocast = torch.autocast(device.type, dtypes.autocast, enabled=dtypes.autocast is not None)
        try:
            with autocast, torch.random.fork_rng([] if device.type == "cpu" else [device]):
                rng_before = default_rng_state(device)
                error = _error_of_weighted_sum(experts, weights, tokens, routing_weights)
                with without_dispatch_modes():
                    is_random = not torch.equal(default_rng_state(device), rng_before)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            reasons.append(f"a test call raised {type(failure).__name__}: {failure}")
            continue
        if is_random:
            return "it draws random numbers, which would not be those of DDP"
        if all(value < _TEST_TOLERANCE for value in comm.read(error, f"the test call of {name}") or ()):
            return experts
        return "its result is not the weighted sum of what each expert computes from a token"
    return reasons[0]


def _error_of_weighted_sum(
    experts: ExpertModule, weights: list[torch.Tensor], tokens: torch.Tensor, routing_weights: torch.Tensor
) -> torch.Tensor:
    """Compare one call in training mode with a call for each expert in evaluation mode. A rank runs its experts in
    its own mode for all ranks, so the mode must not matter. One of the calls gives a single expert all tokens, which
    shows a capacity that is relative to the mean load, but not a fixed one that is larger."""
    index = torch.arange(2, device=tokens.device).repeat(len(tokens), 1)
    modes = {module: module.training for module in experts.module.modules()}
    try:
        with experts.bind_weights(weights):
            experts.module.train()
            whole = experts.forward(tokens, index, routing_weights)
        experts.module.eval()
        each = [experts.run(some, tokens, index[:, 0]) for some in (weights, [weight[1:2] for weight in weights])]
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    if (whole.shape, whole.dtype) != (tokens.shape, tokens.dtype):
        raise TypeError("the result must have the shape and the dtype of hidden_states")
    summed = weighted_sum(torch.stack(each, 1).flatten(0, 1), routing_weights)
    return ((whole.float() - summed.float()).norm() / whole.float().norm()).view(1)
