"""load_pretrained on the published formats of mixture-of-experts models, against transformers' own loading."""

import contextlib
import json
import pickle
import random

import pytest
import torch
from torch import nn

from lightning_yafsdp.deferred_init import Materializer, empty_init, load_pretrained
from lightning_yafsdp.deferred_init.safetensors_reader import FileTensor

pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from expert_models import EXPERTS, FORMATS, build, publish, reference, to_fp8

BUILDS = {"empty_init": empty_init, "meta": lambda: torch.device("meta"), "real": contextlib.nullcontext}

pytestmark = pytest.mark.filterwarnings("error:.*(does not use|lacks) these")


@pytest.fixture(scope="module", params=FORMATS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return publish(name, tmp_path_factory.mktemp("published"))


def materialized(module):
    Materializer(module, seed=0).materialize(module, provided=())
    return module.state_dict()


def equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("how", BUILDS)
def test_the_weights_are_those_of_from_pretrained(how, dtype, folder):
    with BUILDS[how]():
        model = build(folder, dtype)
        load_pretrained(model, folder)
    ours, theirs = materialized(pickle.loads(pickle.dumps(model))), reference(folder, dtype).state_dict()
    # from_pretrained keeps a few vectors in fp32, whatever the model's dtype.
    equal(ours, {key: value.to(ours[key].dtype) for key, value in theirs.items()})


def test_any_range_is_read_with_little_else(name, folder, monkeypatch):
    with empty_init():
        model = build(folder)
    load_pretrained(model, folder)
    reads, read = [], FileTensor.read
    monkeypatch.setattr(FileTensor, "read", lambda self, elements: reads.append(len(elements)) or read(self, elements))
    draw = random.Random(0)
    for key, full in reference(folder).named_parameters():
        if full.ndim < 2:
            continue
        size, graph = full.numel(), model.get_parameter(key).init_graph()
        spare = {"fp8": 3 * full.shape[-1], "mxfp4": 2 * full[0].numel()}.get(name.partition("-")[2], 0)
        edges = [(0, 0), (5, 5), (size, size), (0, 1), (size - 1, size), (full[0].numel(), 2 * full[0].numel())]
        for start, stop in edges + [sorted(draw.sample(range(size + 1), 2)) for _ in range(10)]:
            reads.clear()
            equal(graph.replay_range(range(start, stop)), full.detach().flatten()[start:stop])
            assert sum(reads) <= (stop - start) * (1.02 if spare else 1) + spare


def test_the_base_models_prefix_is_added_or_removed(tmp_path):
    full = reference(publish("mixtral", tmp_path / "headed"))
    full.model.save_pretrained(tmp_path / "headless")
    with empty_init():
        headless, headed = AutoModel.from_config(full.config), build(tmp_path / "headed")
    with pytest.warns(UserWarning, match=r"does not use these in \S+: lm_head\.weight\.$"):
        load_pretrained(headless, tmp_path / "headed")
    with pytest.warns(UserWarning, match=r"initial values: lm_head\.weight\.$"):
        load_pretrained(headed, tmp_path / "headless", strict=False)
    equal(materialized(headless), full.model.state_dict())
    equal(materialized(headed.model), full.model.state_dict())


def test_files_that_are_stacked_already_load(tmp_path):
    full = reference(publish("mixtral", tmp_path / "published"))
    full.save_pretrained(tmp_path / "stacked", save_original_format=False)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "stacked"))
    load_pretrained(model, tmp_path / "stacked")
    equal(model.state_dict(), full.state_dict())


def one_by_one(count=3, hidden=4, width=2):
    sizes = {"w1": (hidden, width), "w3": (hidden, width), "w2": (width, hidden)}
    experts = (nn.ModuleDict({name: nn.Linear(*sizes[name], bias=False) for name in sizes}) for _ in range(count))
    return nn.ModuleDict({"block_sparse_moe": nn.ModuleDict({"experts": nn.ModuleList(experts)})})


def stacked(gate_up=(3, 4, 4), down=(3, 4, 2), **layout):
    experts = nn.Module()
    experts.gate_up_proj, experts.down_proj = nn.Parameter(torch.zeros(gate_up)), nn.Parameter(torch.zeros(down))
    vars(experts).update(layout)
    return nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})


def write(folder, tensors, config=None):
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder / "model.safetensors"


def test_a_module_with_a_submodule_for_each_expert_loads(tmp_path):
    saved, module = one_by_one().state_dict(), one_by_one()
    load_pretrained(module, write(tmp_path, saved))
    equal(module.state_dict(), saved)


