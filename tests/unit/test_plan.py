"""The plan is integer arithmetic, so it is checked on generated models, without ranks."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_yafsdp.plan import costs
from lightning_yafsdp.plan.layers import MIN_UNIT_NUMEL, find_layers
from lightning_yafsdp.plan.layout import DTypes, make_plan
from lightning_yafsdp.plan.mesh import Mesh
from lightning_yafsdp.plan.prefetch import REDUCE_SCATTER, UNSHARD, ExecutionOrder, UnitStatus, make_schedule
from lightning_yafsdp.plan.span import Span
from llama import Llama

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


class Holder(nn.Module):
    def __init__(self, params):
        super().__init__()
        for index, (shape, dtype, trainable) in enumerate(params):
            self.register_parameter(
                f"p{index}", nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), trainable)
            )

    def forward(self, x):
        return x


parameters = st.tuples(
    st.lists(st.integers(0, 9), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.booleans(),
)
models = st.lists(st.lists(parameters, max_size=5).map(Holder), max_size=6).map(nn.ModuleList)
spans = st.builds(Span, numel=st.integers(0, 12), offset=st.integers(0, 12), chunk=st.integers(1, 8))


def plan_of(model, ranks=2, layers=None, **args):
    return make_plan(model, find_layers(model, layers), ranks, **args)


def unit_names(model, layers=None):
    return [unit.name for unit in plan_of(model, layers=layers).units[1:]]


def names_in(unit):
    return [slot.name for flat in unit.flats for slot in flat.slots]


def test_small_layers_of_a_deep_stack_share_a_unit():
    def stack(depth, width):
        return nn.ModuleList(nn.Linear(width, width, device="meta") for _ in range(depth))

    assert unit_names(stack(15, 8)) == [str(index) for index in range(15)]
    assert unit_names(stack(17, 8)) == [*(f"{index} to {index + 1}" for index in range(0, 16, 2)), "16"]
    assert [len(unit_names(stack(48, width))) for width in (8, 512, 1024)] == [8, 12, 48]
    assert unit_names(nn.ModuleDict({"a": stack(17, 8), "b": stack(16, 8)}))[8:10] == ["a.16", "b.0 to b.1"]


@seeded
@given(models, st.integers(1, 7))
def test_every_element_has_one_aligned_place_and_one_owner(model, ranks):
    plan, params = plan_of(model, ranks), dict(model.named_parameters())
    assert sorted(name for unit in plan.units for name in names_in(unit)) == sorted(params)
    for flat in plan.flats():
        assert flat.numel == flat.chunk * ranks and flat.chunk * flat.dtype.itemsize % 16 == 0
        end = 0
        for slot in flat.slots:
            param, span = params[slot.name], slot.span
            assert (param.dtype, param.requires_grad, param.numel()) == (flat.dtype, flat.trainable, span.numel)
            assert span.offset >= end and span.offset * flat.dtype.itemsize % 16 == 0
            end = span.offset + span.numel
            assert [i for rank in range(ranks) for i in span.of(rank)] == list(range(span.numel))
            assert list(span.owners()) == [rank for rank in range(ranks) if span.of(rank)]
            for rank in span.owners():
                assert rank * flat.chunk + span.in_chunk(rank).start == span.offset + span.of(rank).start
        assert end <= flat.numel


@seeded
@given(models)
def test_vectors_are_in_the_root_unit_and_neighbouring_units_alternate(model):
    plan = plan_of(model)
    assert all(len(slot.shape) >= 2 for unit in plan.units[1:] for flat in unit.flats for slot in flat.slots)
    assert all(a.buffer != b.buffer for a, b in itertools.pairwise(plan.units))


@settings(seeded, max_examples=400)
@given(spans, spans)
def test_spans_split_alike_exactly_when_all_ranges_are_equal(one, other):
    assert one.splits_like(other) == all(one.of(rank) == other.of(rank) for rank in range(25))


@seeded
@given(st.data())
def test_a_schedule_gathers_each_unit_in_time_and_never_over_one_still_needed(data):
    buffers = data.draw(st.lists(st.sampled_from([0, 1, None]), min_size=1, max_size=9))
    buffers = [f"own {unit}" if buffer is None else buffer for unit, buffer in enumerate(buffers)]
    units = range(len(buffers))
    owners = {buffers[unit]: unit for unit in data.draw(st.lists(st.sampled_from(units)))}
    ops = data.draw(
        st.lists(st.sampled_from([(kind, unit) for kind in (UNSHARD, REDUCE_SCATTER) for unit in units]), unique=True)
    )
    schedule = make_schedule(ops, lambda u: UnitStatus(buffers[u], (u,), () if owners.get(buffers[u]) == u else (u,)))
    assert [op for op, _ in schedule] == ops
    for op, gathers in schedule:
        for unit in gathers:
            assert owners.get(buffers[unit]) != unit, "it was there already"
            owners[buffers[unit]] = unit
        assert op[0] == REDUCE_SCATTER or owners[buffers[op[1]]] == op[1]


def test_a_schedule_prefetches_the_next_layer():
    schedule = make_schedule(
        [(UNSHARD, unit) for unit in range(4)], lambda unit: UnitStatus(unit % 2, (unit,), (unit,))
    )
    assert schedule == [((UNSHARD, 0), (0, 1)), ((UNSHARD, 1), (2,)), ((UNSHARD, 2), (3,)), ((UNSHARD, 3), ())]


def test_the_order_keeps_an_op_that_comes_and_goes_and_drops_one_that_left():
    order = ExecutionOrder()

    def run(*ops):
        for op in ops:
            order.record("forward", op)
        order.end_pass()
        return order.recorded("forward", ops[0])

    assert run(1, 3, 2, 4) == [1, 3, 2, 4]
    assert run(1, 2, 4) == run(1, 3, 4) == [1, 3, 2, 4]
    assert [run(1, 4) for _ in range(3)][-1] == [1, 4]


def test_wrong_predictions_stay_short():
    order, lengths = ExecutionOrder(), []
    for op, mispredicted in ((0, False), (3, False), (8, False), (50, True)):
        order.record("forward", op)
        lengths.append(len(order.predict(op, range(op + 1, 100), mispredicted=mispredicted)) - 1)
    assert lengths == [2, 4, 8, 2]


def block():
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4))


def test_layers_are_the_members_of_the_stack_that_matters():
    trunk = nn.Sequential(nn.Embedding(3, 4), nn.Sequential(block(), block()), nn.Linear(4, 3))
    assert unit_names(trunk) == ["0", "1.0", "1.1", "2"]
    pairs = nn.ModuleList(nn.ModuleList([block(), block()]) for _ in range(2))
    assert unit_names(pairs) == ["0.0", "0.1", "1.0", "1.1"]


def test_big_leftovers_are_units_and_small_or_tied_ones_are_in_the_root_unit():
    with torch.device("meta"):
        embed, head = nn.Embedding(MIN_UNIT_NUMEL, 4), nn.Linear(4, MIN_UNIT_NUMEL)
        model = nn.ModuleDict({"embed": embed, "small": nn.Linear(4, 4), "blocks": nn.ModuleList([block(), block()])})
    model["head"] = head
    assert unit_names(model) == ["embed", "blocks.0", "blocks.1", "head"]
    head.weight = embed.weight
    model["blocks"][1][1] = model["blocks"][0][1]
    assert {"embed.weight", "small.weight", "blocks.0.1.weight"} <= set(names_in(plan_of(model).units[0]))


def test_layers_can_be_chosen_and_a_wrong_choice_lists_what_exists():
    model = nn.ModuleDict({"blocks": nn.ModuleList([block(), block()])})
    linears = ["blocks.0.1", "blocks.0.2", "blocks.1.1", "blocks.1.2"]
    assert unit_names(model, [nn.Linear]) == unit_names(model, ["Linear"]) == linears
    assert unit_names(model, ["blocks.*.2"]) == linears[1::2]
    assert unit_names(model, ["blocks.*"]) == ["blocks.0", "blocks.1"]
    with pytest.raises(ValueError, match=r"layers: 'Block'.*'Sequential'.*'blocks\.\*'"):
        find_layers(model, ["Block"])


def test_only_stock_linear_and_conv_weights_are_gathered_in_low_precision():
    class Own(nn.Linear):
        def forward(self, x):
            return x @ self.weight.float()

    layer = nn.Sequential(nn.Linear(64, 64), nn.Conv1d(8, 8, 3), Own(8, 8), nn.Embedding(8, 8), nn.Linear(2, 2))
    (unit,) = plan_of(nn.ModuleDict({"a": layer}), layers=["a"], dtypes=DTypes(autocast=torch.bfloat16)).units[1:]
    low_precision = [slot.name for flat in unit.flats if flat.gather_dtype == torch.bfloat16 for slot in flat.slots]
    assert low_precision == ["a.0.weight", "a.1.weight"]


@pytest.mark.parametrize("all_to_all", [True, False])
@pytest.mark.parametrize("dtypes", [DTypes(autocast=torch.bfloat16), DTypes(param=torch.bfloat16)])
def test_the_layers_size_the_buffers_of_llama_3_8b(dtypes, all_to_all):
    with torch.device("meta"):
        plan = plan_of(Llama("llama3_8b"), 64, dtypes=dtypes, all_to_all=all_to_all)
    assert costs.memory(plan).buffers <= 3.5e9
    assert [unit.name for unit in plan.units if unit.borrows] == ["embedding", "head"]
    assert plan.units[2].flats[0].grad_dtype == (torch.bfloat16 if all_to_all else torch.float32)


def test_shard_groups():
    groups = Mesh(world_size=6, shard_size=3)
    assert [list(ranks) for ranks in groups.shard_groups()] == [[0, 1, 2], [3, 4, 5]]
    assert [list(ranks) for ranks in groups.replica_groups()] == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(ValueError, match=r"shard_size=4.*\[1, 2, 3, 6\]"):
        Mesh(world_size=6, shard_size=4)
