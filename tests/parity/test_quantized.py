"""Frozen weights that bitsandbytes or torchao has quantized are sharded with their scales, and give DDP's numbers."""

import copy
from unittest import mock

import pytest
import torch
from lightning.pytorch.plugins import BitsandbytesPrecision, TorchCheckpointIO
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import nn

import devices
from lightning_yafsdp import YaFSDPStrategy, load_pretrained
from lightning_yafsdp.tensor import ShardedTensor
from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper
from lightning_yafsdp.trainer.strategy import runtime_of
from parity_suite import MIXED, TRUSTING, VOCABULARY, Evaluated, Lit, Suite, batches, quiet_trainer, see
from ranks import rank, run_ranks

bitsandbytes = pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")
peft = pytest.importorskip("peft")

import transformers  # noqa: E402
from torchao import float8  # noqa: E402
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaForCausalLM  # noqa: E402
from transformers.integrations import replace_with_bnb_linear  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 2}
CONFIG = transformers.LlamaConfig(vocab_size=VOCABULARY, attention_bias=True, use_cache=False, **SIZES)
NF4 = {"bnb_4bit_quant_type": "nf4"}
DOUBLE = NF4 | {"bnb_4bit_use_double_quant": True}

suite = Suite(3, fast="double$|int8$|as_it_loads$", slow=[], tolerance=1e-4)


@pytest.fixture(autouse=True)
def without_compiler():
    """bitsandbytes would compile the kernels that the simulated GPU uses, for each shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


class Adapted(Evaluated):
    def __init__(self, model, adapters=True, **lora):
        super(Lit, self).__init__()
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **lora)
        self.model = (peft.get_peft_model(model, config) if adapters else model).train()
        for inner in model.modules():  # On some CPUs an evaluation would repack DDP's weights for good, with a loss.
            inner.support_avx512bf16_for_cpu = False
        self.strict_loading = False  # A 4-bit layer saves its scales, and does not load them.

    def forward(self, tokens):
        return self.model(input_ids=tokens).logits

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.002, momentum=0.9)

    def on_train_batch_end(self, *_):
        if isinstance(self.trainer.strategy, YaFSDPStrategy):
            assert all(isinstance(part, ShardedTensor) for part in parts_of(self))
            assert not runtime_of(self.trainer.strategy).engine.weights.escaped


def parts_of(module):
    for param in module.parameters():
        if is_wrapper(param):
            yield from (part for _, part in inner_tensors(param))
        elif state := getattr(param, "quant_state", None):
            yield from (param, state.absmax, *([state.state2.absmax] if state.nested else []))


def pretrained():
    torch.manual_seed(0)
    LlamaForCausalLM(CONFIG).save_pretrained(folder := f"base-{rank()}")
    return folder


def four_bit(**settings):
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    return AutoModelForCausalLM.from_pretrained(pretrained(), quantization_config=config, device_map="cpu")


def with_subclasses(run, config):
    module = Adapted(LlamaForCausalLM(CONFIG))
    ao.quantize_(module, config, lambda _, name: name.endswith("base_layer"))
    if not run.sharded:  # DDP cannot broadcast them.
        module._ddp_params_and_buffers_to_ignore = [name for name, p in module.named_parameters() if is_wrapper(p)]
    return module


def plain(state):
    """Codes are compared as bytes, whatever dtype stores them."""

    def parts(key, value):
        if is_wrapper(value):
            return {name: part.float() for name, part in inner_tensors(value)}
        # bitsandbytes changes the dtype of a bias for good. A shard gets the rounded values, and keeps its dtype.
        return value.clone().cpu().view(torch.uint8) if f"{key}.absmax" in state else value.float()

    return {key: parts(key, value) for key, value in state.items()}


def fit(run, module, path=None, **arguments):
    trainer = run.trainer(**arguments)
    trainer.fit(module, batches(), batches(1), ckpt_path=path, **TRUSTING)
    see(plain(module.state_dict()))
    return trainer


@suite.case(variant="recomputed", options={"activation_checkpointing": "all"})
@suite.case(variant="budget", options={"memory_budget": "1GiB", "shard_size": 1})
@suite.case(variant="mixed", trainer=MIXED, tolerance=2e-2)
@suite.case
def nf4_double(run):
    fit(run, module := Adapted(four_bit(**DOUBLE)), gradient_clip_val=0.5)
    assert {type(part) for part in parts_of(module)} == {bitsandbytes.nn.Params4bit, torch.Tensor}


@suite.case(tolerance=2e-2)
def fp4_in_bf16_storage_with_a_bias_that_is_cast(run):
    fit(run, Adapted(four_bit(bnb_4bit_quant_storage=torch.bfloat16, bnb_4bit_compute_dtype=torch.bfloat16)))


@suite.case
def dora_dequantizes_within_the_layer(run):
    fit(run, Adapted(four_bit(**NF4), use_dora=True))


@suite.case
def prepared_by_peft_with_its_checkpointing(run):
    model = peft.prepare_model_for_kbit_training(four_bit(**NF4), True, {"use_reentrant": False})
    fit(run, Adapted(model))


@suite.case(variant="int8", slow=None)
@suite.case(variant="nf4", slow=None)
def generated_copied_and_resumed(run):
    def build():
        is_ao = run.case.name.endswith("int8")
        return with_subclasses(run, ao.Int8WeightOnlyConfig()) if is_ao else Adapted(four_bit(**DOUBLE))

    def end_epoch():
        prompt = torch.ones(1, 2, dtype=torch.long, device=first.device)
        see(first.model.generate(input_ids=prompt, max_new_tokens=1 + rank(), do_sample=False))
        see(copy.deepcopy(first.model)(input_ids=prompt).logits)
        first.trainer.save_checkpoint("quantized.ckpt")

    with mock.patch.object(first := build(), "on_train_epoch_end", end_epoch):
        fit(run, first)
    see(plain(torch.load("quantized.ckpt", map_location="cpu", weights_only=False)["state_dict"]))
    with mock.patch.object(TorchCheckpointIO, "load_checkpoint", load_subclasses):
        fit(run, build(), "quantized.ckpt", max_epochs=2)


def load_subclasses(plugin, path, *_, **__):
    """Lightning's own `map_location`, which only DDP uses, fails on tensor subclasses."""
    return torch.load(path, map_location="cpu", weights_only=False)


