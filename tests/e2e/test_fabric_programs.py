"""Whole Fabric programs: each way of starting and of ending them, and the examples."""

import csv
import json
import os
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from lightning import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

from ranks import free_port, run_command, run_ranks

SCRIPT = str(Path(__file__).with_name("launched_fabric.py"))
EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def torchrun():
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]


@pytest.mark.parametrize("start_method", ["popen", "spawn", "fork"])
def test_a_run_ends_when_the_last_rank_is_done(tmp_path, start_method):
    done = run_command([sys.executable, SCRIPT, start_method, "well"], tmp_path)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for batch in torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
    for weights in (torch.load(tmp_path / "weights.pt"), torch.load(tmp_path / "after.ckpt")["model"]):
        torch.testing.assert_close(weights, net.state_dict())


@pytest.mark.parametrize(
    ("launcher", "ending", "message"),
    [
        (torchrun, "raising", r"\[rank1\]: ArithmeticError: the first cause"),
        (list, "raising", r"Rank 1 stopped after 2 optimizer steps, .* ArithmeticError: the first cause"),
        (list, "leaving", r"rank 1 is ending the run"),
    ],
    ids=["torchrun", "raising", "leaving"],
)
def test_a_rank_that_stops_early_is_named(tmp_path, launcher, ending, message):
    done = run_command([sys.executable, *launcher(), SCRIPT, "popen", ending], tmp_path)
    assert done.returncode and re.search(message, done.stderr), done.stderr
    assert not (tmp_path / "after.ckpt").exists()


def run_example(name, *arguments):
    sys.argv = [name, *map(str, arguments)]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_plain_example_learns_and_resumes(tmp_path):
    def work():
        printed = []
        for epochs in (1, 3):
            sys.stdout.write = printed.append
            run_example("fabric_loop.py", "--epochs", epochs, "--checkpoint", tmp_path / "a.ckpt")
        return re.findall(r"epoch (\d): loss (\S+)", "".join(printed))

    lines = run_ranks(work, checked=False)[0]
    assert [epoch for epoch, _ in lines] == ["1", "2", "3"] and float(lines[-1][1]) < float(lines[0][1])


# litgpt

WORDS = ["<s>", "</s>", "?", "one", "two", "three", "four"]
MODEL = {"block_size": 64, "padded_vocab_size": 8, "vocab_size": 7, "n_layer": 3, "n_head": 2, "n_embd": 16}

if find_spec("litgpt"):
    from litgpt.data import DataModule
else:
    DataModule = LightningDataModule


class Tokens(DataModule):
    def connect(self, tokenizer=None, batch_size=1, max_seq_length=None):
        tokens = torch.randint(7, (32, max_seq_length + 1), generator=torch.Generator().manual_seed(0))
        self.train_dataloader = self.val_dataloader = lambda: DataLoader(tokens, batch_size)


@pytest.fixture
def base(tmp_path):
    """A litgpt checkpoint with values for adapters too, which Fabric's DDP would leave uninitialized."""
    litgpt = pytest.importorskip("litgpt")
    from litgpt import lora
    from litgpt.utils import save_config
    from tokenizers import Tokenizer, models, pre_tokenizers

    (folder := tmp_path / "base").mkdir()
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "Words"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    save_config(config := litgpt.Config(**MODEL), folder)
    adapted = lora.GPT(lora.Config(**MODEL, lora_r=8, lora_query=True, lora_value=True)).state_dict()
    torch.save(plain := litgpt.GPT(config).state_dict(), folder / "lit_model.pth")
    return folder, plain | {key: value for key, value in adapted.items() if "lora_" in key}


@pytest.mark.parametrize("command", ["pretrain", "finetune_lora"])
def test_litgpts_own_loops_give_ddps_losses_and_a_model_that_it_opens(tmp_path, base, command):
    import litgpt

    folder, with_adapters = base
    arguments = "--devices=2 --precision=32-true --logger_name=csv --train.micro_batch_size=2 --eval.max_iters=2"
    arguments += " --train.global_batch_size=8 --train.lr_warmup_steps=1 --eval.interval=2 --train.save_interval=2"
    if command == "pretrain":
        arguments += f" tiny --initial_checkpoint_dir={folder} --tokenizer_dir={folder} --train.max_tokens=2048"
        arguments += f" --data={__name__}.Tokens --model_config={json.dumps(MODEL, separators=',:')}"
    else:
        torch.save(with_adapters, folder / "lit_model.pth")
        records = [{"instruction": "one", "output": " ".join(WORDS[3 : 4 + n % 4])} for n in range(64)]
        (tmp_path / "data.json").write_text(json.dumps(records))
        arguments += f" {folder} --data=JSON --data.json_path={tmp_path / 'data.json'} --data.num_workers=0"
        arguments += " --lora_dropout=0 --train.max_steps=4 --eval.max_new_tokens=2"

    def work(strategy, name):
        os.environ["STRATEGY"] = strategy
        torch.compiler.set_stance(force_backend="aot_eager")
        run_example("litgpt_train.py", command, *arguments.split(), f"--out_dir={tmp_path / name}")

    losses, logits = [], []
    for strategy, name in (("ddp", "baseline"), ('{"activation_checkpointing": 1}', "sharded")):
        run_ranks(lambda: work(strategy, name), checked=False)  # noqa: B023
        (log,) = (tmp_path / name).glob("logs/**/metrics.csv")
        losses.append([float(row["loss"]) for row in csv.DictReader(log.read_text().splitlines()) if row["loss"]])
        logits.append(litgpt.LLM.load(tmp_path / name / "final").model(torch.tensor([[3, 4, 5]])))
    assert len(losses[0]) >= 4 and losses[1] == pytest.approx(losses[0], rel=1e-5)
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3)
