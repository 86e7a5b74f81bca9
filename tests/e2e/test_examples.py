"""Tests examples/train.py, as a script and on forked ranks."""

import csv
import io
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir

import devices
import language_model
import train
from language_model import LanguageModel
from ranks import run_command, run_ranks

SHORT = [
    "trainer=cpu",
    "model.depth=2",
    "model.sample_bytes=8",
    "data.sequence_length=32",
    "+trainer.limit_val_batches=4",
]


def run_train(folder, *overrides, base=SHORT):
    with initialize_config_dir(str(Path(__file__).parents[2] / "conf"), version_base="1.3"):
        config = compose("train", [*base, f"output_dir='{folder}'", *overrides])
    return train.main(config)


def weights(checkpoint):
    return LanguageModel.load_from_checkpoint(checkpoint, map_location="cpu").state_dict()


def validations_in(output):
    with (output / "logs" / "metrics.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["val_loss"]]


@pytest.mark.slow
def test_the_script_learns_the_users_text_and_refuses_to_sweep_ddp(tmp_path):
    (tmp_path / "my text.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 200, encoding="utf-16")
    overrides = ["data.path='my text.txt'", "trainer.max_steps=45", "trainer.val_check_interval=10"]
    command = [sys.executable, train.__file__, "--multirun", "strategy=yafsdp,ddp", *SHORT, *overrides]
    done = run_command(command, tmp_path)
    assert "Run this strategy without --multirun" in done.stderr

    (output,) = tmp_path.glob("multirun/*/*/0")
    validations = validations_in(output)
    assert [int(row["step"]) + 1 for row in validations] == [10, 20, 30, 40, 45]
    assert float(validations[-1]["val_loss"]) < 0.5 * float(validations[0]["val_loss"])
    assert float(validations[-1]["val_perplexity"]) < 3
    assert "tokens_per_second" in (output / "logs" / "metrics.csv").read_text()
    assert done.stdout.count("Sample: 'The ") == 1
    assert "step45.ckpt" in done.stdout
    assert (
        LanguageModel.load_from_checkpoint(output / "checkpoints" / "last.ckpt").generate("The qu", 3, 0.01)
        == "The quick"
    )


def test_it_equals_ddp_and_resumes_where_it_stopped(tmp_path):
    steps = ["trainer.max_steps=6", "trainer.val_check_interval=6", "trainer.accumulate_grad_batches=2"]

    def work():
        return [
            run_train(tmp_path / "ddp", *steps, "strategy=ddp"),
            run_train(tmp_path / "unbroken", *steps, "+callbacks.checkpoint.save_top_k=-1"),
            run_train(tmp_path / "resumed", *steps, f"ckpt_path='{tmp_path}/unbroken/checkpoints/step3.ckpt'"),
        ]

    (ddp, unbroken, resumed), _ = run_ranks(work)
    assert unbroken == pytest.approx(ddp, rel=1e-5)
    assert resumed == unbroken
    ddp, unbroken, resumed = (
        weights(tmp_path / run / "checkpoints" / "step6.ckpt") for run in ("ddp", "unbroken", "resumed")
    )
    torch.testing.assert_close(unbroken, ddp, atol=1e-4, rtol=0)
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.gpu
def test_the_gpu_config_learns_real_text_as_ddp_does_and_saves_and_samples(tmp_path):
    def work():
        placement = [f"trainer.{key}={value}" for key, value in devices.placement(2).items()]
        base = ["trainer=gpu", *placement, "data.sequence_length=32", "model.sample_bytes=24"]
        base += ["trainer.max_steps=30", "trainer.val_check_interval=10", "+trainer.limit_val_batches=4"]
        run_train(tmp_path / "ddp", "strategy=ddp", base=base)
        with redirect_stdout(io.StringIO()) as printed:
            run_train(tmp_path / "yafsdp", base=base)
        return printed.getvalue()

    printed, _ = run_ranks(work, timeout=500)
    ours, ddps = ([float(row["val_loss"]) for row in validations_in(tmp_path / name)] for name in ("yafsdp", "ddp"))
    assert 4 > ours[0] > ours[1] > ours[2]
    assert ours == pytest.approx(ddps, rel=0.01)
    assert re.search(r"Sample: .The .{24}", printed) and "step30.ckpt" in printed
    ours, ddps = (weights(tmp_path / name / "checkpoints" / "step30.ckpt") for name in ("yafsdp", "ddp"))
    torch.testing.assert_close(ours, ddps, atol=0.04, rtol=0)  # Under `param_dtype` the embedding is rounded too.


def test_a_big_model_is_built_empty_under_yafsdp_alone(tmp_path, monkeypatch):
    assert list(LanguageModel("llama3_70b").parameters()) == []
    monkeypatch.setattr(language_model, "DEFERRED_INIT_THRESHOLD", 0)

    def work():
        ordinary = []
        build = LanguageModel.configure_model

        def configure_model(module):
            build(module)
            ordinary.append(type(module.llama.head.weight) is torch.nn.Parameter)

        LanguageModel.configure_model = configure_model
        losses = [run_train(tmp_path / name, "trainer.max_steps=10", f"strategy={name}") for name in ("yafsdp", "ddp")]
        return ordinary, losses

    (ordinary, (ours, ddps)), _ = run_ranks(work)
    assert ordinary == [False, True]
    assert ours < 5
    assert ours == pytest.approx(ddps, rel=0.1)
    assert weights(tmp_path / "yafsdp" / "checkpoints" / "last.ckpt")["llama.embedding.weight"].std() > 0.9
