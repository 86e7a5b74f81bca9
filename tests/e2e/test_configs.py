"""Every file in conf/ builds real objects, and every experiment runs."""

import math
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

import train
from language_model import LanguageModel
from lightning_yafsdp import YaFSDPStrategy
from llama import PRESETS
from ranks import run_ranks

CONF = Path(__file__).parents[2] / "conf"
CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in CONF.glob("*/*.yaml"))
EXPERIMENTS = [choice for choice in CHOICES if choice.startswith("experiment=")]
ON_THIS_MACHINE = ["trainer.accelerator=cpu", "trainer.devices=2", "trainer.num_nodes=1"]


def configure(folder, *overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose("train", [f"output_dir='{folder}'", *overrides])


@pytest.mark.parametrize("choice", CHOICES)
def test_a_config_builds(tmp_path, choice):
    config = configure(tmp_path, choice, *ON_THIS_MACHINE)
    trainer = train.build_trainer(config)
    assert isinstance(trainer.strategy, YaFSDPStrategy) == (choice != "strategy=ddp")
    assert (trainer.checkpoint_callback is None) == (choice == "callbacks=none")
    assert (trainer.logger is None) == (choice == "logger=none")
    assert isinstance(instantiate(config.model), LanguageModel)
    assert len(instantiate(config.data).training[0]) == config.data.sequence_length + 1


def test_each_preset_has_its_config(tmp_path):
    assert [configure(tmp_path, f"model={preset}").model.preset for preset in PRESETS] == list(PRESETS)


@pytest.mark.parametrize(
    ("preset", "gpus", "recomputed"),
    [
        ("llama3_8b", 64, 0),
        ("llama2_13b", 128, 0),
        ("llama2_34b", 256, 0),
        ("llama2_70b", 256, 16),
        ("llama3_70b", 256, 20),
    ],
)
def test_experiments_hold_yandexs_settings(tmp_path, preset, gpus, recomputed):
    config = configure(tmp_path, f"experiment=yandex_{preset}")
    assert (config.model.preset, config.trainer.precision) == (preset, "bf16-mixed")
    assert (config.strategy.param_dtype, config.strategy.reduce_dtype) == ("bfloat16", None)
    assert config.trainer.devices * config.trainer.num_nodes == gpus
    assert config.data.batch_size * config.data.sequence_length == 2048
    assert config.strategy.activation_checkpointing == recomputed


def test_the_gpu_trainer_gathers_in_bf16_unless_another_precision_or_strategy_is_chosen(tmp_path):
    def strategy(*overrides):
        return configure(tmp_path, "trainer=gpu", *overrides).strategy

    assert strategy().param_dtype == strategy("strategy.zero_stage=2").param_dtype == "bfloat16"
    assert strategy("trainer.precision=32-true").param_dtype is strategy("strategy=yafsdp").param_dtype is None
    assert "param_dtype" not in strategy("strategy=ddp")


def test_every_option_can_be_set_from_the_command_line(tmp_path):
    given = {
        "layers": "[Block,'*.head']",
        "zero_stage": 2,
        "activation_checkpointing": "all",
        "memory_budget": "70GiB",
        "cpu_offload": "optimizer",
        "expert_parallel": "true",
        "param_dtype": "bfloat16",
        "reduce_dtype": "bfloat16",
        "shard_size": "node",
        "transport": "collectives",
        "checkpoint_format": "distributed",
        "async_checkpoint": "true",
        "timeout": 90,
        "process_group_backend": "gloo",
        "start_method": "spawn",
        "broadcast_buffers": "false",
    }
    assert set(given) == set(configure(tmp_path).strategy) - {"_target_"}
    for name, value in given.items():
        config = configure(tmp_path, f"strategy.{name}={value}").strategy
        assert instantiate(config)._runtime.options != YaFSDPStrategy()._runtime.options, name


@pytest.mark.slow
def test_every_experiment_runs_on_a_small_model(tmp_path):
    small = ["model=tiny", "model.sample_bytes=2", "data.sequence_length=8", "trainer.max_steps=2", "callbacks=none"]
    configs = [
        configure(tmp_path, choice, *small, *ON_THIS_MACHINE, "++trainer.limit_val_batches=1") for choice in EXPERIMENTS
    ]
    for config in configs:
        config.model.depth = config.strategy.activation_checkpointing + 1
    losses, _ = run_ranks(lambda: [train.main(config) for config in configs])
    assert len(losses) == len(EXPERIMENTS)
    assert all(math.isfinite(loss) for loss in losses)
