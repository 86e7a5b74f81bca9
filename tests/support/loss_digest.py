"""Print a digest of the losses and weights of seeded runs. A refactoring must leave every line as it was.

The bits depend on the processor, so compare two checkouts on one machine, as `make same-losses` does.
"""

import hashlib
from unittest import mock

import devices  # noqa: F401  # isort: skip (it prepares the process for the import of torch)
import torch

from language_model import LanguageModel
from lightning_yafsdp import YaFSDPStrategy
from llama import Shape
from parity_suite import batches, quiet_trainer
from ranks import run_ranks

# Wide enough that the embedding is a unit, and that gradients are computed straight into the buffer.
SHAPE = Shape(vocabulary=1024, width=256, hidden=320, depth=4, heads=4, kv_heads=2)
RUNS = {
    "fp32": ({}, {}),
    "bf16-mixed, clipped": ({}, {"precision": "bf16-mixed", "gradient_clip_val": 0.5}),
    "bf16-true, accumulated": ({}, {"precision": "bf16-true", "accumulate_grad_batches": 2}),
    "ZeRO-2, recomputed": ({"zero_stage": 2, "activation_checkpointing": 2}, {"precision": "bf16-mixed"}),
    "replicated, accumulated": ({"shard_size": 1}, {"accumulate_grad_batches": 2}),
    "memory_budget": ({"memory_budget": "1GB"}, {}),
}


def digest(options, trainer_options):
    torch.manual_seed(0)
    module, values = LanguageModel(SHAPE, sample_bytes=0), []
    module.on_before_backward = lambda loss: values.append(loss.detach())
    with mock.patch.object(module, "configure_callbacks", list):
        quiet_trainer(YaFSDPStrategy(**options), **trainer_options).fit(module, batches(6))
    values += module.state_dict().values()
    return hashlib.sha256(b"".join(value.float().cpu().numpy().tobytes() for value in values)).hexdigest()[:16]


if __name__ == "__main__":
    for name, result in zip(RUNS, run_ranks(lambda: [digest(*run) for run in RUNS.values()])[0], strict=True):
        print(result, name)
