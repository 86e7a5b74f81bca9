"""The dry run of `yafsdp plan`: training steps of the real engine and the real model, on fake tensors, as rank 0.

To measure memory, the engine runs with an unlimited `memory_budget`, so it records the same profile as it would in a
real run. To predict the step's time, it runs again with the memory plan that was chosen.
"""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lightning_yafsdp._torch_compat import fake_tensor
from lightning_yafsdp.cli import hugging_face
from lightning_yafsdp.cli.fake_comm import FakeCommContext
from lightning_yafsdp.cli.fine_tuning import count_parameters
from lightning_yafsdp.cli.models import ModelSpec
from lightning_yafsdp.comm.errors import is_library
from lightning_yafsdp.engine.engine import Engine
from lightning_yafsdp.options import Options, RunSettings
from lightning_yafsdp.patches import Patch, Patches
from lightning_yafsdp.plan.budget import MemoryPlan, MemoryProfile
from lightning_yafsdp.plan.layers import Layer
from lightning_yafsdp.plan.layout import AUTOCAST_DTYPES, Plan
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.plan.offload import OffloadOption
from lightning_yafsdp.timeline.recorder import Recorder
from lightning_yafsdp.timeline.trace import StepEnd

_WEIGHT_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
PRECISIONS = ("32-true", *AUTOCAST_DTYPES, *_WEIGHT_DTYPES)
EIGHT_BIT = "adamw-8bit"
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adamw": partial(torch.optim.AdamW, foreach=True),  # This is torch's default on a GPU.
    EIGHT_BIT: torch.optim.SGD,  # Its kernels make no temporaries, and placement.py adds its state.
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
}
# The first step shows the order of the layers, and the second is the first to prefetch for the next.
STEPS_UNTIL_STEADY = 3
_DATA_DEPENDENT = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


@dataclass(frozen=True, kw_only=True, slots=True)
class DryRunConfig:
    """The training setup that a dry run simulates."""

    mesh: Mesh
    batch_shape: tuple[int, int]  # The number of sequences per rank, and their length.
    precision: str
    optimizer: str
    layers: Sequence[str] | None = None
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    expert_parallel: bool = False
    # These change only where memory is. See placement.py.
    cpu_offload: OffloadOption = False
    average: str | None = None  # "gpu" or "cpu"
    host_memory: int | None = None  # of one node


@dataclass(frozen=True, slots=True)
class DryRunResult:
    """The sharding plan of a dry run, and the memory that it measured."""

    plan: Plan
    layers: Sequence[Layer]
    profile: MemoryProfile
    optimizer_bytes: int  # The size of the optimizer state on one rank.
    parameters: int  # A quantized weight counts with its full size.
    layer_sizes: list[int]  # The same count for each stacked layer.
    token_bytes: list[int]  # What a rank sends to and from experts in a step, by the count of recomputed layers.
    gathered_experts: dict[str, str]  # The modules that `expert_parallel` leaves out, each with the reason.


def dry_run(model: ModelSpec, config: DryRunConfig) -> DryRunResult:
    """Measure the memory of one training step. The module is left sharded and fake, so it cannot be used again."""
    with _fake_run(model, config, Recorder(), memory_budget=sys.maxsize) as (engine, optimizer):
        budget = engine.budget
        assert budget is not None and isinstance(engine.comm, FakeCommContext)
        # A second step is needed if the first one shows that a weight must be all-gathered in fp32.
        while budget.profile is None:
            engine.comm.token_bytes.clear()
            train_step(engine, model, optimizer, config)
        stack = [layer for layer in engine.layers if layer.stacked]
        return DryRunResult(
            plan=engine.state.current_plan(),
            layers=engine.layers,
            profile=budget.profile,
            optimizer_bytes=budget.state_bytes(),
            parameters=count_parameters(model.module),
            layer_sizes=[count_parameters(layer.module) for layer in stack],
            token_bytes=_token_bytes(engine.comm.token_bytes, stack),
            gathered_experts=engine.gathered_experts,
        )


