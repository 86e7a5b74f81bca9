"""The public names of the releases so far. Entries may be added to these lists, but never changed or removed."""

import inspect
import json
import re
import runpy
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.utils import get_class

import lightning_yafsdp
import lightning_yafsdp.pl
from lightning_yafsdp.cli.main import main
from lightning_yafsdp.comm.errors import RankLostError, RanksDisagreeError

ROOT = Path(__file__).parents[2]
OPTIONS = {
    "layers": None,
    "zero_stage": 3,
    "activation_checkpointing": 0,
    "memory_budget": None,
    "param_dtype": None,
    "reduce_dtype": None,
    "shard_size": None,
    "checkpoint_format": "file",
    "async_checkpoint": False,
    "timeout": 1800,
    "process_group_backend": None,
    "start_method": "popen",
    "transport": "auto",
    "cpu_offload": False,
}
COMMANDS = {
    "plan": "ranks tokens memory precision sequence-length shard-size optimizer layers set json "
    "param-dtype reduce-dtype gpus-per-node gpu network cpu-offload host-memory lora-rank quantize reference-model "
    "average",
    "export": "dtype strip-prefix base max-shard-size lora-alpha adapter-config merge",
}
SCRIPTS = {
    "bench.py": "scenarios contenders accelerator ranks preset depth sequence-length batch-size rounds warm-up steps "
    "options output",
    "bench_budget.py": "steps factors",
    "bench_checkpoint.py": "gigabytes contenders repeats accelerator ranks folder",
    "bench_scale.py": "layers",
    "bench_timeline.py": "only layers",
    "finetune.py": "output lora-rank learning-rate steps batch-size accumulate sequence-length eval-every eval-batches "
    "validation-share field encoding seed strategy options accelerator devices nodes precision quantize",
}
PLAN_KEYS = (
    "parameters layers units ranks batch_shape precision memory fits least_memory recomputed_layers kept_units options "
    "advice yafsdp ddp prediction"
)
MEMORY_KEYS = "weights gradients optimizer_state buffers activations peak traffic"
CONFIG_GROUPS = {
    "callbacks": "default none",
    "data": "text",
    "experiment": "smoke yandex_llama2_13b yandex_llama2_34b yandex_llama2_70b yandex_llama3_8b yandex_llama3_70b",
    "logger": "csv none",
    "model": "tiny small llama_1b llama2_7b llama2_13b llama2_34b llama2_70b llama3_8b llama3_70b",
    "strategy": "ddp gpu",
    "trainer": "default cpu gpu",
}


def defaults(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def missing(names, found):
    return set(names.split()) - set(found)


def flags(capsys, show_help):
    with pytest.raises(SystemExit):
        show_help()
    return re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE)


def test_the_package_exports_little():
    assert lightning_yafsdp.__all__ == ["CommunicationMonitor", "YaFSDPStrategy", "load_pretrained"]
    assert list(defaults(lightning_yafsdp.load_pretrained))[:2] == ["module", "path"]
    assert defaults(lightning_yafsdp.load_pretrained)["strict"] is True


@pytest.mark.parametrize(("package", "lightning"), [(lightning_yafsdp, L), (lightning_yafsdp.pl, pl)])
def test_the_strategy_and_the_monitor(package, lightning):
    assert defaults(package.YaFSDPStrategy).items() >= OPTIONS.items()
    assert defaults(package.CommunicationMonitor).items() >= {"every_n_batches": 1, "picture": None}.items()
    assert type(lightning.Trainer(strategy="yafsdp", accelerator="cpu").strategy) is package.YaFSDPStrategy
    assert type(lightning.Trainer(strategy="ddp_yafsdp", accelerator="cpu").strategy) is package.YaFSDPStrategy
    assert package.YaFSDPStrategy(broadcast_buffers=False, find_unused_parameters=True)
    assert issubclass(package.CommunicationMonitor, lightning.Callback)


def test_fabrics_strategy_has_the_same_options():
    ours, trainers = defaults(lightning_yafsdp.fabric.YaFSDPStrategy), defaults(lightning_yafsdp.YaFSDPStrategy)
    assert (ours.pop("precision"), ours) == (trainers.pop("precision_plugin"), trainers)
    assert type(L.Fabric(strategy="yafsdp", accelerator="cpu").strategy) is lightning_yafsdp.fabric.YaFSDPStrategy
    with pytest.raises(ValueError, match=r"for Fabric, from lightning_yafsdp\.fabric"):
        L.Fabric(strategy=lightning_yafsdp.YaFSDPStrategy())


def test_the_exception_types():
    assert issubclass(RankLostError, RuntimeError) and issubclass(RanksDisagreeError, RuntimeError)
    for options in ({"zero_stage": 1}, {"unknown": 1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            lightning_yafsdp.YaFSDPStrategy(**options)


def test_the_hydra_configs():
    stored = dict(ConfigStore.instance().load("strategy/yafsdp.yaml").node)
    assert stored.items() >= ({"_target_": "lightning_yafsdp.YaFSDPStrategy"} | OPTIONS).items()
    for group, choices in CONFIG_GROUPS.items():
        assert not missing(choices, (path.stem for path in (ROOT / "conf" / group).iterdir()))
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        config = compose("train")
    assert not missing("model data trainer strategy callbacks logger seed ckpt_path output_dir", config.keys())
    assert not missing(
        "preset depth learning_rate weight_decay prompt sample_bytes",
        defaults(get_class("language_model.LanguageModel")),
    )
    assert not missing(
        "path sequence_length batch_size validation_share field encoding seed",
        defaults(get_class("byte_data.ByteData")),
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_the_commands_flags(command, capsys):
    assert not missing(COMMANDS[command], flags(capsys, lambda: main([command, "--help"])))


def test_the_json_of_a_plan(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    main(["plan", "llama:Llama", "--set=depth=1", "--ranks=2", "--tokens=8", "--memory=1GB", "--json"])
    answer = json.loads(capsys.readouterr().out)
    assert not missing(PLAN_KEYS, answer)
    assert not missing(MEMORY_KEYS, answer["yafsdp"]) and not missing(f"{MEMORY_KEYS} fits", answer["ddp"])


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_example_scripts_flags(script, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    found = flags(capsys, lambda: runpy.run_path(str(ROOT / "examples" / script), run_name="__main__"))
    assert not missing(SCRIPTS[script], found)
