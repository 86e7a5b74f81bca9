"""The `yafsdp` command, on the published folders of mixture-of-experts models."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from expert_models import FORMATS, publish, reference
from lightning_yafsdp.cli.main import main

QUANTIZED = ("deepseek_v3-fp8", "gpt_oss-mxfp4")
STACKED = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture
def export(tmp_path):
    def run(state, *options):
        torch.save({"state_dict": {f"net.{key}": t.detach() for key, t in state.items()}}, tmp_path / "a.ckpt")
        main(["export", *map(str, (tmp_path / "a.ckpt", tmp_path / "out", "--base", tmp_path / "base", *options))])
        return tmp_path / "out"

    return run


def adapt(model, targets=r".*\.o_proj", **settings):
    return get_peft_model(model, LoraConfig(r=2, lora_alpha=6, target_modules=targets, **settings))


def train(model):
    """Return the tensors that have changed."""
    trained = {key: param for key, param in model.named_parameters() if param.requires_grad}
    for param in trained.values():
        param.data.add_(torch.rand_like(param) / 9)
    return trained


def set_quantization(folder, quantization):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def assert_opens_as(folder, model, **tolerances):
    assert "quantization_config" not in json.loads((folder / "config.json").read_bytes())
    opened, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), **tolerances)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_model_is_planned_dequantized(tmp_path, capsys, name):
    def plan():
        main(["plan", str(tmp_path), "--ranks", "2", "--memory", "1GiB", "--tokens", "8", "--json"])
        return json.loads(capsys.readouterr().out)

    publish(name, tmp_path)
    published = plan()
    set_quantization(tmp_path, None)
    assert published == plan()


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_base_gives_a_plain_model(tmp_path, export, name):
    train(model := reference(publish(name, tmp_path / "base")))
    assert_opens_as(export(model.state_dict()), model, rtol=0, atol=0)


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "fp8"},
        {"quant_method": "fp8", "fmt": "e5m2", "weight_block_size": [8, 16]},
        {"quant_method": "other", "weight_block_size": [8, 16]},
        "mxfp4",
    ],
)
def test_other_quantization_is_refused(tmp_path, export, quantization):
    set_quantization(publish("mixtral", tmp_path / "base"), quantization)
    with pytest.raises(SystemExit, match="neither FP8 in blocks nor MXFP4"):
        export({"a": torch.ones(1)})


@pytest.mark.parametrize("name", FORMATS)
def test_adapters_alone_merge_into_the_published_files(tmp_path, export, name):
    model = adapt(reference(publish(name, tmp_path / "base")))
    out = export(train(model), "--lora-alpha", 6, "--merge", "--dtype", "float32")
    assert_opens_as(out, model.merge_and_unload())


@pytest.mark.parametrize("name", ["mixtral", *QUANTIZED])
def test_adapters_on_stacked_experts_merge_with_their_settings(tmp_path, export, name):
    model = adapt(reference(publish(name, tmp_path / "base")), "all-linear", target_parameters=STACKED)
    model.peft_config["default"].save_pretrained(tmp_path / "settings")
    with pytest.raises(SystemExit, match=r"stacked experts .* Pass --adapter-config"):
        export(trained := train(model), "--lora-alpha", 6, "--merge")
    out = export(trained, "--adapter-config", tmp_path / "settings", "--merge", "--dtype", "float32")
    assert_opens_as(out, model.merge_and_unload())


def test_adapters_on_stacked_experts_open_with_peft(tmp_path, export):
    train(model := adapt(reference(publish("mixtral", tmp_path / "base")), "all-linear"))
    model.peft_config["default"].save_pretrained(tmp_path / "settings")
    out = export(model.state_dict(), "--adapter-config", tmp_path / "settings")
    opened = AutoPeftModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(opened.merge_and_unload().state_dict(), model.merge_and_unload().state_dict())


def test_merged_experts_keep_the_dtype_of_the_files(tmp_path, export):
    reference(publish("mixtral", tmp_path / "fp32"), torch.bfloat16).save_pretrained(tmp_path / "base")
    out = export(train(adapt(reference(tmp_path / "base"))), "--lora-alpha", 6, "--merge")
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("name", ["mixtral", *QUANTIZED])
def test_changed_experts_are_not_left_out_of_adapters(tmp_path, export, name):
    state = adapt(reference(publish(name, tmp_path / "base"))).state_dict()
    export(state, "--lora-alpha", 6)
    state["base_model.model.model.layers.1.mlp.experts.down_proj"][-1, -1, -1] += 1
    with pytest.raises(SystemExit, match=r"leave them out: model\.layers\.1\.mlp\.experts\.down_proj\. Use --merge"):
        export(state, "--lora-alpha", 6)


def test_fp8_codes_are_not_merged_as_values(tmp_path, export):
    model = adapt(reference(publish("deepseek_v3-fp8", tmp_path / "base")))
    files, key = load_file(tmp_path / "base/model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    state = train(model) | {f"base_model.model.{name}": files[name] for name in (key, f"{key}_scale_inv")}
    assert_opens_as(export(state, "--lora-alpha", 6, "--merge"), model.merge_and_unload())

    unscaled = {name: tensor.clone() for name, tensor in files.items() if name != f"{key}_scale_inv"}
    save_file(unscaled, tmp_path / "base/model.safetensors")
    with pytest.raises(SystemExit, match=f"quantized values for {key}"):
        export(state, "--lora-alpha", 6, "--merge")