def _token_bytes(sent: Mapping[tuple[str, bool], int], stack: Sequence[Layer]) -> list[int]:
    """The measured step has recomputed every layer, which was half of what that layer sent in backward."""
    in_backward = {f"{name}.": size for (name, is_backward), size in sent.items() if is_backward}
    again = [sum(n for name, n in in_backward.items() if name.startswith(f"{each.name}.")) // 2 for each in stack]
    return list(accumulate(again, initial=sum(sent.values()) - sum(again)))


def record_steps(model: ModelSpec, config: DryRunConfig, choice: MemoryPlan, recorder: Recorder) -> None:
    """Record training steps, of which the last is a steady one. This also uses the module up."""
    fixed = {"activation_checkpointing": choice.recomputed}
    with _fake_run(model, config, recorder, **fixed) as (engine, optimizer), recorder:
        engine.weights.keep_gathered(choice.kept)
        for _ in range(STEPS_UNTIL_STEADY):
            train_step(engine, model, optimizer, config)
            recorder.trace.append(StepEnd())


@contextmanager
def _fake_run(
    model: ModelSpec, config: DryRunConfig, recorder: Recorder, **options: Any
) -> Iterator[tuple[Engine, torch.optim.Optimizer]]:
    weight_dtype = _WEIGHT_DTYPES.get(config.precision)
    module = model.module if weight_dtype is None else model.module.to(weight_dtype)
    hugging_face.use_fused_attention(module)
    with _DryRunFakeMode(allow_non_fake_inputs=True):
        _fake_all_but_parameters(module)
        engine, optimizer = make_engine(module, config, recorder, **options)
        try:
            yield engine, optimizer
        finally:
            engine.close(unshard=False)


def make_engine(
    module: nn.Module, config: DryRunConfig, recorder: Recorder, **options: Any
) -> tuple[Engine, torch.optim.Optimizer]:
    options |= {name: getattr(config, name) for name in ("param_dtype", "reduce_dtype", "expert_parallel")}
    settings = RunSettings(
        autocast_dtype=AUTOCAST_DTYPES.get(config.precision),
        shares_units=not config.cpu_offload,
        announce=lambda _: None,
    )
    layers = tuple(config.layers) if config.layers else None
    engine = Engine(module, Options(layers=layers, **options), settings, FakeCommContext(config.mesh, recorder))
    optimizer = OPTIMIZERS[config.optimizer]([param for param in module.parameters() if param.requires_grad])
    engine.optimizer_hooks.register(optimizer)
    return engine, optimizer


class _DryRunFakeMode(fake_tensor.FakeTensorMode):
    """A FakeTensorMode in which `_grouped_mm`, the matmul of a mixture of experts, accepts dtypes other than bf16.

    torch's real kernels accept them, but its meta kernel does not.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() != "aten::_grouped_mm" or args[0].dtype == torch.bfloat16:
            return super().__torch_dispatch__(func, types, args, kwargs or {})
        with self:
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs or {}).to(args[0].dtype)


def train_step(engine: Engine, model: ModelSpec, optimizer: torch.optim.Optimizer, config: DryRunConfig) -> None:
    tokens = torch.zeros(config.batch_shape, dtype=torch.int64)
    dtype = AUTOCAST_DTYPES.get(config.precision)
    autocast = torch.autocast("cpu", dtype, enabled=dtype is not None)
    with _explain_model_errors(config), _fused_attention():
        with engine.step_method(tokens, training=True, broadcast_buffers=False), autocast:
            loss = model.loss(tokens)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    engine.end_training_batch(more_to_come=True)


def _fake_all_but_parameters(root: nn.Module) -> None:
    """Replace meta buffers and tensor attributes with fake tensors. The engine replaces the parameters itself."""
    for module in root.modules():
        for name, value in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]:
            if isinstance(value, torch.Tensor) and value.is_meta and not isinstance(value, nn.Parameter):
                setattr(module, name, torch.empty(value.shape, dtype=value.dtype))


@contextmanager
def _fused_attention() -> Iterator[None]:
    """Make SDPA use the CPU's fused kernel, so that it saves for backward what a GPU's kernel would.

    With dropout, or with values and keys of different head sizes, the CPU falls back to a kernel that saves all
    attention scores. A GPU's kernels save only a seed for dropout, and accept any head size for the values. So dropout
    is turned off here, and the heads are padded to one size. This is a patch because a torch function mode is inactive
    during recomputation in backward.
    """
    original = F.scaled_dot_product_attention

    def fused(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **kwargs: Any
    ) -> Any:
        if value.size(-1) == key.size(-1):
            return original(query, key, value, attn_mask, 0.0, *args, **kwargs)
        width = max(value.size(-1), key.size(-1))
        q, k, v = (t if t.size(-1) == width else F.pad(t, (0, width - t.size(-1))) for t in (query, key, value))
        return original(q, k, v, attn_mask, 0.0, *args, **kwargs)[..., : value.size(-1)]

    with Patches() as patches:
        patches.replace(Patch.ATTENTION, F, fused)
        yield


@contextmanager
def _explain_model_errors(config: DryRunConfig) -> Iterator[None]:
    """Turn an exception from the model into a ValueError that names the user's line of code and what to do."""
    log = logging.getLogger(fake_tensor.__name__)
    was_disabled, log.disabled = log.disabled, True  # This logger would also print the traceback.
    try:
        yield
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library(f.filename)]
        where = "".join(f" at {f.filename}:{f.lineno}" for f in frames[-1:] if "contextlib" not in f.filename)
        if isinstance(error, _DATA_DEPENDENT):
            raise ValueError(
                f"The model needs the values of a tensor{where}, but a dry run has only shapes ({error}). "
                "Set memory_budget on the strategy instead, which measures a real step."
            ) from error
        raise ValueError(
            f"The model failed on token ids of the shape {list(config.batch_shape)}{where}: {type(error).__name__}: "
            f"{error}\nIf it takes other inputs, name a factory that returns (module, loss)."
        ) from error
    finally:
        log.disabled = was_disabled