@suite.case(slow=None)
def quantized_as_it_loads(run):
    settings = (
        NF4 if devices.ON_GPU else DOUBLE
    )  # DDP's weights are quantized on the CPU, which rounds scales otherwise.

    def build():
        if not run.sharded:
            return Adapted(four_bit(**settings))
        folder = pretrained()
        with run.trainer().init_module(empty_init=True):
            model = LlamaForCausalLM(CONFIG)
            replace_with_bnb_linear(model, ["lm_head"], BitsAndBytesConfig(load_in_4bit=True, **settings))
            load_pretrained(model, folder)
        model.is_loaded_in_4bit = True
        return Adapted(model)

    fit(run, module := build()).save_checkpoint("loaded.ckpt")
    fit(run, module)  # It is still sharded.
    fit(run, build(), "loaded.ckpt", max_epochs=2)


@suite.case(variant="deferred", tolerance=2e-2)
@suite.case(tolerance=2e-2)
def precision_plugin(run):
    plugin = BitsandbytesPrecision("nf4-dq", torch.bfloat16, ignore_modules={"model.lm_head"})
    with mock.patch.object(_AcceleratorConnector, "_validate_precision_choice"):  # It insists on CUDA.
        trainer, folder = run.trainer(plugins=plugin), pretrained()
    with trainer.init_module(empty_init=run.sharded and "deferred" in run.case.name):
        load_pretrained(model := LlamaForCausalLM(CONFIG), folder)
    trainer.fit(module := Adapted(model, adapters=False), batches())
    see(plain(module.state_dict()))


for name, make in {
    "int8": ao.Int8WeightOnlyConfig,
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "float8": ao.Float8WeightOnlyConfig,
}.items():
    suite.add(name, lambda run, make=make: fit(run, with_subclasses(run, make())))
