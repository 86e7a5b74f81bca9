"""The benchmark's contenders and scenarios, and the inputs and results of one run."""

from dataclasses import dataclass
from typing import Any, Literal

from benchmark.mixtral import EXPERTS

Precision = Literal["32-true", "bf16-mixed"]

CONTENDERS = {
    "yafsdp": "YaFSDP",
    "yafsdp-collectives": "YaFSDP, no shared memory",
    "ddp": "DDP",
    "fsdp1": "FSDP1",
    "fsdp2": "FSDP2",
    "fsdp2-bf16": "FSDP2, sums in bf16",
    "fsdp2-direct": "FSDP2, direct transport",
    "yafsdp-gathered": "YaFSDP, experts all-gathered",
    "transformers": "transformers' expert parallelism",
}


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A way of training in which the contenders are compared."""

    precision: Precision | None = None
    """The default is bf16-mixed on GPUs and 32-true on CPUs."""
    accumulation: int = 1
    adapter_rank: int = 0
    compiled: bool = False
    muon: bool = False
    experts: bool = False


SCENARIOS = {
    "fp32": Scenario(precision="32-true"),
    "bf16": Scenario(precision="bf16-mixed"),
    "accumulation": Scenario(accumulation=4),
    "adapters": Scenario(adapter_rank=8),
    "compiled": Scenario(compiled=True),
    "muon": Scenario(muon=True),
    "experts": Scenario(experts=True),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A scenario with its model, hardware and batch size. It is the same for every contender."""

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

    def suits(self, contender: str) -> bool:
        """False if the contender would be the same as another one here, or cannot run."""
        match contender:
            case "yafsdp-gathered" | "transformers":
                return self.scenario.experts and self.ranks > 1 and EXPERTS % self.ranks == 0
            case "yafsdp-collectives" | "fsdp2-direct":
                return self.accelerator == "cpu"
            case "fsdp2-bf16":
                return self.precision == "bf16-mixed"
            case "fsdp1":  # Its optimizer sees flattened weights.
                return not self.scenario.muon
        return True

    @property
    def tokens_per_step(self) -> int:
        return self.ranks * self.batch_size * self.sequence_length * self.scenario.accumulation


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The results of one run of one contender."""

    step_seconds: list[float]
    losses: list[float]
    peak_bytes: int
