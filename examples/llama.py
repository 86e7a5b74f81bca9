"""A compact Llama decoder in plain torch, and the shapes of the published models."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a Llama. `width` is the model dimension, and `hidden` is that of the feed-forward layer."""

    vocabulary: int
    width: int
    hidden: int
    depth: int
    heads: int
    kv_heads: int
    rope_base: float = 10_000.0

    @property
    def parameter_count(self) -> int:
        attention = 2 * self.width * (self.width + self.kv_heads * self.width // self.heads)
        block = attention + 3 * self.width * self.hidden + 2 * self.width
        return self.depth * block + 2 * self.vocabulary * self.width + self.width


PRESETS = {
    "tiny": Shape(vocabulary=256, width=128, hidden=352, depth=4, heads=4, kv_heads=2),
    "small": Shape(vocabulary=256, width=512, hidden=1376, depth=8, heads=8, kv_heads=8),
    "llama_1b": Shape(vocabulary=32_000, width=2048, hidden=5632, depth=22, heads=32, kv_heads=4),
    "llama2_7b": Shape(vocabulary=32_000, width=4096, hidden=11_008, depth=32, heads=32, kv_heads=32),
    "llama2_13b": Shape(vocabulary=32_000, width=5120, hidden=13_824, depth=40, heads=40, kv_heads=40),
    "llama2_34b": Shape(vocabulary=32_000, width=8192, hidden=22_016, depth=48, heads=64, kv_heads=8),
    "llama2_70b": Shape(vocabulary=32_000, width=8192, hidden=28_672, depth=80, heads=64, kv_heads=8),
    "llama3_8b": Shape(vocabulary=128_256, width=4096, hidden=14_336, depth=32, heads=32, kv_heads=8, rope_base=5e5),
    "llama3_70b": Shape(vocabulary=128_256, width=8192, hidden=28_672, depth=80, heads=64, kv_heads=8, rope_base=5e5),
}


def shape_of(preset: str | Shape, depth: int | None = None) -> Shape:
    """Return a preset's shape, with `depth` blocks if that is given."""
    shape = PRESETS.get(preset) if isinstance(preset, str) else preset
    if shape is None:
        raise ValueError(f"There is no preset {preset!r}. Use one of: {', '.join(PRESETS)}.")
    if depth is not None and depth < 1:
        raise ValueError(f"depth={depth} leaves no block. Give 1 or more, or leave it unset for the preset's own.")
    return replace(shape, depth=depth or shape.depth)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary position embedding."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


class Attention(nn.Module):
    """Causal grouped-query self-attention with rotary position embeddings."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.width // shape.heads
        self.grouped = shape.kv_heads != shape.heads
        self.query = nn.Linear(shape.width, shape.width, bias=False)
        self.key = nn.Linear(shape.width, shape.kv_heads * self.head_size, bias=False)
        self.value = nn.Linear(shape.width, shape.kv_heads * self.head_size, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = (
            projection(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=self.grouped)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """The SwiGLU feed-forward layer."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """One pre-norm transformer block."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.attention = Attention(shape)
        self.feed_forward_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.feed_forward = FeedForward(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.feed_forward(self.feed_forward_norm(x))


class Llama(nn.Module):
    """Maps tokens `[batch, length]` to next-token logits `[batch, length, vocabulary]`."""

    def __init__(self, preset: str | Shape = "tiny", depth: int | None = None) -> None:
        super().__init__()
        self.shape = shape = shape_of(preset, depth)
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        # The angles are not a buffer, because bf16-true would round it.
        pairs = self.shape.width // self.shape.heads // 2
        frequencies = self.shape.rope_base ** (-torch.arange(pairs, dtype=torch.float32, device=tokens.device) / pairs)
        angles = torch.arange(tokens.size(1), device=tokens.device)[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
