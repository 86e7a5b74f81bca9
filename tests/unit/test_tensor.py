"""Operators give on sharded tensors what they give on plain ones. Each rank is a thread."""

import copy
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_yafsdp.plan.span import Span
from lightning_yafsdp.tensor import ShardedTensor, reductions
from lightning_yafsdp.tensor.local_shard import Caller, LocalShard, ShardCommunicator, ShardContext
from lightning_yafsdp.tensor.operators import Rule, classify

quick = settings(max_examples=8, derandomize=True, deadline=None, database=None)


class ThreadCommunicator(ShardCommunicator):
    """Runs collectives between threads, and counts the all-gathers."""

    in_run = True

    def __init__(self, rank, mailbox, barrier, caller):
        self.rank, self.mailbox, self.barrier, self.caller = rank, mailbox, barrier, caller
        self.gathers = 0

    def exchange(self, tensor):
        self.mailbox[self.rank] = tensor.clone()
        self.barrier.wait()
        parts = list(self.mailbox)
        self.barrier.wait()
        return parts

    def gather(self, shard, *, optional, reader):
        self.gathers += 1
        return torch.cat(self.exchange(shard.tensor))

    def reduce(self, shards, reduction, *, optional):
        def all_reduce(tensor, maximum):
            parts = torch.stack(self.exchange(tensor))
            tensor.copy_(parts.amax(0) if maximum else parts.sum(0))

        return reductions.reduce(shards, reduction, all_reduce, torch.device("cpu"))


def compare(function, tensors, ranks, offsets, caller=Caller.HOOK):
    """Check the results of `function`, and what it leaves in its operands. Return how often it gathered."""
    plain = [tensor.clone() for tensor in tensors]
    expected = function(*plain)
    mailbox, barrier = [None] * ranks, threading.Barrier(ranks, timeout=30)

    def be_rank(rank):
        context = ShardContext(rank, ranks, communicator := ThreadCommunicator(rank, mailbox, barrier, caller))
        operands = [_shard(tensor, offset, context) for tensor, offset in zip(tensors, offsets, strict=True)]
        try:
            result = function(*operands)
            return communicator.gathers, _unsharded([result, operands])
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        outcomes = list(pool.map(be_rank, range(ranks)))
    for _, actual in outcomes:
        torch.testing.assert_close(actual, [expected, plain], equal_nan=True)
    return outcomes[0][0]


def _shard(tensor, offset, context):
    span = Span(numel=tensor.numel(), offset=offset, chunk=math.ceil((offset + tensor.numel()) / context.shard_size))
    held = span.of(context.shard_rank)
    return ShardedTensor(
        LocalShard(tensor.flatten()[held.start : held.stop].clone(), span, context, "weight", True), tensor.shape
    )


def _unsharded(value):
    if isinstance(value, list | tuple):
        return [_unsharded(item) for item in value]
    return value.unsharded() if isinstance(value, ShardedTensor) else value


