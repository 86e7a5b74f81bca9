"""The strategies that are compared, each with the settings that its own documentation recommends for speed."""

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from typing_extensions import override

from benchmark.direct_transport import use_direct_transport
from benchmark.mixtral import Mixtral
from benchmark.settings import Workload
from lightning_yafsdp import YaFSDPStrategy
from llama import Llama


class Fsdp1(DDPStrategy):
    """FSDP1 in place of the DDP wrapper. Lightning's FSDPStrategy does the same, but does not run on the CPU."""

    def __init__(self, compute_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.compute_dtype = compute_dtype

    @override
    def configure_ddp(self) -> None:
        assert self.model is not None
        self.model = fsdp.FullyShardedDataParallel(
            self.model,
            auto_wrap_policy=ModuleWrapPolicy([type(_model_in(self.model).blocks[0])]),
            mixed_precision=fsdp.MixedPrecision(param_dtype=self.compute_dtype, reduce_dtype=torch.float32),
            device_id=self.root_device,
            forward_prefetch=True,
            use_orig_params=True,
        )


class Fsdp2(ModelParallelStrategy):
    """Lightning's FSDP2 strategy, with the calls that its users write in `configure_model`."""

    def __init__(self, policy: fsdp.MixedPrecisionPolicy, ranks: int, *, direct: bool) -> None:
        super().__init__(data_parallel_size=ranks, tensor_parallel_size=1)
        self.policy, self.direct = policy, direct

    @override
    def setup(self, trainer: L.Trainer) -> None:
        llama = _model_in(trainer.lightning_module)
        mesh = self.device_mesh["data_parallel"]
        for block in llama.blocks:
            # Backward starts with the last block, so that block is not resharded after forward.
            last = block is llama.blocks[-1]
            fsdp.fully_shard(block, mesh=mesh, mp_policy=self.policy, reshard_after_forward=not last)
        fsdp.fully_shard(llama, mesh=mesh, mp_policy=self.policy)
        for module in llama.modules() if self.direct else ():
            if isinstance(module, fsdp.FSDPModule):
                use_direct_transport(module)
        super().setup(trainer)


class TransformersExpertParallel(ModelParallelStrategy):
    """transformers distributes the model itself, and the strategy adds nothing to that."""

    def __init__(self, ranks: int, *, mixed_precision: bool) -> None:
        super().__init__(data_parallel_size=ranks, tensor_parallel_size=1)
        self.mixed_precision = mixed_precision

    @override
    def setup(self, trainer: L.Trainer) -> None:
        model = _model_in(trainer.lightning_module)
        assert isinstance(model, Mixtral)
        model.distribute(self.world_size, mixed_precision=self.mixed_precision)
        super().setup(trainer)


def _model_in(root: nn.Module) -> Llama | Mixtral:
    return next(module for module in root.modules() if isinstance(module, Llama | Mixtral))


def build_strategy(contender: str, workload: Workload) -> Strategy:
    compute_dtype = torch.bfloat16 if workload.precision == "bf16-mixed" else None
    options = dict(workload.yafsdp_options)
    if workload.scenario.experts:  # Autocast leaves transformers' experts in fp32, so all but DDP cast the weights.
        options = {"expert_parallel": contender != "yafsdp-gathered", "param_dtype": compute_dtype} | options
    match contender:
        case "ddp":
            return DDPStrategy(gradient_as_bucket_view=True)
        case "fsdp1":
            return Fsdp1(compute_dtype)
        case "fsdp2" | "fsdp2-bf16" | "fsdp2-direct":
            policy = fsdp.MixedPrecisionPolicy(compute_dtype, None if contender == "fsdp2-bf16" else torch.float32)
            return Fsdp2(policy, workload.ranks, direct=contender == "fsdp2-direct")
        case "transformers":
            return TransformersExpertParallel(workload.ranks, mixed_precision=compute_dtype is not None)
        case "yafsdp-collectives":
            options["transport"] = "collectives"
    return YaFSDPStrategy(**options)
