"""A module built on the meta device gets its values from its initializers, or an error names what they miss."""

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_yafsdp.deferred_init import Materializer

pytestmark = pytest.mark.filterwarnings("ignore:Parameters built on the meta device")


def on_meta(build):
    with torch.device("meta"):
        return build()


def materialize(module, seed=0, provided=()):
    Materializer(module, seed=seed).materialize(module, provided=provided)
    return module


def stock():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.TransformerEncoderLayer(64, 2, 8), nn.LSTM(64, 3))


def test_stock_layers_are_initialized_with_a_warning():
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="init_module"):
        model = materialize(on_meta(stock))
    assert torch.equal(torch.get_rng_state(), state)
    assert model[0].weight.std().item() == pytest.approx(stock()[0].weight.std().item(), rel=0.05)
    assert model[1].running_var.eq(1).all() and not model[2].self_attn.out_proj.bias.any()
    model(torch.randn(4, 64))[0].sum().backward()
    assert model[3].weight_ih_l0.grad.any()


def test_the_seed_alone_decides():
    first, again, other = (materialize(on_meta(stock), seed) for seed in (1, 1, 2))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first[0].weight, other[0].weight)


class Titan(nn.Module):
    def __init__(self):
        super().__init__()
        self.given, self.out = nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("angles", torch.arange(4.0), persistent=False)
        self.init_weights()

    def init_weights(self):
        self.angles = torch.arange(4.0)
        nn.init.zeros_(self.given.weight)
        nn.init.zeros_(self.out.weight)


def test_init_weights_runs_last_and_touches_only_what_was_on_meta():
    model = on_meta(Titan)
    model.given = nn.Linear(3, 3)
    given = model.given.weight.clone()
    materialize(model)
    assert not model.out.weight.any() and model.out.bias.all()
    assert model.angles.tolist() == [0, 1, 2, 3]
    assert torch.equal(model.given.weight, given)


def test_a_constructors_own_initialization_is_not_replaced():
    model = on_meta(stock)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(ValueError, match=r"repeats: 0\.weight\. .*init_module"):
        materialize(model)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.register_buffer("rotary", torch.arange(3.0), persistent=False)
        self.table = [torch.ones(2)]
        self.peak = torchmetrics.MaxMetric()


def test_all_that_has_no_initializer_is_named():
    with pytest.raises(
        ValueError, match=r"all of their elements: scale, rotary, table\[0\], peak\..*max_value.*init_module"
    ):
        materialize(on_meta(Bare))
    with pytest.raises(ValueError, match="all of their elements: rotary"):
        materialize(on_meta(Bare), provided=["scale"])


@pytest.mark.parametrize("write", [lambda w: w[0].zero_(), lambda w: w.mul_(2)], ids=["a part", "relative"])
def test_an_initializer_must_set_all_elements(write):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3, 3))

        def reset_parameters(self):
            write(self.weight)

    with pytest.raises(ValueError, match="all of their elements: weight"):
        materialize(on_meta(Layer))


def test_a_weight_tied_between_unlike_layers_needs_a_parent_to_initialize_it():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
            self.head.weight = self.embed.weight

    class Decided(Tied):
        def init_weights(self):
            self.head.weight.data.fill_(2)

    with pytest.raises(ValueError, match=r"repeats: embed\.weight\."):
        materialize(on_meta(Tied))
    model = materialize(on_meta(Decided))
    assert model.head.weight is model.embed.weight and model.embed.weight.eq(2).all()
