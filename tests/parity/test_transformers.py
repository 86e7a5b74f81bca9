"""Tiny, random models of transformers and peft: trained, generated from and saved as their users do."""

from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch

from parity_suite import MIXED, Suite, batches, see

transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")

suite = Suite(big=True, unused=True, tolerance=1e-4, fast="^llama$|lora")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SIZES | TOKENS
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
PICTURE = SIZES | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}


def noise(tokens, *shape):
    generator = torch.Generator().manual_seed(int(tokens.sum()))
    return torch.randn(len(tokens), *shape, generator=generator).to(tokens.device)


def text(tokens):
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def pictures(tokens):
    return {"pixel_values": noise(tokens, 3, 8, 8), "labels": tokens[:, 0] % 2}


def spectrograms(tokens):
    return {"input_features": noise(tokens, 4, 16), "labels": tokens}


def waves(tokens):
    return {"input_values": noise(tokens, 200), "labels": tokens[:, :3].clamp(min=1)}


def captions(tokens):
    return {"input_ids": tokens, "pixel_values": noise(tokens, 3, 8, 8), "return_loss": True}


def illustrated(tokens):
    return text(torch.cat([tokens.new_full((len(tokens), 4), 31), tokens], 1)) | {
        "pixel_values": noise(tokens, 3, 8, 8)
    }


# Each has its class, its configuration, and what makes its inputs.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, text),
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 16}, text),
    "gemma3": ("Gemma3ForCausalLM", DECODER | {"sliding_window": 4}, text),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4, "output_router_logits": True}, text),
    "mamba": ("MambaForCausalLM", TOKENS | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 3}, text),
    "bert": ("BertForMaskedLM", TEXT, text),
    "albert": ("AlbertForMaskedLM", TEXT | {"embedding_size": 8}, text),
    "deberta": ("DebertaV2ForMaskedLM", TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, text),
    "t5": (
        "T5ForConditionalGeneration",
        TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
        text,
    ),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ | {"max_position_embeddings": 16}, text),
    "vit": ("ViTForImageClassification", PICTURE, pictures),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [2, 1], "layer_type": "basic"},
        pictures,
    ),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2},
        pictures,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 8, "begin_suppress_tokens": None},
        spectrograms,
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        TEXT
        | {"conv_dim": [8, 8], "conv_stride": [4, 4], "conv_kernel": [4, 4], "mask_time_prob": 0.0, "layerdrop": 0.3}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "ctc_loss_reduction": "mean"},
        waves,
    ),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": PICTURE, "projection_dim": 8}, captions),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": DECODER | {"model_type": "llama"}, "image_token_index": 31, "image_seq_length": 4}
        | {"vision_config": PICTURE | {"model_type": "clip_vision_model"}},
        illustrated,
    ),
}
# Importing a model takes longer than training it, so do that once, before the ranks fork.
CLASSES = {name: getattr(transformers, class_name) for name, (class_name, _, _) in MODELS.items()}


class Tuner(L.LightningModule):
    def __init__(self, name, prepare):
        super().__init__()
        _, settings, self.inputs = MODELS[name]
        self.generates = issubclass(CLASSES[name], transformers.GenerationMixin)
        self.model = prepare(CLASSES[name](CLASSES[name].config_class(**settings))).train()

    def training_step(self, tokens, index):
        return see(self.model(**self.inputs(tokens)).loss)

    def validation_step(self, tokens, index):
        inputs = self.inputs(tokens)
        see(self.model(**inputs).loss)
        if self.generates:
            del inputs["labels"]
            see(self.model.generate(**inputs, max_new_tokens=3, do_sample=False))

    def on_train_batch_end(self, outputs, tokens, index):
        if index == 0:
            self.save()

    def save(self):
        if self.trainer.is_global_zero:
            self.model.save_pretrained("saved")
            for path in Path("saved").glob("*.safetensors"):
                see(dict(sorted(safetensors.load(path.read_bytes()).items())))
                path.unlink()

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], lr=0.05, momentum=0.9)


def tune(name, prepare, run):
    transformers.logging.disable_progress_bar()
    module = Tuner(name, prepare)
    run.fit(module, batches(2), batches(1), gradient_clip_val=1.0)
    module.save()


def add(name, variant="", prepare=lambda model: model, **settings):
    suite.add(f"{name}-{variant}" if variant else name, partial(tune, name, prepare), **settings)


def own_checkpointing(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def adapted(config):
    return lambda model: peft.get_peft_model(model, config(task_type="CAUSAL_LM"))


LOOSE = {"trainer": MIXED, "tolerance": 2e-3}
RECOMPUTED = {"activation_checkpointing": "all"}
LORA = partial(peft.LoraConfig, r=2, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1)

for name in MODELS:
    add(name)
for name in ("llama", "gpt2", "mixtral", "mamba", "t5", "resnet", "whisper", "wav2vec2"):
    add(name, "mixed-recomputed", options=RECOMPUTED, **LOOSE)
add("llama", "own-checkpointing", own_checkpointing)
add("llama", "own-reentrant-checkpointing", partial(own_checkpointing, reentrant=True), unused=False, **LOOSE)
add("llama", "lora", adapted(LORA))
add("llama", "lora-on-bf16", lambda model: adapted(LORA)(model.bfloat16()), options=RECOMPUTED, **LOOSE)
add("llama", "dora", adapted(partial(LORA, use_dora=True, modules_to_save=["lm_head"])))
add("llama", "ia3", adapted(peft.IA3Config))
add("llama", "prefix-tuning", adapted(partial(peft.PrefixTuningConfig, num_virtual_tokens=2)), options=RECOMPUTED)


def train_only(name, run, prepare=lambda model: model):
    module = Tuner(name, prepare)
    module.on_train_batch_end = lambda *_: None  # Saving reads every weight, which is a slow path.
    run.fit(module, batches(3), batches(1), gradient_clip_val=1.0)


for name in ("llama", "gpt2", "gemma3", "mixtral", "bert", "t5", "vit"):
    suite.add(f"{name}-stays-on-the-fast-path", partial(train_only, name), slow=[], **LOOSE)
for name in ("llama", "gpt2", "bert", "t5"):
    for reentrant in (False, True):
        body = partial(train_only, name, prepare=partial(own_checkpointing, reentrant=reentrant))
        suite.add(f"{name}-checkpointed-on-the-fast-path-{reentrant}", body, slow=[], unused=False, **LOOSE)


@suite.case
def adapters_merged_for_validation_and_afterwards(run):
    class Merging(Tuner):
        def on_validation_start(self):
            self.model.merge_adapter()

        def on_validation_end(self):
            self.model.unmerge_adapter()

    module = Merging("llama", adapted(LORA))
    run.fit(module, batches(2), batches(1), val_check_interval=1)
    see(dict(module.model.merge_and_unload().state_dict()))


@suite.case
def adapters_disabled_for_a_reference(run):
    class Preferring(Tuner):
        def training_step(self, tokens, index):
            with torch.no_grad(), self.model.disable_adapter():
                reference = self.model(**text(tokens)).loss
            return see(torch.sigmoid(super().training_step(tokens, index) - reference))

    run.fit(Preferring("llama", adapted(LORA)), batches(2), batches(1))


test_like_ddp = suite.as_test()
