"""What the benchmark can run, and what one run reports."""

from dataclasses import dataclass
from typing import Any, Literal

Precision = Literal["32-true", "bf16-mixed"]

CONTENDERS = {"yafsdp": "YaFSDP", "ddp": "DDP", "fsdp1": "FSDP1", "fsdp2": "FSDP2"}


@dataclass(frozen=True, kw_only=True)
class Scenario:
    precision: Precision | None = None
    """Unset, it is the device's usual one: bf16-mixed on GPUs, 32-true on CPUs."""
    accumulation: int = 1
    adapter_rank: int = 0
    compiled: bool = False


SCENARIOS = {
    "fp32": Scenario(precision="32-true"),
    "bf16": Scenario(precision="bf16-mixed"),
    "accumulation": Scenario(accumulation=4),
    "adapters": Scenario(adapter_rank=8),
    "compiled": Scenario(compiled=True),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The work that every contender does."""

    scenario: Scenario
    accelerator: str
    ranks: int
    preset: str
    depth: int | None
    batch_size: int
    sequence_length: int
    warm_up_steps: int
    timed_steps: int
    yafsdp_options: dict[str, Any]

    @property
    def precision(self) -> Precision:
        return self.scenario.precision or ("32-true" if self.accelerator == "cpu" else "bf16-mixed")

    @property
    def tokens_per_step(self) -> int:
        return self.ranks * self.batch_size * self.sequence_length * self.scenario.accumulation


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One contender's run of one workload."""

    step_seconds: list[float]
    losses: list[float]
    peak_bytes: int
