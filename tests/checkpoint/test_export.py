"""`yafsdp export`, from the kept checkpoints of both formats and from files that torch wrote."""

import copy
import os
from pathlib import Path

import fsspec
import pytest
import torch
from omegaconf import OmegaConf
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load, load_file, save
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from lightning_yafsdp.checkpoint import export as export_module
from lightning_yafsdp.cli.main import main

DATA = Path(__file__).parents[1] / "data"


def export(*args):
    main(["export", *map(str, args)])


@pytest.mark.parametrize("name", ["file-0.1.ckpt", "distributed-0.1.ckpt"])
def test_both_formats_export_their_weights(tmp_path, monkeypatch, name):
    monkeypatch.setattr(export_module, "BLOCK", 7)
    export(DATA / name, tmp_path / "out.safetensors")
    expected = torch.load(DATA / "file-0.1.ckpt")["state_dict"]
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_from_pretrained_opens_the_result(tmp_path, capsys, tied):
    sizes = {"vocab_size": 19, "hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=tied))
    state = {f"net._orig_mod.{key}": value for key, value in model.state_dict().items()}
    saved = {"state_dict": state | {"network": torch.ones(1)}, "hyper_parameters": OmegaConf.create({"lr": 1})}
    torch.save(saved, tmp_path / "a.ckpt")
    export(tmp_path / "a.ckpt", tmp_path / "out", "--dtype", "bfloat16", "--strip-prefix", "net")
    printed = capsys.readouterr()
    assert "100%" in printed.err and "network" in printed.out
    model.config.save_pretrained(tmp_path / "out")
    loaded, report = LlamaForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied


def test_only_floating_point_tensors_change_dtype_and_views_are_resolved(tmp_path):
    base = torch.rand(3, 5)
    others = {"mask": base[0] > 0.5, "count": torch.tensor(3), "none": torch.empty(0, 2, dtype=torch.int32)}
    floats = {"turned": base.t(), "row": base[1], "parameter": torch.nn.Parameter(base.double())}
    torch.save({"state_dict": others | floats | {"_extra_state": {"a": 1}}}, tmp_path / "a.ckpt")
    export(tmp_path / "a.ckpt", tmp_path, "--dtype", "float16")
    expected = others | {key: value.half() for key, value in floats.items()}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)


def test_no_code_from_the_checkpoint_runs(tmp_path):
    class Eager:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"state_dict": {"a": torch.ones(2)}, "other": Eager()}, tmp_path / "a.ckpt")
    export(tmp_path / "a.ckpt", tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a.ckpt", "model.safetensors"]


def test_bad_input_ends_with_a_message_and_no_output(tmp_path):
    torch.save({"state_dict": {"net.a": torch.full((4,), 77, dtype=torch.uint8)}}, tmp_path / "good.ckpt")
    (tmp_path / "flipped.ckpt").write_bytes((tmp_path / "good.ckpt").read_bytes().replace(b"MMMM", b"MMLM"))
    torch.save({"state_dict": {"a": torch.eye(2).to_sparse()}}, tmp_path / "sparse.ckpt")
    torch.save({"a": torch.ones(2)}, tmp_path / "bare.ckpt")
    for name, options, words in [
        ("missing.ckpt", [], "no such file"),
        ("flipped.ckpt", [], "checksum of net.a is wrong"),
        ("sparse.ckpt", [], "a is not a plain dense tensor"),
        ("bare.ckpt", [], "no 'state_dict'"),
        ("good.ckpt", ["--strip-prefix", "model."], "keys start with: net"),
    ]:
        with pytest.raises(SystemExit, match=f"{name}: .*{words}"):
            export(tmp_path / name, tmp_path / "out", *options)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (save({"a": torch.ones(2)}), "is a safetensors file"),
        ('\r\n {"a": 1}'.encode("utf-16"), "is a JSON file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "is a Git LFS pointer"),
    ],
    ids=["safetensors", "json", "lfs"],
)
def test_another_kind_of_file_is_called_what_it_is(tmp_path, content, words):
    (tmp_path / "a.ckpt").write_bytes(content)
    with pytest.raises(SystemExit, match=words):
        export(tmp_path / "a.ckpt", tmp_path / "out")