W3 = "block_sparse_moe.experts.1.w3.weight"
BAD_EXPERTS = {
    "missing": (stacked, {W3: None}, f"3 experts, and the files lack {W3}"),
    "too few": (lambda: stacked((4, 4, 4), (4, 4, 2)), {}, r"lack \S+experts\.3\.w1"),
    "too many": (lambda: stacked((2, 4, 4), (2, 4, 2)), {}, r"hold more, such as \S+experts\.2\.w3"),
    "turned": (stacked, {W3: torch.ones(4, 2)}, rf"matrices of \(2, 4\), but {W3} is \(4, 2\)"),
    "odd rows": (lambda: stacked((3, 5, 4)), {}, r"gate_up_proj is \(3, 5, 4\)"),
    "int8": (stacked, {W3: torch.ones(2, 4, dtype=torch.int8)}, f"quantized values for {W3}"),
    "no scales": (stacked, {W3: torch.ones(2, 4).to(torch.float8_e4m3fn)}, f"quantized values for {W3}"),
    "interleaved": (lambda: stacked(is_concatenated=False), {}, "transposed or interleaved"),
    "transposed": (lambda: stacked(down=(3, 2, 4), is_transposed=True), {}, "transposed or interleaved"),
    "transposed, undeclared": (lambda: stacked(down=(3, 2, 4)), {}, r"down_proj is \(3, 2, 4\)"),
}


@pytest.mark.parametrize("case", BAD_EXPERTS)
def test_experts_that_do_not_fit_are_named(case, tmp_path):
    make, changes, message = BAD_EXPERTS[case]
    module = make()
    with pytest.raises(ValueError, match=message):
        load_pretrained(module, write(tmp_path, one_by_one().state_dict() | changes), strict=False)
    assert not any(parameter.any() for parameter in module.parameters())


def test_gpt_oss_declares_that_its_layout_is_another(tmp_path):
    experts = build(publish("gpt_oss-mxfp4", tmp_path / "published")).model.layers[0].mlp.experts
    file = write(tmp_path, one_by_one(EXPERTS).block_sparse_moe.experts.state_dict())
    with pytest.raises(ValueError, match="transposed or interleaved"):
        load_pretrained(experts, file, strict=False)


def blocks_of(*size):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": size}}


@pytest.mark.parametrize(("shape", "block"), [((576, 200), (128, 128)), ((6, 10), (4, 8)), ((3, 5), (128, 128))])
def test_the_last_fp8_blocks_may_be_smaller(shape, block, tmp_path):
    """transformers' dequantizer takes only blocks of one size, so this goes by the format's definition."""
    codes, scales = to_fp8(torch.randn(shape), block)
    rows, columns = torch.arange(shape[0])[:, None], torch.arange(shape[1])
    expected = (codes.float() * scales[rows // block[0], columns // block[1]]).flatten()
    module = nn.Linear(*shape[::-1], bias=False, device="meta")
    load_pretrained(module, write(tmp_path, {"weight": codes, "weight_scale_inv": scales}, blocks_of(*block)))
    draw = random.Random(0)
    for start, stop in [(0, len(expected)), *(sorted(draw.sample(range(len(expected)), 2)) for _ in range(30))]:
        equal(module.weight.init_graph().replay_range(range(start, stop)), expected[start:stop])


CODES = torch.ones(4, 4).to(torch.float8_e4m3fn)
FP8 = {"weight": CODES, "weight_scale_inv": torch.ones(2, 2)}
BYTES = torch.ones(2, 2, dtype=torch.uint8)
BAD_QUANTIZED = {
    "no config": (FP8, None, "config.json.*is missing.*weight_block_size"),
    "empty blocks": (FP8, blocks_of(0, 2), "config.json.*is missing.*weight_block_size"),
    "other blocks": (FP8, blocks_of(4, 2), r"needs \(1, 2\) scales, and it has \(2, 2\)"),
    "other scales": ({"weight": CODES, "weight_scale": torch.ones(4, 1)}, blocks_of(2, 2), "quantized values"),
    "exponents": (FP8 | {"weight_scale_inv": BYTES}, blocks_of(2, 2), "quantized values"),
    "integers": (FP8 | {"weight": CODES.view(torch.int8)}, blocks_of(2, 2), "quantized values"),
    "not MXFP4": ({"weight_blocks": BYTES, "weight_scales": BYTES + 1}, None, "weight is quantized, but not to MXFP4"),
}


@pytest.mark.parametrize("case", BAD_QUANTIZED)
def test_other_quantized_files_are_refused(case, tmp_path):
    tensors, config, message = BAD_QUANTIZED[case]
    with pytest.raises(ValueError, match=message):
        load_pretrained(nn.Linear(4, 4, bias=False), write(tmp_path, tensors, config))


def test_a_module_that_keeps_codes_and_scales_gets_them_as_they_are(tmp_path):
    saved, module = FP8 | {"weight_scale_inv": torch.rand(2, 2)}, nn.Module()
    for key, value in saved.items():
        module.register_buffer(key, torch.zeros_like(value))
    load_pretrained(module, write(tmp_path, saved, blocks_of(2, 2)))
    equal(module.state_dict(), saved)


def test_only_the_layers_for_multi_token_prediction_are_left_out_silently(tmp_path):
    folder = publish("deepseek_v3-fp8", tmp_path)
    assert any(".layers.2." in key for key in load_file(folder / "model.safetensors"))
    shallow = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, num_hidden_layers=1))
    with pytest.warns(UserWarning, match=r"does not use.*layers\.1\.") as caught:
        load_pretrained(shallow, folder)
    assert "layers.2." not in str(caught[0].message)
