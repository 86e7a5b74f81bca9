"""The strategy under LightningCLI, through examples/cli.py."""

import inspect
import sys

import pytest
import torch
import yaml

import cli
from lightning_yafsdp import YaFSDPStrategy
from ranks import run_command, run_ranks

SHORT = [
    "--model.depth=2",
    "--model.sample_bytes=4",
    "--data.sequence_length=16",
    "--trainer.accelerator=cpu",
    "--trainer.devices=2",
    "--trainer.max_steps=4",
    "--trainer.val_check_interval=2",
    *(f"--trainer.limit_{stage}_batches=2" for stage in ("val", "test", "predict")),
]
OPTIONS = list(inspect.signature(YaFSDPStrategy.__init__).parameters)[1:]
BY_CLASS = "--trainer.strategy.class_path=lightning_yafsdp.YaFSDPStrategy"
CONFIG = """
trainer:
  strategy:
    class_path: lightning_yafsdp.YaFSDPStrategy
    init_args:
      layers: [Block]
      zero_stage: 2
      activation_checkpointing: all
      shard_size: node
      async_checkpoint: true
      timeout: "0:02:00"
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {save_top_k: -1, filename: "{step}"}
"""


@pytest.fixture(autouse=True)
def no_arguments_of_pytest(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["cli.py"])


def output_of(capsys, *arguments):
    with pytest.raises(SystemExit):
        cli.main(["fit", *arguments])
    return capsys.readouterr()


@pytest.mark.slow
def test_the_script_starts_its_ranks(tmp_path):
    command = [sys.executable, cli.__file__, "fit", "--trainer.strategy=yafsdp", *SHORT]
    done = run_command(command, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Sample: ") == 1
    (run,) = (tmp_path / "lightning_logs").iterdir()
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["strategy"] == "yafsdp"
    assert [torch.load(path)["global_step"] for path in run.glob("checkpoints/*")] == [4]


def test_the_saved_config_runs_again_and_every_subcommand_takes_a_checkpoint(tmp_path):
    (tmp_path / "mine.yaml").write_text(CONFIG)
    first = tmp_path / "first" / "lightning_logs" / "version_0"

    def run(subcommand, folder, *arguments):
        return cli.main([subcommand, *arguments, f"--trainer.default_root_dir={tmp_path / folder}"]).trainer

    def work():
        trainer = run("fit", "first", f"--config={tmp_path / 'mine.yaml'}", *SHORT)
        saved, last = f"--config={first / 'config.yaml'}", f"--ckpt_path={first}/checkpoints/step=4.ckpt"
        again = run("fit", "again", saved)
        assert again.strategy._runtime.options == trainer.strategy._runtime.options != YaFSDPStrategy()._runtime.options
        losses = [
            trainer.callback_metrics["val_loss"],
            again.callback_metrics["val_loss"],
            run("fit", "resumed", saved, f"--ckpt_path={first}/checkpoints/step=2.ckpt").callback_metrics["val_loss"],
            run("validate", "validated", saved, last).callback_metrics["val_loss"],
            run("test", "tested", saved, last).callback_metrics["test_loss"],
        ]
        predictions = [
            torch.cat(run("predict", name, saved, last, f"--trainer.strategy={name}").predict_loop.predictions)
            for name in ("yafsdp", "ddp")
        ]
        return [float(loss) for loss in losses], predictions

    for losses, (ours, ddps) in run_ranks(work):
        assert losses == pytest.approx([losses[0]] * 5, rel=1e-6)
        assert torch.equal(ours, ddps)


def test_print_config_and_help_show_the_options(capsys):
    printed = output_of(capsys, BY_CLASS, "--print_config").out
    assert list(yaml.safe_load(printed)["trainer"]["strategy"]["init_args"]) == OPTIONS
    shown = output_of(capsys, "--trainer.strategy.help=lightning_yafsdp.YaFSDPStrategy").out
    assert [option for option in OPTIONS if f".{option} " not in shown] == []


@pytest.mark.parametrize("wrong", ["zero_stage=5", "bucket_cap_mb=25"])
def test_a_wrong_option_is_named(capsys, wrong):
    error = output_of(capsys, BY_CLASS, f"--trainer.strategy.{wrong}").err
    assert wrong.partition("=")[0] in error.partition("error:")[2]


def test_a_lone_layer_name_and_a_float_size_are_taken(capsys):
    given = ["--trainer.strategy.layers=Block", "--trainer.strategy.memory_budget=7e10"]
    printed = yaml.safe_load(output_of(capsys, BY_CLASS, *given, "--print_config").out)
    options = YaFSDPStrategy(**printed["trainer"]["strategy"]["init_args"])._runtime.options
    assert (options.layers, options.memory_budget) == (("Block",), 70 * 10**9)