def test_an_overflow_is_reported_and_the_target_may_be_a_url(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = {"large": torch.tensor([1e6]), "mask": torch.tensor([-torch.inf])}
    torch.save({"net": state, "optimizer": {"state": {}}, "step": 3}, "fabric.ckpt")
    export("fabric.ckpt", "memory://bucket/out", "--dtype", "float16")
    assert "hold infinities: large. " in capsys.readouterr().err and os.listdir() == ["fabric.ckpt"]
    assert load(fsspec.filesystem("memory").cat("bucket/out/model.safetensors")).keys() == state.keys()


# For from_pretrained and peft

TOKENS = torch.tensor([[1, 5, 7, 2]])


def pretrained(folder, architecture="llama", tied=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 19, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = AutoConfig.for_model(architecture, intermediate_size=10, tie_word_embeddings=tied, **sizes)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def train_and_save(model, path, *, trained_only=False):
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.rand_like(param) * param.requires_grad / 9)
    state = {k: t.detach() for k, t in model.state_dict(keep_vars=True).items() if t.requires_grad or not trained_only}
    torch.save({"state_dict": {f"net.{key}": value for key, value in state.items()}}, path)
    return model.eval()(TOKENS).logits


def test_a_model_goes_into_several_files_beside_its_config(tmp_path):
    expected = train_and_save(pretrained(base := tmp_path / "base", tied=True), checkpoint := tmp_path / "a.ckpt")
    for size, count in (("1GB", 1), ("1KB", 7), ("3KB", 2)):  # Each leaves none of the files of the one before.
        export(checkpoint, out := tmp_path / "out", "--base", base, "--max-shard-size", size)
        assert len(list(out.glob("*.safetensors"))) == count and (out / "chat_template.jinja").exists()
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits, expected)


LORA = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear"}


@pytest.mark.parametrize("trained_only", [False, True])
@pytest.mark.parametrize(
    ("architecture", "config", "needs_config"),
    [
        ("llama", LoraConfig(**LORA, rank_pattern={"up_proj": 3}, modules_to_save=["lm_head"]), False),
        ("gpt2", LoraConfig(**LORA, use_dora=True), False),
        ("llama", LoraConfig(**LORA, use_rslora=True), True),
        ("gpt2", IA3Config(), True),
    ],
    ids=["lora", "dora", "rslora", "ia3"],
)
def test_adapters_open_with_peft_and_merged(tmp_path, architecture, config, needs_config, trained_only):
    model = get_peft_model(pretrained(base := tmp_path / "base", architecture), config := copy.deepcopy(config))
    expected = train_and_save(model, checkpoint := tmp_path / "a.ckpt", trained_only=trained_only)
    config.save_pretrained(tmp_path / "settings")
    settings = ["--adapter-config", tmp_path / "settings"] if needs_config else ["--lora-alpha", 6]
    export(checkpoint, tmp_path / "adapters", "--base", base, *settings)
    opened = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapters", dtype=torch.float32)
    torch.testing.assert_close(opened(TOKENS).logits, expected)
    export(checkpoint, tmp_path / "merged", "--base", base, "--merge", "--dtype", "float32", *settings)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(TOKENS).logits, expected)


def test_a_module_called_base_model_is_no_adapter(tmp_path):
    torch.save({"state_dict": pretrained(tmp_path / "base").state_dict(prefix="base_model.")}, tmp_path / "a.ckpt")
    export(tmp_path / "a.ckpt", tmp_path / "out", "--base", tmp_path / "base/config.json")
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)[1].values())


def test_what_would_not_open_is_refused_with_what_is_missing(tmp_path, capsys):
    model, base = pretrained(tmp_path / "base"), ["--base", tmp_path / "base"]
    pretrained(tmp_path / "other", "gpt2")
    state = model.state_dict()
    torch.save({"state_dict": {key: state[key] for key in list(state)[1:]}}, tmp_path / "partial.ckpt")
    torch.save({"policy": state, "reference": state}, tmp_path / "two.ckpt")
    train_and_save(adapted := get_peft_model(model, LoraConfig(**LORA)), tmp_path / "lora.ckpt")
    model.model.norm.requires_grad_()
    train_and_save(adapted, tmp_path / "norm.ckpt")
    torch.save({"state_dict": {"net.prompt_encoder.default.embedding.weight": torch.ones(2)}}, tmp_path / "prompt.ckpt")
    LoraConfig(r=2, target_modules=["q_proj"]).save_pretrained(tmp_path / "settings")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": "2"}')
    for name, options, words in [
        ("lora.ckpt", [*base, "--adapter-config", tmp_path], "peft cannot adapt"),
        ("lora.ckpt", [], "Pass --base"),
        ("lora.ckpt", base, "pass --lora-alpha"),
        ("lora.ckpt", [*base, "--adapter-config", tmp_path / "settings"], "adapters differ .*k_proj"),
        ("lora.ckpt", [*base, "--adapter-config", tmp_path / "two.ckpt"], "is not an adapter_config.json"),
        ("lora.ckpt", ["--base", tmp_path / "other", "--lora-alpha", 1], "none of its weights"),
        ("norm.ckpt", [*base, "--lora-alpha", 6], "would leave them out: model.norm.weight. Use --merge"),
        ("prompt.ckpt", base, "learned prompt"),
        ("partial.ckpt", base, "lacks these weights .*embed_tokens"),
        ("partial.ckpt", [*base, "--merge"], "holds no adapters"),
        ("two.ckpt", base, "policy., reference. Choose one with --strip-prefix"),
    ]:
        with pytest.raises(SystemExit, match=words):
            export(tmp_path / name, tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()
    export(tmp_path / "lora.ckpt", tmp_path / "raw.safetensors")
    assert "from_pretrained cannot open them" in capsys.readouterr().out
