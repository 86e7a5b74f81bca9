"""Tests `yafsdp plan` against real runs, at the size of real models, and on invalid input."""

import copy
import json
import re
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader

from bench_budget import Measured, build
from lightning_yafsdp import YaFSDPStrategy, load_pretrained
from lightning_yafsdp.cli.main import main
from llama import PRESETS
from ranks import make_trainer, run_ranks

LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 8192, "tie_word_embeddings": True}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": 8192, "vocab_size": 64}
WHISPER = {"model_type": "whisper", "d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "is_encoder_decoder": True}
MIXTRAL = LLAMA | {"model_type": "mixtral", "vocab_size": 512, "num_local_experts": 4, "num_experts_per_tok": 2}
TINY = "llama:Llama --set depth=1"


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    """Run the command on a config, given as a dict or as bytes, or on other arguments."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(model, more="", *, table=False):
        if not isinstance(model, str):
            (tmp_path / "config.json").write_bytes(model if isinstance(model, bytes) else json.dumps(model).encode())
        source = model.split() if isinstance(model, str) else [str(tmp_path)]
        main(["plan", *f"--ranks 2 --tokens 64 --memory 1GiB {more}".split(), *source, *["--json"] * (not table)])
        output = capsys.readouterr().out
        return output if table else json.loads(output)

    return run


# Against real runs


def bytes_written():
    """Return the kernel's count of the bytes that this process has written, including those sent to sockets."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


class MeasuredWithTraffic(Measured):
    """Trains the example Llama or a Hugging Face model, and also records the bytes written after each batch."""

    def __init__(self, model):
        super().__init__("tiny")
        del self.llama
        self.written = []
        if isinstance(model, str):
            self.llama = build(model)
        else:
            self.model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**model))

    def training_step(self, tokens):
        if hasattr(self, "llama"):
            return super().training_step(tokens)
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def on_train_batch_end(self, *_):
        self.written.append(bytes_written())


def train(model, shape, steps, options, precision):
    module, strategy = MeasuredWithTraffic(model), YaFSDPStrategy(**options, transport="collectives")
    trainer = make_trainer(strategy, precision=precision)
    trainer.fit(module, DataLoader(torch.randint(256, (2 * steps * shape[0], shape[1])), batch_size=shape[0]))
    return module


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="reads memory and traffic from /proc")
@pytest.mark.parametrize(
    ("model", "shape", "precision", "memory", "option"),
    [
        ("deep", (4, 128), "32-true", "130MiB", "activation_checkpointing"),
        ("wide", (1, 16), "bf16-mixed", "1GiB", "zero_stage"),
        (LLAMA, (1, 256), "32-true", "1GiB", "zero_stage"),
    ],
    ids=["recomputed", "bf16", "transformers"],
)
def test_the_plan_is_near_the_measured_peak_and_traffic(plan, model, shape, precision, memory, option):
    report = plan(
        f"bench_budget:build --set name={model}" if isinstance(model, str) else model,
        f"--tokens {shape[0] * shape[1]} --sequence-length {shape[1]} --precision {precision} --memory {memory}",
    )
    assert report["recomputed_layers"] if option == "activation_checkpointing" else report["options"] == {option: 2}

    def work():
        # The first run loads code and allocates the kernels' workspaces, which the plan does not count.
        train(model, shape, 1, report["options"], precision)
        module = train(model, shape, 2, report["options"], precision)
        return module.peak_bytes, module.written[1] - module.written[0]

    peak, sent = run_ranks(work, checked=False)[0]
    print(
        f"peak {report['yafsdp']['peak'] / peak:.3f}, traffic {report['yafsdp']['traffic'] / sent:.4f} of the measured"
    )
    assert report["yafsdp"]["peak"] == pytest.approx(peak, rel=0.1)
    assert report["yafsdp"]["traffic"] == pytest.approx(sent, rel=0.02)


