"""A module built under empty_init ends up with what its constructor would have made."""

import copy
import pickle

import pytest
import torch
import torchmetrics
from torch import nn

from lightning_yafsdp.deferred_init import Materializer, empty_init
from lightning_yafsdp.deferred_init.module_tensors import named_tensors
from lightning_yafsdp.deferred_init.tensor import DeferredTensor


def materialize(module, provided=()):
    Materializer(module, seed=0).materialize(module, provided=provided)
    return module


def deferred(build, seed=0):
    torch.manual_seed(seed)
    with empty_init():
        return build()


def grid():
    return torch.ones(4, 6).cumsum(0) * 10 + torch.arange(6)


def holder(make):
    module = nn.Module()
    module.weight = nn.Parameter(make(grid()))
    return module


def through_views(w):
    w[1].zero_()
    w.t()[2].add_(0.5)
    w.data[:, ::2] *= 2
    w.chunk(2)[1].neg_()
    w.view(-1)[torch.tensor([0, 23])] = 7.0
    return w


def read_between_writes(w):
    before = w.clone()
    w.mul_(3)
    middle = w + 1
    w.fill_(2)
    return before * middle + w


def through_data(w):
    weight = nn.Parameter(torch.zeros(4, 6))
    weight.data = w.double()
    weight.data.add_(1)
    return weight.float().detach()


def into_real_data(w):
    weight = nn.Parameter()
    weight.data = w
    return weight.data


def through_numpy(w):
    row = w[0]
    w.numpy()[0, 0] = -1
    row.mul_(2)
    return w


def in_one_foreach(w):
    other = w.clone()
    torch._foreach_mul_([w, other], [2.0, 3.0])
    return w - other


def real_operand_changes_later(w):
    scale = torch.arange(6.0)
    w.mul_(scale)
    scale.zero_()
    return w


def identity_by_dirac(_):
    return nn.init.dirac_(torch.empty(4, 2, 3, 3), groups=2)


DEFERRED = {
    "views": through_views,
    "read between writes": read_between_writes,
    "data": through_data,
    "foreach": in_one_foreach,
    "real operand": real_operand_changes_later,
    "dirac": identity_by_dirac,
    "eye": lambda _: nn.init.eye_(torch.Tensor(4, 6)),
    "item": lambda w: w / w.max().item() + w.tolist()[1][2],
    "transpose in place": lambda w: w.t_().unsqueeze_(0),
    "deepcopy": lambda w: copy.deepcopy(w) + w.zero_(),
    "rounding": lambda w: (w / 7).bfloat16().float(),
    "several results": lambda w: (-w).sort(dim=1).values,
    "stack": lambda w: torch.stack([w, w.new_ones(4, 6), torch.full_like(w, 3)]),
    "slice": lambda w: w[1:3, 2:],
    "channels last": lambda w: w.view(1, 4, 2, 3).to(memory_format=torch.channels_last),
    "mask": lambda w: w.masked_fill_(w > 30, 0),
}
MATERIALIZED = {
    "numpy": through_numpy,
    "real data": into_real_data,
    "dlpack": torch.from_dlpack,
    "shape from values": lambda w: w[w > 30],
    "resized": lambda w: torch.mul(w, 2, out=torch.empty(0, 0)),
    "long real operand": lambda _: torch.empty(300, 300).copy_(torch.tensor([[1.5] * 300] * 300)),
}


@pytest.mark.parametrize("name", DEFERRED | MATERIALIZED)
def test_values_are_the_constructors(name):
    make = (DEFERRED | MATERIALIZED)[name]
    module = deferred(lambda: holder(make))
    materializer = Materializer(module, seed=0)
    assert module.weight.is_meta == (name in DEFERRED)
    materializer.materialize(module, provided=())
    assert type(module.weight) is nn.Parameter
    torch.testing.assert_close(module.weight, holder(make).weight, rtol=0, atol=0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(90, 64, padding_idx=3)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        self.apply(lambda layer: isinstance(layer, nn.Linear) and nn.init.normal_(layer.weight, std=0.02))
        nn.init.zeros_(self.layers[1].weight)
        nn.init.orthogonal_(self.layers[2].weight)
        nn.init.trunc_normal_(self.layers[3].weight, a=-1, b=1)
        self.twin = copy.deepcopy(self.layers[0]).requires_grad_(False)
        self.head = nn.Linear(64, 90)
        self.head.weight = self.embed.weight
        self.head.weight.no_decay = True
        self.lstm = nn.LSTM(64, 5)
        self.register_buffer("mask", torch.ones(5, 5).tril(), persistent=False)
        self.tables = {"rotary": (torch.ones(2, 2).cos(), torch.ones(2, 2).sin())}
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)


