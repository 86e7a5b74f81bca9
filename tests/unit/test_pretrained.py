"""load_pretrained, and models from transformers and peft."""

import contextlib
import pickle

import pytest
import torch
from torch import nn

from lightning_yafsdp.deferred_init import Materializer, empty_init, load_pretrained
from lightning_yafsdp.deferred_init.safetensors_reader import FileTensor

transformers = pytest.importorskip("transformers")
save_file = pytest.importorskip("safetensors.torch").save_file

BUILDS = {"empty_init": empty_init, "meta": lambda: torch.device("meta"), "real": contextlib.nullcontext}
IDS = torch.tensor([[1, 5, 9, 2]])


def llama(kind=None):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, pad_token_id=0, **sizes)
    return (kind or transformers.LlamaForCausalLM)(config)


def materialize(module):
    Materializer(module, seed=0).materialize(module, provided=())
    return module


@pytest.fixture(scope="module")
def original():
    model = llama()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model


@pytest.fixture(scope="module")
def folder(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    original.save_pretrained(folder, max_shard_size="20KB")
    assert (folder / "model.safetensors.index.json").exists()
    return folder


@pytest.mark.filterwarnings("ignore:Parameters built on the meta device")
@pytest.mark.parametrize("build", ["empty_init", "meta"])
def test_transformers_initializes_its_own_way(build, original):
    with BUILDS[build]():
        model = llama()
    body = materialize(model).model
    assert body.layers[1].mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert body.norm.weight.eq(1).all() and not body.embed_tokens.weight[0].any()
    assert model.lm_head.weight is body.embed_tokens.weight
    assert torch.equal(body.rotary_emb.inv_freq, original.model.rotary_emb.inv_freq)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", BUILDS)
def test_the_model_computes_what_the_saved_one_did(build, original, folder):
    with BUILDS[build]():
        model = llama()
        load_pretrained(model, folder)
    model = materialize(pickle.loads(pickle.dumps(model)))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(IDS).logits, original(IDS).logits)


def test_a_range_is_read_alone_even_after_conversion(original, folder, monkeypatch):
    reads, read = [], FileTensor.read
    monkeypatch.setattr(FileTensor, "read", lambda self, elements: reads.append(elements) or read(self, elements))
    with empty_init():
        model = llama()
    load_pretrained(model, folder)
    assert max(map(len, reads)) == 32
    reads.clear()
    values = model.bfloat16().float().lm_head.weight.init_graph().replay_range(range(45, 70))
    assert reads == [range(45, 70)]
    assert torch.equal(values, original.lm_head.weight.flatten()[45:70].bfloat16().float())


@pytest.mark.parametrize("build", ["empty_init", "meta"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_peft_wraps_the_model_afterwards(build, options, original, folder):
    peft = pytest.importorskip("peft")
    with BUILDS[build]():
        model = llama()
    load_pretrained(model, folder)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["down_proj"], **options)
    with empty_init():
        model = peft.get_peft_model(model, config)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    assert layer.base_layer.weight.init_graph()
    materialize(model)
    assert layer.lora_A.default.weight.all() and layer.lora_A.default.weight.requires_grad
    assert not layer.base_layer.weight.requires_grad
    torch.testing.assert_close(model(IDS).logits, original(IDS).logits, atol=1e-4, rtol=0)


def test_adapters_built_on_meta_are_refused_rather_than_randomized(folder):
    peft = pytest.importorskip("peft")
    with torch.device("meta"):
        model = llama()
        load_pretrained(model, folder)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    with pytest.raises(ValueError, match=r"lora_B.*init_module"):
        materialize(model)


def test_the_vocabulary_grows_after_loading(original, folder):
    with empty_init():
        model = llama()
        load_pretrained(model, folder)
        model.resize_token_embeddings(53)
    weight = materialize(model).lm_head.weight
    assert torch.equal(weight[:50], original.lm_head.weight) and weight[50:].isfinite().all() and len(weight) == 53


def test_the_base_models_prefix_is_added_or_removed(original, folder, tmp_path):
    original.model.save_pretrained(tmp_path)
    with empty_init():
        headless, headed = llama(transformers.LlamaModel), llama()
    load_pretrained(headless, folder)
    load_pretrained(headed, tmp_path)
    torch.testing.assert_close(materialize(headless).state_dict(), original.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(materialize(headed).state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_new_head_is_named_or_keeps_its_initial_value(original, folder):
    with empty_init():
        model = llama(transformers.LlamaForSequenceClassification)
    with pytest.raises(ValueError, match=r"lacks score\.weight.*strict=False"):
        load_pretrained(model, folder)
    with pytest.warns(UserWarning, match=r"initial values: score\.weight"):
        load_pretrained(model, folder, strict=False)
    assert 0.01 < materialize(model).score.weight.std() < 0.03
    assert torch.equal(model.model.embed_tokens.weight, original.lm_head.weight)


def test_keys_that_the_module_does_not_use_are_named(tmp_path):
    save_file(nn.Linear(3, 2).state_dict(), tmp_path / "any.safetensors")
    with pytest.warns(UserWarning, match="does not use these.*bias"):
        load_pretrained(nn.Linear(3, 2, bias=False), tmp_path)


def write(path, weight=None, key="weight"):
    save_file({key: torch.ones(2, 3) if weight is None else weight}, path / "model.safetensors")
    return path / "model.safetensors"


def truncate(path):
    file = write(path)
    file.write_bytes(file.read_bytes()[:-4])


def two_candidates(path):
    write(path).rename(path / "a.safetensors")
    write(path).rename(path / "b.safetensors")


def index(text):
    return lambda path: (path / "model.safetensors.index.json").write_text(text)


BAD = {
    "does not exist.*snapshot_download": lambda path: path.rmdir(),
    "no .safetensors file": lambda path: (path / "pytorch_model.bin").touch(),
    "model.safetensors.*truncated": truncate,
    "not begin with a header": lambda path: (path / "model.safetensors").write_text("<html>Not found</html>"),
    "a Git LFS pointer": lambda path: (path / "model.safetensors").write_text("version https://git-lfs"),
    "a.safetensors, b.safetensors": two_candidates,
    "not there: part.safetensors": index('{"weight_map": {"weight": "part.safetensors"}}'),
    "not a safetensors index": index("[]"),
    r"weight is \(3, 2\) there and \(2, 3\) here": lambda path: write(path, torch.ones(3, 2)),
    "quantized values for weight": lambda path: write(path, torch.ones(2, 3, dtype=torch.int8)),
    "lacks weight.*module lacks: other": lambda path: write(path, key="other"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_are_refused_at_once(message, tmp_path):
    BAD[message](tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_pretrained(nn.Linear(3, 2, bias=False, device="meta"), tmp_path, strict=False)