class FineTuned(MeasuredWithTraffic):
    """QLoRA with bitsandbytes' 8-bit AdamW, or else a full fine-tune beside a reference model."""

    def __init__(self, folder, quantized):
        Measured.__init__(self, "tiny")
        del self.llama
        self.written, self.reference = [], None
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        if quantized:
            config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            transformers.integrations.replace_with_bnb_linear(model, ["lm_head"], config)
            load_pretrained(model, folder)
            model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear"))
        self.model = model
        self.reference = None if quantized else copy.deepcopy(model).requires_grad_(False)

    def training_step(self, tokens):
        with torch.no_grad():
            baseline = self.reference(tokens, labels=tokens, use_cache=False).loss if self.reference else 0
        return super().training_step(tokens) - baseline

    def configure_optimizers(self):
        import bitsandbytes

        trained = [param for param in self.parameters() if param.requires_grad]
        return torch.optim.AdamW(trained, fused=True) if self.reference else bitsandbytes.optim.AdamW8bit(trained)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="reads memory from /proc")
@pytest.mark.parametrize(
    "more", ["--lora-rank 64 --quantize nf4 --optimizer adamw-8bit", "--reference-model --average gpu"]
)
def test_a_fine_tuning_plan_is_near_the_measured_peak(plan, tmp_path, more):
    lightning = pytest.importorskip("lightning", minversion="2.6")
    config = LLAMA | {"num_hidden_layers": 16, "vocab_size": 512}
    report = plan(config, f"--tokens 128 --precision 32-true {more}")
    built = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    built.save_pretrained(tmp_path / "base")

    def work():
        for steps in (1, 2):  # The first run loads code.
            callbacks = [lightning.pytorch.callbacks.EMAWeightAveraging()] * ("--average" in more)
            trainer = make_trainer(YaFSDPStrategy(**report["options"], transport="collectives"), callbacks=callbacks)
            module = None
            with trainer.init_module(empty_init=True):
                module = FineTuned(tmp_path / "base", "--quantize" in more)
            trainer.fit(module, DataLoader(torch.randint(256, (2 * steps, 128))))
        return module.peak_bytes

    peak = run_ranks(work, checked=False)[0]
    print(f"peak {report['yafsdp']['peak'] / peak:.3f} of the measured")
    assert report["yafsdp"]["peak"] == pytest.approx(peak, rel=0.1)


# The report


def test_the_70b_shape_is_planned_across_groups(plan):
    report = plan("llama:Llama --set preset=llama2_70b --set depth=2", "--ranks 256 --shard-size 64 --memory 75GiB")
    count = PRESETS["llama2_70b"].parameter_count - 78 * 855_654_400
    ours, ddp = report["yafsdp"], report["ddp"]
    assert report["parameters"] == count and report["options"] == {"shard_size": 64, "zero_stage": 2}
    assert [ddp[key] / count for key in ("weights", "gradients", "optimizer_state")] == pytest.approx([4, 4, 8], 1e-3)
    assert ours["optimizer_state"] == pytest.approx(8 * count / 64, rel=1e-3)
    assert ours["peak"] == sum(
        ours[key] for key in ("weights", "gradients", "optimizer_state", "buffers", "activations")
    )
    assert ddp["traffic"] == pytest.approx(8 * count * 255 / 256)


def test_what_does_not_fit_gets_the_least_memory_that_does(plan):
    table = plan(TINY, "--memory 1MiB", table=True)
    assert re.search(r"fits +no +no\n\nIt does not fit", table)
    table = plan(TINY, "--memory " + re.search(r"needs (\S+) per rank", table)[1], table=True)
    assert re.search(r"fits +yes", table)
    assert isinstance(eval(re.search(r"YaFSDPStrategy\(.*\)", table)[0]), YaFSDPStrategy)


@pytest.mark.parametrize("config", [GPT2, LLAMA | {"num_hidden_layers": 1, "vocab_size": 64}], ids=["dropout", "llama"])
def test_attention_takes_memory_in_proportion_to_the_tokens(plan, config):
    original = F.scaled_dot_product_attention
    one, many = (plan(config, f"--tokens 8192 --sequence-length {n} --memory 9GiB") for n in (8192, 256))
    assert one["yafsdp"]["activations"] == pytest.approx(many["yafsdp"]["activations"], rel=0.1)
    assert F.scaled_dot_product_attention is original