def check(model):
    weights = [layer.weight.float() for layer in model.layers]
    assert weights[0].std().item() == pytest.approx(0.02, rel=0.05)
    assert not weights[1].any()
    torch.testing.assert_close(weights[2] @ weights[2].T, torch.eye(64), atol=1e-4, rtol=0)
    assert weights[3].abs().max() <= 1 and weights[3].std().item() == pytest.approx(0.54, rel=0.05)
    assert torch.equal(model.twin.weight, model.layers[0].weight) and not model.twin.weight.requires_grad
    assert model.head.weight is model.embed.weight and model.head.weight.no_decay
    assert not model.embed.weight[3].any() and model.embed.weight[4].all()
    assert model.mask.sum() == 15 and model.tables["rotary"][1].eq(torch.tensor(1.0).sin()).all()
    assert model.confusion(torch.tensor([0, 1]), torch.tensor([0, 2])).trace() == 1
    model.lstm(model.embed(torch.tensor([1, 2])))[0].sum().backward()
    assert model.lstm.weight_ih_l0.grad.any()


@pytest.mark.parametrize(
    "transform",
    [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), nn.Module.double],
    ids=["direct", "deepcopy", "pickle", "double"],
)
def test_a_model_keeps_its_initialization(transform):
    model = transform(deferred(Model))
    assert all(p.init_graph() for p in model.parameters() if p.ndim == 2)
    check(materialize(model))
    assert {type(tensor) for tensor in named_tensors(model).values()} == {torch.Tensor, nn.Parameter}
    torch.testing.assert_close(model.state_dict(), materialize(deferred(Model)).state_dict(), check_dtype=False)


def test_a_model_works_before_it_is_materialized():
    model = deferred(Model)
    check(model)
    assert model.layers[0].weight.init_graph()


def test_edits_after_the_block_count():
    layer = deferred(lambda: nn.Linear(3, 3))
    layer.weight.data.fill_(2)
    with torch.no_grad():
        layer.weight[0] = torch.tensor([1.0, 2.0, 3.0])
    assert isinstance(layer.weight, DeferredTensor) and layer.weight.init_graph()
    assert materialize(layer).weight.tolist() == [[1, 2, 3], [2, 2, 2], [2, 2, 2]]


def test_seeds_decide_the_values():
    def build():
        own = [torch.randn(8, 8, generator=torch.Generator().manual_seed(5)) for _ in range(2)]
        return nn.ParameterList([torch.randn(8, 8), torch.randn(8, 8), *own])

    first, again, other = (materialize(deferred(build, seed)) for seed in (1, 1, 2))
    assert torch.equal(first[0], again[0])
    assert not torch.equal(first[0], other[0]) and not torch.equal(first[0], first[1])
    assert torch.equal(first[2], first[3]) and torch.equal(first[2], other[2])


def test_materializing_leaves_the_generator_alone():
    model = deferred(Model)
    state = torch.get_rng_state()
    materialize(model)
    assert torch.equal(torch.get_rng_state(), state)


def test_parameters_keep_their_identity_and_hooks():
    layer, seen = deferred(lambda: nn.Linear(2, 1)), []
    weight = layer.weight
    weight.register_hook(lambda grad: seen.append("before"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    materialize(layer)(torch.ones(2)).backward()
    assert layer.weight is weight and seen == ["before", "after"]


def test_skip_init_takes_no_memory():
    layer = deferred(lambda: nn.utils.skip_init(nn.Linear, 3, 3, bias=False))
    assert nn.init.ones_(layer.weight).init_graph()
    assert materialize(layer).weight.sum() == 9


def test_a_long_init_graph_is_replayed_and_pickled():
    def rows(_):
        weight = torch.empty(1100, 2)
        for row in range(1100):
            weight[row].fill_(row)
        return weight

    module = materialize(pickle.loads(pickle.dumps(deferred(lambda: holder(rows)))))
    assert module.weight[:, 1].tolist() == list(range(1100))


def partly(_):
    weight = torch.empty(3, 3)
    weight[0].zero_()
    return weight


@pytest.mark.parametrize("make", [torch.empty_like, partly, lambda w: torch.empty_like(w).double()])
def test_an_uninitialized_parameter_is_named_unless_a_checkpoint_has_it(make):
    with pytest.raises(ValueError, match="uninitialized: weight"):
        materialize(deferred(lambda: holder(make)))
    assert materialize(deferred(lambda: holder(make)), provided=["weight"]).weight.device.type == "cpu"


def test_a_wrong_call_raises_torchs_own_error():
    with empty_init(), pytest.raises(RuntimeError, match="must match the size"):
        torch.ones(2, 3).add_(torch.ones(2, 4))


def test_a_state_dict_saved_before_the_run_is_an_ordinary_one(tmp_path):
    model = deferred(Model)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert model.embed.weight.init_graph()
    saved = torch.load(tmp_path / "state.pt", weights_only=True)
    torch.testing.assert_close(saved, materialize(model).state_dict(), rtol=0, atol=0)


def test_a_forward_pass_in_the_constructor_has_its_usual_effects():
    def build():
        model = nn.Sequential(nn.Conv1d(1, 2, 2, bias=False), nn.BatchNorm1d(2), nn.Flatten(), nn.LazyLinear(3))
        nn.init.ones_(model[0].weight)
        model(torch.ones(2, 1, 5))
        return model

    model = materialize(deferred(build))
    torch.testing.assert_close(model[1].state_dict(), build()[1].state_dict())
    assert model[3].weight.shape == (3, 8) and 0 < model[3].weight.abs().max() < 8**-0.5
