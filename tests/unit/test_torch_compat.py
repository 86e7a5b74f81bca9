"""What the package assumes of torch's private names. A new torch that breaks one fails here, by name."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from lightning_yafsdp import _torch_compat as compat
from lightning_yafsdp.patches import Patch, Patches
from ranks import rank, run_ranks


def test_autograd_can_be_restored_inside_a_torch_dispatch():
    found = []

    class Mode(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            with compat.with_autograd():
                leaf, result = torch.ones(1, requires_grad=True), torch.zeros(2)
                result[1:] = 3 * leaf
                found.extend(torch.autograd.grad(result.sum(), leaf))
            return func(*args, **kwargs or {})

    with Mode():
        torch.ones(1)
    assert found == [3]


def test_a_function_can_be_applied_directly_except_to_tensors_that_outlive_a_transform():
    class Doubles(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, tensor: 2 * tensor)

    leaf, kept = torch.ones(1, requires_grad=True), []
    assert torch.autograd.grad(compat.direct_apply(Doubles)(leaf), leaf) == (2,)
    torch.func.grad(lambda x: kept.append(x * leaf) or x.sum())(torch.ones(1))
    assert compat.is_from_function_transform(kept[0]) and not compat.is_from_function_transform(leaf)


def test_a_storages_use_count_follows_its_views():
    base = torch.zeros(4)
    storage = compat.storage_id(base)
    idle = compat.storage_users(storage)
    view = base[1:]
    assert compat.storage_id(view) == storage and compat.storage_users(storage) == idle + 1
    del view
    assert compat.storage_users(storage) == idle


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor[1:].add_(1),
        lambda tensor: tensor.data.zero_(),
        lambda tensor: tensor.numpy(),
        lambda tensor: tensor.data_ptr(),
        lambda tensor: torch.nn.functional.batch_norm(torch.ones(2, 3), tensor, torch.ones(3), training=True),
    ],
)
def test_any_write_access_removes_the_mark_and_moves_no_memory(write):
    tensor = torch.ones(3)
    address = tensor.data_ptr()
    assert compat.watch_for_writes(tensor)
    (tensor * 2).sum(), tensor.clone(), tensor[None].to(torch.bfloat16)
    assert compat.is_unwritten(tensor)
    write(tensor)
    assert not compat.is_unwritten(tensor) and tensor.data_ptr() == address


def test_memory_that_numpy_shares_cannot_be_watched():
    tensor = torch.ones(3)
    assert not compat.watch_for_writes(torch.from_numpy(tensor.numpy())) and not compat.watch_for_writes(tensor)


def test_a_detached_tensor_shares_its_version():
    base = torch.zeros(4)
    compat.detached_as(torch.Tensor, base).add_(1)
    assert compat.version(base) == 1 and base.sum() == 4


def test_autograd_tells_which_backward_runs_and_drops_the_callback_of_a_failed_one():
    seen, x = [], torch.ones(1, requires_grad=True)

    def loss(fail=False):
        def hook(_):
            def ending():
                seen.append("end")

            seen.append((compat.in_backward(), compat.backward_fills_all_grads()))
            compat.after_backward(ending)
            loss.ending = weakref.ref(ending)

        early, late = (y := x * 2), y * 2
        late.register_hook(hook)
        early.register_hook(lambda _: 1 / 0 if fail else None)
        return late

    loss().backward()
    torch.autograd.grad(loss(), x)
    with pytest.raises(ZeroDivisionError):
        loss(fail=True).backward()
    gc.collect()
    assert seen == [(True, True), "end", (True, False), "end", (True, True)]
    assert loss.ending() is None and not compat.in_backward()


def test_the_inputs_of_a_backward_pass_can_be_replaced():
    x, other = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    noted = []
    with Patches() as patches:
        patches.wrap(
            Patch.RUN_BACKWARD, torch.autograd, compat.entering_backward(lambda *seen: noted.append(seen), lambda _: x)
        )
        assert torch.autograd.grad(3 * x, other) == (3,)
        (2 * x).backward(inputs=[other])
    assert x.grad == 2 and other.grad is None and noted == [((2,), (1,), False)]


def test_enclosing_hooks_and_transforms_are_visible():
    assert compat.PassingPackHook().enclosing is None and not compat.in_function_transform()
    with torch.autograd.graph.saved_tensors_hooks(abs, id):
        assert compat.PassingPackHook().enclosing == (abs, id)
    assert torch.func.grad(lambda x: x * compat.in_function_transform())(torch.ones(())) == 1


def test_a_parameter_becomes_another_and_keeps_its_hooks_while_a_graph_holds_it():
    param, fired = nn.Parameter(torch.zeros(2)), []
    param.register_hook(lambda grad: fired.append("gradient"))
    param.register_post_accumulate_grad_hook(lambda _: fired.append("accumulated"))
    graph, reference = param.square().sum(), weakref.ref(param)
    compat.swap_contents(param, nn.Parameter(torch.ones(3)), {"tag": 1})
    param.sum().backward()
    assert param.tolist() == [1, 1, 1] and param.tag == 1 and reference() is param and graph.item() == 0
    assert fired == ["gradient", "accumulated"]


def test_a_wrapped_call_includes_hooks_and_stays_out_of_copies():
    module, calls = nn.Linear(2, 2), []
    before = set(vars(module))
    wrap = compat.CallWrapper(module, lambda x: (calls.append("wrapper"), wrap.eager(x))[1])
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        nn.init.zeros_(clone.weight)
        assert clone(torch.ones(2)).equal(clone.bias)
    module.register_forward_hook(lambda *_: calls.append("hook"))
    module(torch.ones(2))
    wrap.remove()
    assert calls == ["wrapper", "hook"] and set(vars(module)) == before


def test_a_tensor_without_memory_refuses_its_pointer_and_takes_another_geometry():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)

    wrapper = compat.make_wrapper(Wrapper, (2, 3))
    compat.forbid_data_pointer(wrapper)
    compat.set_geometry(wrapper, torch.empty(2, 3).t())
    assert (wrapper.shape, wrapper.stride()) == ((3, 2), (1, 3))
    with pytest.raises(RuntimeError, match=compat.NO_DATA_POINTER):
        torch.utils.dlpack.to_dlpack(wrapper)


def test_stock_optimizers_are_recognised_after_a_compilation():
    torch.compile(lambda: None, backend="eager")
    params = [nn.Parameter(torch.ones(1))]
    changed = type("Changed", (torch.optim.AdamW,), {"_init_group": lambda *_: None})
    assert compat.steps_like(torch.optim.AdamW(params), torch.optim.Adam)
    assert not compat.steps_like(changed(params), torch.optim.Adam)


def test_the_compiler_can_be_handed_on():
    graphs, compilers = [], []
    compat.hide_from_compiler()

    @torch.compiler.disable(recursive=False)
    def look():
        compilers.append(compat.current_compiler())

    torch.compile(lambda: look(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert compilers[0] is not None and compat.current_compiler() is None and not graphs
    assert compat.call_under(compilers[0], lambda x: x + 1, (torch.zeros(1),), {}) == 1 and len(graphs) == 1


def test_all_process_groups_of_a_rank_can_be_listed():
    def work():
        torch.distributed.init_process_group("gloo", rank=rank(), world_size=2)
        first_alone = torch.distributed.new_group([0])
        assert compat.all_process_groups() == [torch.distributed.group.WORLD, first_alone][: 2 - rank()]
        assert compat.is_group_of_this_job(first_alone) == (rank() == 0)

    run_ranks(work)


def test_a_step_without_hooks_runs_the_classs_own_code_and_no_hook():
    param, calls = torch.ones(1, requires_grad=True), []
    optimizer, param.grad = torch.optim.SGD([param], lr=1), torch.ones(1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    compat.step_without_hooks(optimizer)
    assert (param.item(), calls) == (0, [])


def test_a_parent_inherits_what_ddp_ignores_in_its_children():
    parent = torch.nn.ModuleDict({"child": torch.nn.Linear(1, 1)})
    parent.child._ddp_params_and_buffers_to_ignore = ["bias"]
    compat.inherit_ignored_by_ddp(parent)
    assert compat.ignored_by_ddp(parent) == {"child.bias"}


def test_the_names_in_bitsandbytes_and_torchao():
    pytest.importorskip("bitsandbytes")
    assert issubclass(compat.bitsandbytes_matmul(), torch.autograd.Function)
    optimizer = pytest.importorskip("torchao.optim").AdamW8bit([param := torch.ones(4096)])
    assert compat.torchao_moment(optimizer, param, True).codes.dtype == torch.uint8