def test_the_optimizer_and_the_precision_count(plan):
    fused, foreach, plain = (
        plan(TINY, f"--tokens 1 --precision bf16-true --optimizer {name}") for name in ("adamw-fused", "adamw", "sgd")
    )
    assert fused["ddp"]["weights"] == 2 * fused["parameters"] and plain["yafsdp"]["optimizer_state"] == 0
    assert foreach["yafsdp"]["optimizer_state"] == pytest.approx(2 * foreach["yafsdp"]["weights"], rel=0.01)
    assert foreach["yafsdp"]["activations"] >= foreach["yafsdp"]["weights"]


def test_a_named_gpu_gives_a_step_time_that_is_called_a_prediction(plan):
    assert plan(TINY)["prediction"] is None
    more = "--ranks 16 --gpu h100 --param-dtype bfloat16 --network"
    report = plan(TINY, f"{more} 1Gb/s")
    predicted, sent = report["prediction"], report["yafsdp"]["traffic"]
    assert (predicted["network_bytes_per_second"], report["options"]["param_dtype"]) == (125e6, "bfloat16")
    assert predicted["step_seconds"] > predicted["exposed_communication_seconds"] > 0.5 * sent / 125e6
    table = plan(TINY, f"{more} 12.5GB/s", table=True)
    assert re.search(r"Predicted, not measured, for nodes of 8 x H100 that send 12.5GB/s each:\n +0.0\d+ s per", table)


def test_expert_parallelism_is_advised_until_the_tokens_outweigh_the_experts(plan):
    config = MIXTRAL | {"num_hidden_layers": 1}
    few, many = (plan(config, f"--tokens {tokens} --sequence-length 64 --memory 8GiB") for tokens in (64, 16384))
    assert few["expert_parallel"]["advised"] and not many["expert_parallel"]["advised"]
    assert few["expert_parallel"]["off"]["traffic"] == few["yafsdp"]["traffic"]
    rows = 4 * (16384 - 64) * 2 * 256 * 4 // 2  # Four times, half of the pairs go to the other rank.
    assert many["expert_parallel"]["on"]["traffic"] - few["expert_parallel"]["on"]["traffic"] == rows

    text = plan(config, "--expert-parallel --gpu H100", table=True)
    assert "YaFSDPStrategy(expert_parallel=True" in text and text.count("a predicted step of") == 2


def test_a_plan_says_why_experts_cannot_stay_on_their_ranks(plan):
    for flag in ("", "--expert-parallel"):
        report = plan(MIXTRAL | {"num_hidden_layers": 1}, f"--ranks 3 {flag}")
        assert "3 ranks do not divide its 4 experts" in report["advice"] and report["expert_parallel"] is None
    with pytest.raises(SystemExit, match="the model has no experts"):
        plan(TINY, "--expert-parallel")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="reads memory and traffic from /proc")
def test_a_plan_with_expert_parallelism_is_near_the_measured_peak_and_traffic(plan):
    report = plan(MIXTRAL, "--expert-parallel --tokens 1024 --sequence-length 128 --precision 32-true --memory 200MiB")
    assert 0 < report["recomputed_layers"] < 4

    def work():
        train(MIXTRAL, (8, 128), 1, report["options"], "32-true")
        module = train(MIXTRAL, (8, 128), 4, report["options"], "32-true")
        return module.peak_bytes, module.written[3] - module.written[2]

    peak, sent = (sum(figures) / 2 for figures in zip(*run_ranks(work, checked=False), strict=True))
    print(f"peak {report['yafsdp']['peak'] / peak:.3f}, traffic {report['yafsdp']['traffic'] / sent:.4f}")
    assert report["yafsdp"]["peak"] == pytest.approx(peak, rel=0.15)
    assert report["yafsdp"]["traffic"] == pytest.approx(sent, rel=0.1)