for name, options in {
    "recomputed": {"activation_checkpointing": 2},
    "offloaded": {"cpu_offload": True},
}.items():
    suite.add(f"int8-{name}", suite.cases["int8"].body, options=options)


class Scaled(torch.Tensor):
    """A subclass that computes beneath autograd, which therefore saves the subclass itself."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        self = cls._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=scale.dtype, device=codes.device)
        self.codes, self.scale = codes, scale
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if func in (aten.detach.default, aten.t.default):
            return Scaled(func(args[0].codes), args[0].scale.detach())
        if func is aten._to_copy.default:
            return Scaled(args[0].codes.to(kwargs["device"]), args[0].scale.to(kwargs["device"]))
        return func(*[a.codes * a.scale if isinstance(a, Scaled) else a for a in args], **kwargs or {})


@suite.case
def a_subclass_that_autograd_saves(run):
    class Module(Evaluated):
        def on_train_batch_end(self, *_):
            Adapted.on_train_batch_end(self)
            weight = self.blocks[1].down.weight
            weight.scale.data = torch.tensor(0.005, device=self.device)
            see(weight.scale.sum())

    module = Module()
    for block in module.blocks:
        scaled = Scaled((block.down.weight.detach() * 100).to(torch.int8), torch.tensor(0.01))
        block.down.weight = nn.Parameter(scaled, requires_grad=False)
    if not run.sharded:
        module._ddp_params_and_buffers_to_ignore = [f"blocks.{index}.down.weight" for index in range(4)]
    fit(run, module)


@suite.case(not_simulated="float8 arithmetic", tolerance=1e-3)
def float8_training(run):
    module = Adapted(LlamaForCausalLM(CONFIG), adapters=False)
    float8.convert_to_float8_training(module.model.model, config=float8.Float8LinearConfig(emulate=True))
    trainer = run.trainer(max_steps=1)  # Rounding to 8 bits would soon magnify the last bit of a sum.
    trainer.fit(module, batches(), batches(1))
    see(dict(module.state_dict()))


test_parity = suite.as_test()


def test_param_dtype_casts_no_part():
    def work():
        module = Adapted(four_bit(bnb_4bit_quant_storage=torch.float32))
        before = [part.clone() for part in parts_of(module)]
        seen = []
        layer = module.model.base_model.model.model.layers[0].mlp.up_proj.base_layer
        layer.register_forward_hook(lambda m, *_: seen.append((m.weight.dtype, m.weight.quant_state.absmax.dtype)))
        quiet_trainer(YaFSDPStrategy(param_dtype="bfloat16")).fit(module, batches(1))
        assert seen == [(torch.float32, torch.float32)]
        assert all(
            torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(parts_of(module), before, strict=True)
        )

    run_ranks(work)


def test_an_evaluation_that_repacks_on_the_cpu_leaves_the_shards_alone():
    def work():
        module = Adapted(four_bit(**NF4))
        before = [part.clone() for part in parts_of(module)]
        for inner in module.modules():
            inner.support_avx512bf16_for_cpu = bitsandbytes.functional.has_avx512bf16()
        quiet_trainer(YaFSDPStrategy(), num_sanity_val_steps=1).fit(module, batches(1), batches(1))
        assert all(map(torch.equal, parts_of(module), before))

    run_ranks(work)


def test_what_cannot_be_sharded_is_refused_by_name():
    def int8(module):
        module.head = bitsandbytes.nn.Linear8bitLt(12, VOCABULARY, has_fp16_weights=False)

    def without_values(module):
        module.head = bitsandbytes.nn.Linear4bit(12, VOCABULARY, bias=False, device="meta")

    def trained(module):
        module.head.weight = nn.Parameter(Scaled(torch.ones(VOCABULARY, 12, dtype=torch.int8), torch.tensor(1.0)))

    messages = {
        int8: "head.weight is a Int8Params",
        without_values: "4-bit weights were built on the meta device: head.weight",
        trained: "head.weight is a Scaled",
    }

    def work():
        for change, message in messages.items():
            change(module := Lit())
            with pytest.raises(ValueError, match=message):
                quiet_trainer(YaFSDPStrategy()).fit(module, batches(1))

    run_ranks(work)
