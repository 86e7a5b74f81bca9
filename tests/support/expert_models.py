"""Tiny random mixture-of-experts models, in folders that are laid out as the published ones are."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

FORMATS = ("mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v3-fp8", "gpt_oss-mxfp4")
EXPERTS = 12  # With more than ten, the order of the names is not that of the numbers.

_BLOCK = (8, 16)
_COMMON = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_ROUTED = {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_SIZES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 16},
    "deepseek_v3": _LATENT | _ROUTED | {"moe_intermediate_size": 48},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16, "hidden_size": 64, "intermediate_size": 64},
}


def publish(name, folder):
    model_type, _, quantization = name.partition("-")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | _SIZES[model_type]))
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.3)
    model.save_pretrained(folder, max_shard_size="1GB" if quantization else "30KB")
    if quantization:
        tensors = load_file(folder / "model.safetensors")
        entries = {"fp8": _quantize_fp8, "mxfp4": _quantize_mxfp4}[quantization](tensors)
        save_file(tensors, folder / "quantized", metadata={"format": "pt"})
        (folder / "quantized").replace(folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | entries))
    return folder


def build(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)


def reference(folder, dtype=torch.float32):
    """The model as transformers loads and dequantizes it."""
    options = {}
    if quantization := json.loads((folder / "config.json").read_text()).get("quantization_config"):
        kind = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}[quantization["quant_method"]]
        options["quantization_config"] = kind(dequantize=True)
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


def to_fp8(matrix, block):
    """Codes of the matrix's shape, and random scales."""
    grid = [-(-size // side) for size, side in zip(matrix.shape, block, strict=True)]
    return (matrix * 100).clamp(-448, 448).to(torch.float8_e4m3fn), (torch.rand(grid) + 0.5) / 100


def _quantize_fp8(tensors):
    for key in [key for key in tensors if "_proj" in key]:
        tensors[key], tensors[f"{key}_scale_inv"] = to_fp8(tensors[key], _BLOCK)
    tensors |= {k.replace(".layers.1.", ".layers.2."): v.clone() for k, v in tensors.items() if ".layers.1." in k}
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": _BLOCK}
    return {"quantization_config": quantization, "num_nextn_predict_layers": 1}


def _quantize_mxfp4(tensors):
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(118, 126, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return {"quantization_config": {"quant_method": "mxfp4"}}