def test_a_mixture_of_experts_is_traced(plan):
    config = MIXTRAL | {"num_hidden_layers": 1, "vocab_size": 64}
    one, two = (plan(config | {"num_experts_per_tok": n}, "--tokens 4096 --precision 32-true") for n in (1, 2))
    assert two["yafsdp"]["activations"] - one["yafsdp"]["activations"] > 3 * 4096 * 704 * 4


def test_the_configs_own_architecture_is_built_and_named(plan):
    config = GPT2 | {"pad_token_id": 1}
    assert plan(config, table=True).startswith("GPT2LMHeadModel: ")
    for name in ("GPT2ForSequenceClassification", "GPT2Model"):
        assert plan(config | {"architectures": [name]})["architecture"] == name


def test_the_kinds_of_layers_follow_a_changed_count(plan):
    config = LLAMA | {"model_type": "qwen2", "vocab_size": 64, "layer_types": ["full_attention"] * 4}
    assert plan(config, "--set num_hidden_layers=2")["layers"] == 2


def test_a_name_on_the_hub_needs_only_its_config(plan, tmp_path, monkeypatch):
    def download(name, allow_patterns):
        assert (name, allow_patterns) == ("org/model", ["config.json"])
        return tmp_path

    expected = plan(GPT2, "--memory 80Gi")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert plan("org/model", "--memory 80GiB") == expected


def test_offload_and_eight_bits_move_and_shrink_the_state(plan):
    plain, state, everything, small = (
        plan(LLAMA, more)["yafsdp"]
        for more in ("", "--cpu-offload optimizer", "--cpu-offload true --average cpu", "--optimizer adamw-8bit")
    )
    assert (state["host"], state["optimizer_state"]) == (pytest.approx(plain["optimizer_state"], abs=9), 0)
    assert everything["host"] == pytest.approx(5 * plain["weights"], rel=0.01) and not everything["weights"]
    assert small["optimizer_state"] == pytest.approx(plain["optimizer_state"] / 4, rel=0.03)
    assert not plan(LLAMA, "--cpu-offload true --host-memory 20MB")["fits"]
    assert "A node needs" in plan(LLAMA, "--cpu-offload true", table=True)


def test_auto_offloads_only_what_does_not_fit(plan):
    deep = LLAMA | {"num_hidden_layers": 16, "vocab_size": 64}
    least = plan(deep)["least_memory"]
    roomy, tight = (plan(deep, f"--cpu-offload auto --memory {int(share * least)}") for share in (3, 0.9))
    assert roomy["yafsdp"]["host"] == 0 < tight["yafsdp"]["host"] < least / 2
    assert tight["fits"] and tight["options"]["cpu_offload"] == "auto"


def test_adapters_a_quantized_base_and_a_reference_model(plan):
    full, lora, qlora, both = (
        plan(LLAMA | {"vocab_size": 64}, more)
        for more in ("", "--lora-rank 4", "--lora-rank 4 --quantize nf4-dq", "--reference-model")
    )
    assert lora["yafsdp"]["gradients"] == pytest.approx(2 * (lora["parameters"] - full["parameters"]), rel=0.05)
    assert qlora["parameters"] == lora["parameters"] and qlora["yafsdp"]["weights"] < 0.17 * lora["yafsdp"]["weights"]
    assert both["yafsdp"]["weights"] == pytest.approx(2 * full["yafsdp"]["weights"], rel=0.01)
    assert both["yafsdp"]["optimizer_state"] == pytest.approx(full["yafsdp"]["optimizer_state"], rel=0.01)


def images(width):
    print("This output must stay out of the JSON")
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(width, width, 3), nn.BatchNorm2d(width)) for _ in range(3)))
    return model, lambda model, tokens: model(torch.empty(len(tokens), width, 32, 32)).mean()


def test_a_factory_may_bring_its_own_inputs_and_loss(plan):
    report = plan(f"{__file__}:images --set width=8")
    assert (report["layers"], report["parameters"]) == (3, 3 * (8 * 8 * 9 + 3 * 8))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(plan, encoding):
    report = plan(json.dumps(GPT2, indent=2).replace("\n", "\r\n").encode(encoding), "--set n_layer=1")
    assert report["layers"] == 1


