"""A small mixture of experts in plain torch, with the interface that `expert_parallel` asks for."""

import torch
import torch.nn.functional as F
from torch import nn

from parity_suite import WIDTH, Evaluated

EXPERTS, TOP_K = 4, 2


class Experts(nn.Module):
    """It copies an expert for each pair, so it never waits for the device."""

    def __init__(self, count=EXPERTS):
        super().__init__()
        self.num_experts = count
        self.up = nn.Parameter(torch.randn(count, WIDTH, 7) / WIDTH**0.5)
        self.bias = nn.Parameter(torch.randn(count, 7) / 10)
        self.down = nn.Parameter(torch.randn(count, 7, WIDTH) / 7**0.5)

    def each(self, x, index):
        up, bias, down = (weight.index_select(0, index.flatten()) for weight in (self.up, self.bias, self.down))
        rows = x[:, None].expand(-1, index.shape[1], -1).reshape(-1, 1, WIDTH)
        return (torch.tanh(rows @ up + bias[:, None]) @ down).view(*index.shape, WIDTH)

    def forward(self, hidden_states, top_k_index, top_k_weights):
        return (self.each(hidden_states, top_k_index) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


class LoopedExperts(Experts):
    """It leaves out idle experts, and pairs with the index `num_experts`."""

    def forward(self, hidden_states, top_k_index, top_k_weights):
        result = torch.zeros_like(hidden_states)
        for expert in range(self.num_experts):
            tokens, choices = torch.where(top_k_index == expert)
            if len(tokens):
                rows = torch.tanh(hidden_states[tokens] @ self.up[expert] + self.bias[expert]) @ self.down[expert]
                result.index_add_(0, tokens, (rows * top_k_weights[tokens, choices, None]).to(result.dtype))
        return result


class MixtureBlock(nn.Module):
    make_experts = Experts

    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.experts = self.make_experts()
        self.router = nn.Linear(WIDTH, self.experts.num_experts, bias=False)

    def route(self, tokens):
        weights, index = F.softmax(self.router(tokens).float(), -1).topk(TOP_K)
        return index, weights

    def forward(self, x):
        x = x + self.mix(x)
        tokens = self.norm(x).flatten(0, -2)
        return x + self.experts(tokens, *self.route(tokens)).view(x.shape)


class Mixture(Evaluated):
    block = MixtureBlock


def mixture_of(experts):
    class Module(Mixture):
        class block(MixtureBlock):
            make_experts = staticmethod(experts)

    return Module
