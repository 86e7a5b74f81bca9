"""Checks that the example model has the sizes and the outputs of the published Llama models."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from llama import PRESETS, Llama

PUBLISHED_SIZES = {
    "llama_1b": 1_100_048_384,
    "llama2_7b": 6_738_415_616,
    "llama2_13b": 13_015_864_320,
    "llama2_34b": 33_743_970_304,
    "llama2_70b": 68_976_648_192,
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
}
THEIR_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "norm": "model.norm",
    "head": "lm_head",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
}


@pytest.mark.parametrize("preset", PUBLISHED_SIZES)
def test_presets_have_the_published_sizes(preset):
    with torch.device("meta"):
        llama = Llama(preset)
    assert sum(p.numel() for p in llama.parameters()) == PRESETS[preset].parameter_count == PUBLISHED_SIZES[preset]


def test_logits_equal_those_of_transformers():
    torch.manual_seed(0)
    ours = Llama("tiny")
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
    )
    theirs = LlamaForCausalLM(config)
    theirs.load_state_dict(
        {".".join(THEIR_NAMES.get(part, part) for part in key.split(".")): w for key, w in ours.state_dict().items()}
    )
    tokens = torch.randint(256, (2, 24))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)


def test_a_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"no preset '7b'.*llama2_7b"):
        Llama("7b")
    with pytest.raises(ValueError, match="depth=0"):
        Llama(depth=0)