# Invalid input


class Branching(nn.Embedding):
    """A model whose shapes depend on the values of its input."""

    def forward(self, tokens):
        return super().forward(tokens[tokens > 0])


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        ("./no/such/folder", "", "There is no file ./no/such/folder"),
        (WHISPER, "", "whisper is not a language model"),
        (
            WHISPER | {"architectures": ["WhisperForConditionalGeneration"]},
            "",
            "ConditionalGeneration takes input_feat",
        ),
        (LLAMA, "--set num_hidden_layers=1000000", "num_hidden_layers=1000000 is not allowed.* to 1,024.$"),
        (LLAMA | {"hidden_size": 10**12}, "", "hidden_size=1000000000000 is not allowed"),
        (LLAMA | {"architectures": ["LlamaForRewards"]}, "", "has no class LlamaForRewards"),
        (LLAMA, "--set num_hidden_layers=0", "from 1 to"),
        ("llama:Llama --set depth=-1", "", "depth=-1 is not allowed"),
        (TINY, "--ranks 99999999999", "over the limit of 1,048,576.$"),
        (TINY, f"--tokens {10**30}", "over the limit"),
        (TINY, "--quantize nf4", "Add --lora-rank"),
        (TINY, "--cpu-offload true --gpu h100", "Leave --gpu out"),
        (str(Path(__file__).parent), "", "Could not read .*config.json: No such file"),
        (__file__, "", "write file.py:name"),
        (b'{"model_type": "llama",\n}', "", "not valid JSON: .* at line 2"),
        (b'{"name": "\xe9"}', "", "not text in UTF-8"),
        (b"[]", "", "holds a JSON list"),
        ({"hidden_size": 8}, "", 'has no "model_type"'),
        ({"model_type": "lama"}, "", "'lama', which transformers .* does not know.* mean llama"),
        ({"model_type": "vit"}, "", "vit is not a language model"),
        (LLAMA | {"hidden_size": "wide"}, "", "Could not build a model from"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "", "takes --quantize"),
        (LLAMA, "--set num_hiden_layers=2", "Did you mean num_hidden_layers"),
        ("no_such_module:build", "", "Could not import no_such_module"),
        ("llama:Alpaca", "", "llama has no attribute named Alpaca"),
        ("llama:PRESETS", "", "is a dict object"),
        ("llama:shape_of", "", "missing 1 required .* --set KEY=VALUE"),
        ("llama:shape_of --set preset=tiny", "", "returned a Shape"),
        ("torch.nn:ReLU", "", "no parameter to train"),
        ("torch.nn:Linear --set in_features=3 --set out_features=3", "", r"failed on token ids of the shape \[1, 64\]"),
        (f"{__file__}:Branching --set num_embeddings=9 --set embedding_dim=9", "", r"values of .*test_planner.py:\d+"),
        (TINY, "--memory lots", "--memory='lots' is not a size"),
        (TINY, "--memory 80", "Add a unit"),
        (TINY, "--ranks 6 --shard-size 4", r"Use one of \[1, 2, 3, 6\]"),
        (TINY, "--sequence-length 48", "not a multiple of --sequence-length"),
        (TINY, "--layers Blok", "Blok"),
        (TINY, "--network 100GB/s", "also needs --gpu"),
    ],
)
def test_the_message_names_the_cause(plan, model, more, message):
    with pytest.raises(SystemExit, match=f"(?s)^yafsdp plan: .*{message}"):
        plan(model, more)


@pytest.mark.parametrize(
    "more",
    ["--ranks 0", "--tokens 2k", "--set depth", "--precision fp8", "--gpu V100", "--network 100", "--network 0GB/s"],
)
def test_a_bad_value_is_named(plan, capsys, more):
    with pytest.raises(SystemExit):
        plan(TINY, more)
    assert repr(more.split()[1]) in capsys.readouterr().err


def test_only_a_config_needs_transformers(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert plan(TINY)["fits"]
    with pytest.raises(SystemExit, match="pip install 'transformers"):
        plan(LLAMA)