@st.composite
def pairs(draw, *, alike=False):
    """Two matrices of one shape, the number of ranks, and the matrices' offsets in their flat tensors."""
    shape = draw(st.tuples(st.integers(2, 5), st.integers(2, 5)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    offset = draw(st.integers(0, 40))
    offsets = offset, offset if alike else draw(st.integers(0, 40))
    return [torch.randn(shape, generator=generator) for _ in offsets], draw(st.integers(1, 3)), offsets


LOCAL = {
    "arithmetic": lambda a, b: [a + 2 * b, (a / b).abs().sqrt(), a > b, torch.where(a > 0, a, b), a.frexp()[0]],
    "in place": lambda a, b: [a.lerp_(b, 0.3).addcmul_(b, b), b.masked_fill_(a < 0, 1.0), torch.neg(a, out=b)],
    "plain operands": lambda a, b: [a.add_(torch.arange(a.shape[1])), b.copy_(torch.ones(len(a), 1)), a.fill_(2)],
    "casts": lambda a, b: [a.double(), a.bfloat16() * torch.tensor(2.0), b.data.long(), a.detach().clone()],
    "likes": lambda a, b: [torch.zeros_like(a), torch.full_like(b, 3, dtype=torch.int8), a.new_ones(2)],
    "lists": lambda a, b: [torch._foreach_mul([a, b], [b, a]), torch._foreach_addcdiv_([a], [b], [b], [0.5])],
    "norms": lambda a, b: [a.norm(), a.norm(1), a.norm(3), b.norm(math.inf), torch._foreach_norm([a, b.double()])],
    "sums": lambda a, b: [a.sum(), a.mean(), b.half().sum(dtype=torch.float32), a.bfloat16().sum(), (a > 0).sum()],
    "extremes": lambda a, b: [a.max(), a.min(), (a > 1).any(), (a > -1).all(), b.log().max(), (a / 0).amin()],
}
GATHERING = {
    "reductions in float64": lambda a, b: [a.sum(dtype=torch.float64), b.norm(dtype=torch.float64)],
    "reductions of reordered views": lambda a, b: [a.t().norm(), a.flatten().sum(), b.T.max()],
    "products": lambda a, b: [a @ b.t(), torch.einsum("ij,ij->i", a, b), a.flatten().dot(b.flatten())],
    "partial reductions": lambda a, b: [a.sum(0), a.norm(dim=1), a.max(1), a.mean(1, keepdim=True), a.norm(0)],
    "reads of views": lambda a, b: [a[1], a[:, ::2] + 1, a.t().reshape(-1), a[0].expand(3, -1).sum(), a.unbind()],
    "writes through views": lambda a, b: [a[1].zero_(), a.t()[0].add_(b[:, 1]), b.diagonal().mul_(2), a[:1].neg_()],
    "indexing": lambda a, b: [a[b > 0], a.index_fill_(0, torch.tensor([1]), 5), b.index_put_((a > 0,), b.new_ones(()))],
    "broadcasting up": lambda a, b: [a + torch.ones(2, 1, 1), a[:1] * b, torch.ones(a.shape).mul_(a)],
    "other dtypes' views": lambda a, b: [a.view(torch.int32), b.view(torch.uint8)[:, ::4].zero_()],
    "comparisons": lambda a, b: [torch.equal(a, b), torch.equal(a, a.clone()), torch.allclose(a, b), a.tolist()],
    "copies": lambda a, b: [copy.deepcopy(a), pickle.loads(pickle.dumps(b[1])), torch.tensor(a.numpy())],
    "lists with views": lambda a, b: [torch._foreach_add_([a[0], b], [b[1], a]), torch._foreach_max([a, b])],
}


@pytest.mark.parametrize("name", LOCAL)
@quick
@given(pairs(alike=True))
def test_runs_on_local_shards_without_an_all_gather(name, pair):
    assert compare(LOCAL[name], *pair) == 0


@pytest.mark.parametrize("name", LOCAL | GATHERING)
@quick
@given(pairs(), st.sampled_from(Caller))
def test_gives_plain_results_however_operands_are_split(name, pair, caller):
    compare((LOCAL | GATHERING)[name], *pair, caller)


def test_scalars_promote_like_plain_ones():
    def function(a):
        return [a * torch.tensor(2.0, dtype=torch.float64), a + torch.ones(2, dtype=torch.half), a.sum(), a.item()]

    for caller in Caller:
        compare(function, [torch.tensor(1.5)], 2, [3], caller)


def test_assigning_to_data_leaves_aliases_the_old_values():
    def function(a, b):
        old = a.data
        a.data = b.data * 2
        return old

    compare(function, [torch.rand(3, 3), torch.rand(3, 3)], 2, [0, 5])


def test_a_module_keeps_its_parameter_when_asked_for_another_memory_format():
    module = torch.nn.Conv2d(2, 2, 3)
    values = module.weight.detach()
    weight = _shard(values, 0, ShardContext(0, 1, ThreadCommunicator(0, [None], threading.Barrier(1), Caller.HOOK)))
    module.weight = weight = torch.nn.Parameter(weight)
    module.to(memory_format=torch.channels_last)
    assert module.weight is weight
    assert torch.equal(weight.unsharded(), values)


def test_repr_needs_no_other_rank():
    tensor = _shard(torch.ones(2, 3), 0, ShardContext(1, 2, None))
    assert repr(tensor) == "ShardedTensor(weight, shape=(2, 3), torch.float32, held=3:6)"


@pytest.fixture(scope="module")
def operators():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    parts = [name.partition(".") for name in sorted(names)]
    return [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts]


def _arguments(func, dtype, part):
    """Made up from the schema. Every tensor is the same `part` of a longer one."""
    generator = torch.Generator().manual_seed(0)
    arguments = {}
    for argument in func._schema.arguments:
        is_mask = argument.name in ("mask", "condition")
        values = torch.rand(6, generator=generator) * 0.8 + 0.1
        tensor = (values > 0.5 if is_mask else values if dtype.is_floating_point else (values * 9).ceil().to(dtype))[
            part
        ]
        known = {"Tensor": tensor, "List[Tensor]": [tensor], "number": 2, "List[number]": [2], "float": 0.5}
        if not argument.has_default_value():
            arguments[argument.name] = (known | {"int": 2, "bool": False}).get(str(argument.type))
    return arguments


def _results(func, dtype, part):
    arguments = _arguments(func, dtype, part)
    results = func(**arguments), [arguments.get(name) for name in sorted(classify(func).written)]
    return [leaf for leaf in torch.utils._pytree.tree_leaves(results) if leaf is not None]


@pytest.mark.filterwarnings("ignore")
def test_every_operator_taken_for_elementwise_is(operators):
    tried = 0
    for func in operators:
        # Made-up arguments would break the fused optimizers' contracts. They have parity cases instead.
        if classify(func).rule is not Rule.ELEMENTWISE or "_fused_" in func.name():
            continue
        for dtype in (torch.float32, torch.int64):
            try:
                fulls = _results(func, dtype, slice(None))
            except (RuntimeError, TypeError):
                continue
            for part in (slice(2, 5), slice(0, 0)):
                expected = [full[part] for full in fulls]
                torch.testing.assert_close(_results(func, dtype, part), expected, equal_nan=True, msg=str(func))
            tried += 1
            break
    assert tried > 500


def test_no_random_operator_runs_on_local_shards(operators):
    random = [func for func in operators if torch.Tag.nondeterministic_seeded in func.tags]
    assert {classify(func).rule for func in random} <= {Rule.ALL_GATHER, Rule.DECOMPOSE}


def test_the_stock_optimizers_operators_run_on_local_shards(operators):
    names = ("add_", "mul_", "lerp_", "addcmul_", "addcdiv_", "sqrt", "maximum", "copy_", "zero_", "clamp_min_")
    wanted = {prefix + name for name in names for prefix in ("", "_foreach_")} | {"_fused_adamw_", "_fused_sgd_"}
    found = [func for func in operators if func.overloadpacket.__name__ in wanted]
    assert {classify(func).rule for func in found} <= {Rule.ELEMENTWISE, Rule.DECOMPOSE}
