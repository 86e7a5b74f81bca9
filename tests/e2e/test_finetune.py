"""Tests examples/finetune.py on a tiny Llama and tokenizer that the test makes."""

import csv
import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import finetune
from finetune_files import read_tokens
from finetune_model import FineTune
from llama import next_token_loss
from ranks import run_ranks
from text_files import TextError
from token_data import TokenData

WORDS = ["<s>", "</s>", "?", "user", "assistant", "one", "two", "three", "four", "пять"]
QLORA = pytest.param(["--lora-rank=2", "--quantize"], marks=pytest.mark.slow)
TEMPLATE = (
    "{% if messages[0].role != 'user' %}{{ raise_exception('the user speaks first') }}{% endif %}"
    "<s> {% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>", unk_token="?")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(WORDS), max_position_embeddings=64, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


def write_records(path, records):
    path.write_text("\n".join(json.dumps(record, ensure_ascii=False) for record in records), encoding="utf-8")
    return str(path)


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "data.jsonl", [{"text": " ".join(WORDS[5 : 7 + n % 4])} for n in range(60)])


def logged(output, name):
    """Return a metric by step, over all the runs that wrote to this folder."""
    texts = [path.read_text().splitlines() for path in sorted(output.glob("logs/*/metrics.csv"))]
    return {int(row["step"]): float(row[name]) for text in texts for row in csv.DictReader(text) if row.get(name)}


@pytest.mark.parametrize("lora", [[], ["--lora-rank=2"], QLORA], ids=["full", "lora", "qlora"])
def test_it_equals_ddp_resumes_and_exports(tmp_path, monkeypatch, pretrained, data, lora):
    # On some CPUs an evaluation would repack DDP's weights for good, and cut them off from backward.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", bool)

    def run(output, *more):
        short = ["--accelerator=cpu", "--steps=5", "--eval-every=2", "--sequence-length=8", "--learning-rate=0.01"]
        finetune.main([str(pretrained), data, f"--output={tmp_path / output}", *short, *lora, *more])

    def lose_power(module, batch, batch_idx):
        if batch_idx == 3:
            raise OSError("power cut")

    def interrupted():
        monkeypatch.setattr(FineTune, "on_train_batch_start", lose_power)
        with pytest.raises(Exception, match="power cut"):
            run("resumed")

    def finished():
        run("baseline", "--strategy=ddp")
        run("resumed")
        run("resumed")
        with pytest.raises(ValueError, match="--sequence-length was 8, not 4"):
            run("resumed", "--sequence-length=4")

    run_ranks(interrupted)
    run_ranks(finished)

    ours, ddps = tmp_path / "resumed", tmp_path / "baseline"
    assert list(logged(ours, "train_loss")) == [0, 1, 2, 3, 4]
    for name in ("train_loss", "val_loss"):
        assert logged(ours, name) == pytest.approx(logged(ddps, name), rel=1e-5)
    before, *_, after = logged(ours, "val_loss").values()
    assert after < before

    saved = torch.load(ours / "checkpoints" / "last.ckpt")["state_dict"]
    assert all("lora_" in key for key in saved) == bool(lora)
    export = ours / "export"
    if lora:
        model = AutoPeftModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(export)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    tokens = read_tokens(data, AutoTokenizer.from_pretrained(export), "text", "utf-8")
    samples = TokenData(tokens, data, 8, 1, 0.05, 0).validation[:]
    with torch.no_grad():
        loss = float(next_token_loss(model(samples[:, :-1]).logits, samples[:, 1:]))
    assert loss == pytest.approx(after, rel=0.05 if "--quantize" in lora else 1e-5)  # The base is not quantized here.


def test_each_document_has_one_start_and_one_end_token(tmp_path, pretrained):
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    path = write_records(tmp_path / "a.jsonl", [{"text": "four пять"}, {"messages": chat}])
    words = [WORDS[token] for token in read_tokens(path, tokenizer, "text", "utf-8")]
    assert " ".join(words) == "<s> four пять </s> <s> user one </s> assistant two </s>"

    path = write_records(tmp_path / "b.jsonl", [{"messages": chat}, {"messages": chat[1:]}])
    with pytest.raises(TextError, match=r"b\.jsonl, line 2: the chat template failed .*the user speaks first"):
        read_tokens(path, tokenizer, "text", "utf-8")


def test_bad_input_stops_with_a_message_before_any_rank_starts(tmp_path, pretrained, data):
    for arguments, message in [
        ([tmp_path / "absent", data], "absent is neither a folder nor a model"),
        ([tmp_path, data], "lacks config.json or .safetensors"),
        ([pretrained, data], "takes 64 tokens at most"),
        ([pretrained, tmp_path / "absent.txt", "--sequence-length=8"], "absent.txt does not exist"),
        ([pretrained, data, "--sequence-length=8", "--field=body"], 'line 1: no "body"'),
        ([pretrained, data, "--sequence-length=8", "--validation-share=5"], "between 0 and 1"),
    ]:
        with pytest.raises(SystemExit, match=message):
            finetune.main(list(map(str, arguments)))
