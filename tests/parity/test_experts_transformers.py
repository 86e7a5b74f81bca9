"""transformers' mixtures of experts under `expert_parallel`: trained, generated from and resumed as under DDP."""

from functools import partial

import lightning as L
import pytest
import torch

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.trainer.strategy import runtime_of
from parity_suite import MIXED, Suite, batches, quiet_trainer, see
from ranks import rank

transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")

ON = {"expert_parallel": True}
suite = Suite(options=ON, unused=True, tolerance=1e-4, fast="^mixtral$|^gpt_oss-mixed")

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MODELS = {
    "mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "qwen3_moe": {"num_experts": 64, "moe_intermediate_size": 8, "output_router_logits": True},
    "deepseek_v3": LATENT
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "output_router_logits": True},
}
CONFIGS = {name: partial(transformers.AutoConfig.for_model, name, **SIZES | sizes) for name, sizes in MODELS.items()}
# Importing a model takes longer than training it, so do that once, before the ranks fork.
CLASSES = {name: transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config())] for name, config in CONFIGS.items()}


class Tuner(L.LightningModule):
    def __init__(self, name, prepare=lambda model: model, layers=None):
        super().__init__()
        self.model = prepare(CLASSES[name](CONFIGS[name]())).train()
        self.layers = 3 - (name == "deepseek_v3") if layers is None else layers

    def on_train_start(self):
        if isinstance(strategy := self.trainer.strategy, YaFSDPStrategy):
            runtime = runtime_of(strategy)
            assert len(runtime.engine.plan.experts) == self.layers * runtime.options.expert_parallel

    def training_step(self, tokens, index):
        return see(self.model(input_ids=tokens, labels=tokens).loss)

    def validation_step(self, tokens, index):
        lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], 1 + 2 * rank())
        self.model.config.output_router_logits, before = False, getattr(self.model.config, "output_router_logits", None)
        see(self.model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths))
        self.model.config.output_router_logits = bool(before)

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], lr=0.05, momentum=0.9)


def add(name, variant="", *arguments, **settings):
    def tune(run):
        run.fit(Tuner(name, *arguments), batches(4), batches(1), gradient_clip_val=1.0, accumulate_grad_batches=2)

    suite.add(f"{name}-{variant}" if variant else name, tune, **settings)


def own_checkpointing(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def looping(model):
    model.set_experts_implementation("eager")
    return model


def adapted(**targets):
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


for name in MODELS:
    add(name)
    add(name, "mixed-recomputed", options=ON | {"activation_checkpointing": 2}, trainer=MIXED, tolerance=2e-2)
add("mixtral", "own-checkpointing", own_checkpointing)
add("gpt_oss", "eager", looping)
add("qwen3_moe", "lora", adapted(target_modules=["q_proj", "v_proj"]))
add("mixtral", "lora-on-experts", adapted(target_modules=[], target_parameters=["experts.down_proj"]), 0)


def resume(checkpoint_format, run):
    """Each epoch starts from the last one's checkpoint, and the option is on in every other."""
    for epoch in range(3):
        trainer, path = run.trainer(max_epochs=epoch + 1), f"{checkpoint_format}-{run.sharded}.ckpt"
        if run.sharded:
            strategy = YaFSDPStrategy(expert_parallel=epoch != 1, checkpoint_format=checkpoint_format)
            trainer = quiet_trainer(strategy, max_epochs=epoch + 1)
        trainer.fit(module := Tuner("gpt_oss"), batches(2), ckpt_path=path if epoch else None)
        trainer.save_checkpoint(path)
    see(dict(module.state_dict()))


for checkpoint_format in ("file", "distributed"):
    suite.add(f"resumed-{checkpoint_format}", partial(resume, checkpoint_format))

test_like_ddp = suite.as_test()
