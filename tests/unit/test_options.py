import pickle
from datetime import timedelta

import lightning as L
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.options import Options

BAD = {
    "layers": [[], [3], nn.Linear(1, 1), {"a": 1}, [int]],
    "zero_stage": [1, 4, "3", 3.0, None],
    "activation_checkpointing": [-1, "some", 0.5, True, None],
    "memory_budget": ["lots", "70 Q", "-1GB", 0, True, "70,5GB"],
    "expert_parallel": ["auto", 8, None],
    "param_dtype": ["bf16", "float32", torch.int8, 16, ""],
    "reduce_dtype": ["float16", "bf16", torch.float64],
    "shard_size": [0, "host", 2.0, True],
    "checkpoint_format": ["zip", None],
    "async_checkpoint": ["yes", 1],
    "broadcast_buffers": ["no", 0],
    "timeout": [0, -1, "soon", "1h30", "", "9999999999h", None, True, timedelta(0), float("inf")],
    "process_group_backend": ["tcp", 3, ""],
    "start_method": ["thread"],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(ValueError, match=f"^{name}="):
            YaFSDPStrategy(**{name: value})


def test_an_unknown_option_is_refused_by_name():
    with pytest.raises(ValueError, match=r"no option zero_stag\. Did you mean zero_stage"):
        YaFSDPStrategy(zero_stag=2)
    with pytest.raises(ValueError, match=r"no option bucket_cap_mb, which is DDP's.*use `layers`"):
        YaFSDPStrategy(bucket_cap_mb=50)


@pytest.mark.parametrize(
    ("name", "forms", "expected"),
    [
        ("memory_budget", ["70GiB", "70 gib", " 70.0GIB ", "70Gi", 70 * 2**30, str(70 * 2**30)], 70 * 2**30),
        ("memory_budget", ["70GB", "70G", "0.07 TB", 7e10], 70 * 10**9),
        ("param_dtype", ["bfloat16", "torch.bfloat16", torch.bfloat16], torch.bfloat16),
        ("reduce_dtype", [None, "float32", torch.float32], None),
        (
            "timeout",
            [90, 90.0, "0:01:30", "90", "90s", "1.5m", "1 min 30 s", "0.025h", timedelta(seconds=90)],
            timedelta(seconds=90),
        ),
        ("layers", ["Block", ["Block"], {"Block"}, OmegaConf.create(["Block"])], ("Block",)),
    ],
)
def test_all_forms_of_a_value_mean_the_same(name, forms, expected):
    assert {getattr(YaFSDPStrategy(**{name: form})._runtime.options, name) for form in forms} == {expected}


def test_the_name_is_registered_beside_ddp_and_the_strategy_pickles():
    names = ("yafsdp", "ddp_yafsdp", "ddp")
    strategies = [L.Trainer(strategy=name, accelerator="cpu", devices=2).strategy for name in names]
    assert [isinstance(strategy, YaFSDPStrategy) for strategy in strategies] == [True, True, False]
    assert pickle.loads(pickle.dumps(YaFSDPStrategy(zero_stage=2)))._runtime.options.zero_stage == 2


def test_the_engines_defaults_are_the_strategys():
    assert YaFSDPStrategy()._runtime.options == Options()
