"""What cannot be done is refused by name, and what is slow says so once."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from lightning_yafsdp import YaFSDPStrategy
from parity_suite import MIXED, WIDTH, Block, Lit, Suite, batches, quiet_trainer, sampled, see
from ranks import rank, run_ranks


class Quantized(nn.Parameter):
    def to(self, *args, **kwargs):
        return self


def set_weight(make):
    return lambda module: setattr(module.blocks[1].up, "weight", make(module))


def optimized_by(cls):
    return lambda module: setattr(module, "configure_optimizers", lambda: cls(module.parameters(), lr=0.1))


def before_the_first_batch(action):
    return lambda module: setattr(module, "on_train_start", lambda: action(module.blocks[1].up.weight))


class RawPointers(optim.SGD):
    def step(self, closure):
        closure()
        self.param_groups[0]["params"][0].data_ptr()


def read_a_copy_alone(weight):
    copy = weight.detach().clone()
    weight.data.mul_(1)
    if rank() == 0:
        copy.tolist()


class SendsParameters(optim.SGD):
    def step(self, closure):
        closure()
        torch.distributed.broadcast(self.param_groups[0]["params"][0].data, 0)


def read_in_a_thread(weight):
    with ThreadPoolExecutor() as pool:
        pool.submit(weight.tolist).result()


def ignore_the_error_of_a_thread(module):
    def call():
        with ThreadPoolExecutor() as pool:
            pool.submit(module.blocks[1], torch.ones(WIDTH))

    module.on_train_start = call


def call_in_a_loaders_worker(module):
    loader = torch.utils.data.DataLoader([torch.ones(WIDTH)], None, collate_fn=module.blocks[1], num_workers=1)
    module.on_train_start = lambda: list(loader)


def start_a_second_trainer(module):
    def fit():
        probe = Lit()
        probe.blocks = module.blocks
        quiet_trainer(YaFSDPStrategy()).fit(probe, batches())

    module.on_train_start = fit


def differentiate_a_gradient(module):
    def penalize():
        module.loss(torch.arange(6)[None]).backward(create_graph=True)
        (module.loss(torch.arange(6)[None]) + module.head.weight.grad.square().sum()).backward()

    module.on_train_start = penalize


def on_the_wrapper(action):
    return lambda module: setattr(module, "on_train_start", lambda: action(module.trainer.model))


def clear_on_one_rank(module):
    def again():
        if rank() == 0:
            module.zero_grad()
        module.loss(torch.arange(6)[None]).backward()

    module.on_after_backward = again


def replace_data_before_backward(module):
    def replace(_):
        module.blocks[1].up.weight.data = module.blocks[1].up.weight.data / 2

    module.on_before_backward = replace


def replace_data_inside_the_call(module):
    def replace(linear, *_):
        linear.weight.data = linear.weight.data / 2

    module.blocks[1].up.register_forward_hook(replace)


def export_a_block(module):
    module.on_train_start = lambda: torch.export.export(module.blocks[1], (torch.ones(WIDTH),))


# What spoils the module, and the message.
REFUSALS = {
    "lazy parameter": (
        lambda module: module.blocks.append(nn.LazyLinear(WIDTH)),
        r"blocks\.4\.weight is not initialised.*forward pass",
    ),
    "tensor subclass": (
        set_weight(lambda module: Quantized(torch.ones(2, 2))),
        r"blocks\.1\.up\.weight is a Quantized.*_ddp_params_and_buffers_to_ignore",
    ),
    "sparse parameter": (
        set_weight(lambda module: nn.Parameter(torch.eye(3).to_sparse())),
        r"blocks\.1\.up\.weight is a .*sparse",
    ),
    "two parameters on one memory": (
        set_weight(lambda module: nn.Parameter(module.blocks[0].down.weight.t())),
        r"blocks\.1\.up\.weight shares memory with the parameter blocks\.0\.down\.weight.*same Parameter",
    ),
    "parameter that overlaps another": (
        set_weight(lambda module: nn.Parameter(module.blocks[0].up.weight[1:])),
        r"blocks\.1\.up\.weight shares memory with the parameter blocks\.0\.up\.weight",
    ),
    "view kept since before the run": (
        lambda module: setattr(module, "row", module.head.weight.data[2]),
        r"row shares memory with the parameter head\.weight.*clone",
    ),
    "scripted module": (
        lambda module: module.blocks.append(torch.jit.trace(nn.Linear(WIDTH, WIDTH), torch.ones(WIDTH))),
        r"blocks\.4\.weight belongs to a TorchScript module.*torch\.compile",
    ),
    "models differ": (
        lambda module: module.head.requires_grad_(rank() == 0),
        r"rank 0 has head\.weight .*trainable.*rank 1 has head\.weight .*frozen",
    ),
    "sparse optimizer": (optimized_by(optim.SparseAdam), r"SparseAdam needs sparse gradients.*Use torch\.optim\.Adam"),
    "optimizer with kernels of its own": (
        optimized_by(type("Adam8bit", (optim.SGD,), {"__module__": "bitsandbytes.optim"})),
        r"Adam8bit works on the raw memory.*AdamW",
    ),
    "optimizer that takes pointers": (optimized_by(RawPointers), r"raw pointer to embed\.weight.*AdamW"),
    "optimizer that shares out whole parameters": (optimized_by(SendsParameters), r"sends embed\.weight.*Muon"),
    "views kept in a list": (
        lambda module: setattr(module, "live", list(module.head.state_dict().values())),
        r"live\[0\] shares memory with the parameter head\.weight",
    ),
    "plain tensor given sharded data": (
        before_the_first_batch(lambda weight: setattr(torch.ones(1), "data", weight.data)),
        r"sharded like blocks\.1\.up\.weight.*copy_",
    ),
    "read in a thread": (before_the_first_batch(read_in_a_thread), r"Another thread.*blocks\.1\.up\.weight.*deepcopy"),
    "call in a thread whose error is not looked at": (ignore_the_error_of_a_thread, r"Another thread uses blocks\.1"),
    "call in a loader's worker": (call_in_a_loaders_worker, r"DataLoader's worker, uses blocks\.1.*deepcopy"),
    "second Trainer": (start_a_second_trainer, r"blocks\.0\.norm\.weight is sharded by the run of another.*deepcopy"),
    "memory taken from C++": (before_the_first_batch(torch.utils.dlpack.to_dlpack), r"C\+\+ code.*deepcopy"),
    "gradient differentiated": (differentiate_a_gradient, r"head\.weight\.grad is the mean.*autograd\.grad"),
    "scripted in mid-run": (
        on_the_wrapper(lambda model: torch.jit.script(model.module.blocks[1])),
        r"blocks\.1\.norm\.weight is sharded.*scripted.*deepcopy",
    ),
    "communication hook": (on_the_wrapper(lambda model: model.register_comm_hook(None, id)), "Leave the hook out"),
    "join": (on_the_wrapper(lambda model: model.join()), "same number of training batches"),
    "gradients cleared on one rank": (clear_on_one_rank, r"cleared on some ranks only.*on all ranks"),
    "data replaced before backward": (replace_data_before_backward, r"blocks\.1\.up\.weight\.data was replaced"),
    "data replaced after its use": (replace_data_inside_the_call, r"blocks\.1\.up\.weight\.data was replaced"),
    "export": (export_a_block, r"blocks\.1 is sharded.*exported.*deepcopy"),
    "new shape": (
        before_the_first_batch(lambda weight: setattr(weight, "data", torch.ones(2))),
        r"blocks\.1\.up\.weight is sharded, so its shape.*before the run",
    ),
    "reshaped in place": (
        before_the_first_batch(lambda weight: weight.requires_grad_(False).t_()),
        r"sharded blocks\.1\.up\.weight.*returns a new tensor",
    ),
    "old copy read by one rank": (
        before_the_first_batch(read_a_copy_alone),
        r"reading a torch\.float32 tensor computed from blocks\.1\.up\.weight",
    ),
}


@pytest.mark.parametrize("name", sampled(REFUSALS))
def test_is_refused_before_any_weight_changes(name):
    spoil, pattern = REFUSALS[name]
    if name.startswith("scripted") and not hasattr(torch.jit, "trace"):
        pytest.skip("this release of torch has no TorchScript")

    def work():
        module = Lit()
        spoil(module)
        before = module.head.bias.detach().clone()
        with pytest.raises((ValueError, RuntimeError)) as caught:
            quiet_trainer(YaFSDPStrategy(timeout=60)).fit(module, batches())
        after = module.head.bias
        if hasattr(after, "local_shard"):
            before, after = after.local_shard.slice_of(before), after.local_shard.tensor
        return " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())]), torch.equal(before, after)

    for message, is_unchanged in run_ranks(work):
        assert re.search(pattern, message) and "compatibility.md" in message, message
        assert is_unchanged


def test_recomputed_layer_whose_input_changes_after_its_call_is_refused():
    class Module(Lit):
        def trunk(self, x):
            for block in self.blocks:
                x += block(x)
            return x

    def work():
        with pytest.raises(RuntimeError, match=r"input of Block.*changed in place.*x = x \+ layer"):
            quiet_trainer(YaFSDPStrategy(activation_checkpointing="all")).fit(Module(), batches())

    run_ranks(work, 1)


def test_graph_of_a_run_that_has_ended_is_refused():
    class Module(Lit):
        def on_train_end(self):
            self.kept = self.loss(torch.arange(6)[None])

    def work():
        quiet_trainer(YaFSDPStrategy()).fit(module := Module(), batches(1))
        with pytest.raises(RuntimeError, match="run that has ended"):
            module.kept.backward()

    run_ranks(work, 1)


def read_under_accumulation(module):
    module.on_after_backward = lambda: module.head.weight.grad.norm()


def unfreeze(module):
    module.head.requires_grad_(False)
    module.on_train_start = lambda: module.head.weight.requires_grad_(True)


def keep_weights_in_a_flat_tensor(module):
    flat = torch.zeros(100)
    module.on_train_start = lambda: setattr(module.head.bias, "data", flat[:19])
    module.on_train_batch_end = lambda *_: flat.add_(1)


def keep_gradients_in_a_flat_tensor(module):
    module.on_before_backward = lambda _: setattr(module.head.bias, "grad", torch.zeros(100)[:19])


def clamp_before_backward(module):
    module.on_before_backward = lambda _: module.blocks[1].up.weight.data.clamp_(-0.1, 0.1)


def keep_statistics_in_parameters(module):
    module.head.running_mean = nn.Parameter(torch.zeros(3), requires_grad=False)


DIFFERENCES = {
    lambda module: None: None,
    read_under_accumulation: r"gradient of head\.weight is read after.*autograd\.grad",
    unfreeze: r"head\.weight was frozen",
    keep_weights_in_a_flat_tensor: r"assigned to head\.bias\.data has been changed",
    keep_gradients_in_a_flat_tensor: r"head\.bias\.grad is a view",
    clamp_before_backward: r"blocks\.1\.down\.weight, or another weight of its layer, was changed between",
    keep_statistics_in_parameters: r"head\.running_mean is a parameter",
}


@pytest.mark.parametrize("change", sampled(DIFFERENCES))
def test_a_difference_from_ddp_warns_once(change):
    def work():
        change(module := Lit())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            quiet_trainer(YaFSDPStrategy(), accumulate_grad_batches=2, **MIXED).fit(module, batches(4))
        return [str(each.message) for each in caught if "differs from DDP" in str(each.message)]

    for messages in run_ranks(work, checked=False):
        assert len(messages) == bool(DIFFERENCES[change]), messages
        assert all(re.search(DIFFERENCES[change], message) for message in messages), messages


suite = Suite()
case = suite.case


@case(slow=[r"blocks\.0\.up\.weight is used by \w+ outside a call of its layer.*fast path"])
class WeightUsedOutsideItsCall(Lit):
    def trunk(self, x):
        return super().trunk(x) + sum(F.linear(x, block.up.weight)[..., :WIDTH] for block in self.blocks)


@case(slow=[r"blocks\.0\.up\.weight is called outside autocast.*fast path"], trainer=MIXED)
class ModelCalledOutsideAutocast(Lit):
    def on_train_batch_end(self, outputs, tokens, index):
        see(self(tokens))


@case(slow=[r"blocks\.0\.up\.weight is read in full by tolist.*need no all-gather"])
class WeightReadWhole(Lit):
    def on_train_batch_end(self, *_):
        see([block.up.weight.tolist() for block in self.blocks])


@case(slow=[r"view of blocks\.0\.up\.weight outlives.*clone"])
class ViewKept(Lit):
    class block(Block):
        def forward(self, x):
            self.view = self.up.weight.t()
            return super().forward(x)


@case(slow=[r"blocks\.0\.up\.weight is still in use.*choose `layers`"])
class LayerCallsALayer(Lit):
    def build(self):
        self.blocks[0].up.register_forward_pre_hook(lambda _, args: self.blocks[2](args[0]))


@case(slow=[])
class NormsAndElementwiseWritesAreNotSlow(Lit):
    def on_before_optimizer_step(self, optimizer):
        see([param.grad.abs().max() + param.norm() for param in self.parameters()])
        self.blocks[0].up.weight.data.clamp_(-0.1, 0.1)


test_slow_path_warns_once = suite.as_test()
