"""`yafsdp export`, from the kept checkpoints of both formats and from files that torch wrote."""

import os
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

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
