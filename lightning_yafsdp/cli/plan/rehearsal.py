"""Train for one step as rank 0: the real engine and the real model, on fake tensors, measured by `memory_budget`."""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import fake_tensor

from lightning_yafsdp.cli.plan import hugging_face
from lightning_yafsdp.cli.plan.models import Subject
from lightning_yafsdp.cli.plan.solo import SoloNetwork
from lightning_yafsdp.comm.errors import is_library
from lightning_yafsdp.engine.engine import Engine, Settings
from lightning_yafsdp.plan.budget import Demand
from lightning_yafsdp.plan.groups import ShardGroups
from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.layout import AUTOCAST_DTYPES, Plan

_WEIGHT_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
PRECISIONS = ("32-true", *AUTOCAST_DTYPES, *_WEIGHT_DTYPES)
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adamw": partial(torch.optim.AdamW, foreach=True),  # as torch runs it on a GPU
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
}
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    groups: ShardGroups
    batch_shape: tuple[int, int]
    precision: str
    optimizer: str
    layers: Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Rehearsal:
    plan: Plan
    layers: Sequence[Layer]
    demand: Demand
    state: int  # bytes of the optimizer's


def rehearse(subject: Subject, run: Run) -> Rehearsal:
    """The subject is used up."""
    weight_dtype, autocast_dtype = _WEIGHT_DTYPES.get(run.precision), AUTOCAST_DTYPES.get(run.precision)
    module = subject.module if weight_dtype is None else subject.module.to(weight_dtype)
    hugging_face.use_fused_attention(module)
    settings = Settings(layers=run.layers, memory_budget=sys.maxsize, autocast_dtype=autocast_dtype)
    with _Fakes(allow_non_fake_inputs=True):
        _fake_all_but_parameters(module)
        engine = Engine(module, settings, SoloNetwork(run.groups))
        optimizer = OPTIMIZERS[run.optimizer]([param for param in module.parameters() if param.requires_grad])
        engine.updates.follow(optimizer)
        budget = engine.budget
        assert budget is not None
        try:
            while budget.demand is None:  # A second step follows if the first shows that a weight is read in fp32.
                _open_windows(engine)
                _step(engine, subject, optimizer, run)
            return Rehearsal(
                plan=budget.current_plan(), layers=engine.layers, demand=budget.demand, state=budget.state_bytes()
            )
        finally:
            engine.close(unshard=False)


class _Fakes(fake_tensor.FakeTensorMode):
    """torch's shape rule for the grouped product of a mixture of experts takes only bf16. Its kernels take more."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() != "aten::_grouped_mm" or args[0].dtype == torch.bfloat16:
            return super().__torch_dispatch__(func, types, args, kwargs or {})
        with self:
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs or {}).to(args[0].dtype)


def _open_windows(engine: Engine) -> None:
    """Fake views of a buffer have storages of their own, which the step would count if it made them."""
    with engine.step(None, training=False, share_buffers=False):  # Buffers that must grow do so as a step begins.
        for weight in engine.shards.weights:
            engine.buffers.window(weight)


def _step(engine: Engine, subject: Subject, optimizer: torch.optim.Optimizer, run: Run) -> None:
    tokens = torch.zeros(run.batch_shape, dtype=torch.int64)
    dtype = AUTOCAST_DTYPES.get(run.precision)
    with _explaining_failure(run), _fused_attention():
        with engine.step(tokens, training=True, share_buffers=False), torch.autocast("cpu", dtype, dtype is not None):
            loss = subject.loss(tokens)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    engine.end_training_batch(more_to_come=False)


def _fake_all_but_parameters(root: nn.Module) -> None:
    """The engine replaces the parameters."""
    for module in root.modules():
        for name, value in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]:
            if isinstance(value, torch.Tensor) and value.is_meta and not isinstance(value, nn.Parameter):
                setattr(module, name, torch.empty(value.shape, dtype=value.dtype))


@contextmanager
def _fused_attention() -> Iterator[None]:
    """Keep attention off the CPU's fallback, which saves all scores. A GPU's kernels save just a seed for dropout,
    and take values of any width. A torch function mode would not do, as it is off while backward recomputes."""
    stock = F.scaled_dot_product_attention

    def fused(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *rest: Any, **more: Any
    ) -> Any:
        if value.size(-1) == key.size(-1):
            return stock(query, key, value, attn_mask, 0.0, *rest, **more)
        width = max(value.size(-1), key.size(-1))
        q, k, v = (t if t.size(-1) == width else F.pad(t, (0, width - t.size(-1))) for t in (query, key, value))
        return stock(q, k, v, attn_mask, 0.0, *rest, **more)[..., : value.size(-1)]

    F.scaled_dot_product_attention = fused  # type: ignore[assignment]
    try:
        yield
    finally:
        F.scaled_dot_product_attention = stock


@contextmanager
def _explaining_failure(run: Run) -> Iterator[None]:
    log = logging.getLogger(fake_tensor.__name__)
    was_disabled, log.disabled = log.disabled, True  # It would print the traceback too.
    try:
        yield
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library(f.filename)]
        where = "".join(f" at {f.filename}:{f.lineno}" for f in frames[-1:] if "contextlib" not in f.filename)
        if isinstance(error, _NEEDS_VALUES):
            raise ValueError(
                f"The model needs the values of a tensor{where}, and a plan has only shapes ({error}). "
                "Set memory_budget on the strategy instead, which measures a real step."
            ) from error
        raise ValueError(
            f"The model failed on token ids of the shape {list(run.batch_shape)}{where}: {type(error).__name__}: "
            f"{error}\nIf it takes other inputs, name a factory that returns (module, loss)."
        ) from error
    finally:
        log.disabled = was_disabled
