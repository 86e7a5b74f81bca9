"""The model of the `experts` scenario: transformers' Mixtral, with the sizes of one of the Llama's presets."""

from typing import Any

from torch import Tensor, nn

from llama import Shape

EXPERTS, TOP_K = 8, 2


class Mixtral(nn.Module):
    """Each expert is half of the Llama's feed-forward layer, so a token costs as much as it does there."""

    def __init__(self, shape: Shape) -> None:
        from transformers import MixtralConfig, MixtralForCausalLM  # Only this scenario needs transformers.

        super().__init__()
        config = MixtralConfig(
            vocab_size=shape.vocabulary,
            hidden_size=shape.width,
            intermediate_size=shape.hidden // TOP_K,
            num_hidden_layers=shape.depth,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            num_local_experts=EXPERTS,
            num_experts_per_tok=TOP_K,
        )
        self.model: Any = MixtralForCausalLM(config)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.model.layers

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits

    def distribute(self, ranks: int, *, mixed_precision: bool) -> None:
        """Apply transformers' own expert parallelism, with FSDP2 for the other weights. It does that as it loads."""
        from transformers.distributed import DistributedConfig

        config = DistributedConfig(fsdp_size=ranks, ep_size=ranks, fsdp_mixed_precision=mixed_precision)
        loaded = {"config": self.model.config, "state_dict": self.model.state_dict()}
        self.model = type(self.model).from_pretrained(None, **loaded, distributed_config=config).train()
