"""8-bit optimizers step on shards with the blocks of one process, and ZeroRedundancyOptimizer is unwrapped."""

import importlib

import pytest
import torch
from torch import nn

import devices
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.checkpoint.lazy import LazyTensor
from lightning_yafsdp.tensor.subclasses import inner_tensors, is_wrapper
from mixtures import Experts, mixture_of
from parity_suite import TRUSTING, Lit, Suite, batches, quiet_trainer, see
from ranks import run_ranks

bitsandbytes = pytest.importorskip("bitsandbytes")
torchao = pytest.importorskip("torchao.optim")

OPTIMIZERS = {
    "bitsandbytes": lambda params: bitsandbytes.optim.AdamW8bit(params, lr=0.01),
    "paged_lion": lambda params: bitsandbytes.optim.PagedLion8bit(params, lr=0.01),
    "torchao": lambda params: torchao.AdamW8bit(params, lr=0.01),
}
SHAPES = (7, 1), (64, 64), (3, 2000), (5,), (50, 256), (4100,)  # Two end in the middle of a block.


class Weighs(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in SHAPES)

    def forward(self, step):
        """Every rank has the same small integers as gradients, so their mean is exact."""
        generator = torch.Generator().manual_seed(step)
        gradients = (torch.randint(-9, 10, shape, generator=generator) for shape in SHAPES)
        return sum((w * 3 * g.to(w.device)).sum() for w, g in zip(self.weights, gradients, strict=True))


class Quantizing(Lit):
    def __init__(self, name):
        super(Lit, self).__init__()
        torch.manual_seed(0)
        self.name, self.layers = name, nn.ModuleList(Weighs() for _ in range(2))

    def training_step(self, *_):
        return sum(layer(self.global_step) for layer in self.layers)

    def on_load_checkpoint(self, checkpoint):
        """No rank reads all of a moment."""
        for value in checkpoint["optimizer_states"][0]["state"][1].values():
            parts = dict(inner_tensors(value)).values() if is_wrapper(value) else [value]
            assert all(type(part) is LazyTensor for part in parts if getattr(part, "dtype", None) == torch.uint8)

    def configure_optimizers(self):
        return OPTIMIZERS[self.name](self.parameters())


def train(name, strategy, epochs, source, target):
    trainer = quiet_trainer(strategy, max_epochs=epochs)
    with torch.compiler.set_stance("force_eager"):  # torchao would compile its step for each shape.
        trainer.fit(Quantizing(name), batches(2), ckpt_path=source, **TRUSTING)
    trainer.save_checkpoint(target)


def contents(path):
    saved = YaFSDPStrategy().load_checkpoint(path, weights_only=False)
    state = {
        (number, key): dict(inner_tensors(value)) if is_wrapper(value) else value
        for number, entries in saved["optimizer_states"][0]["state"].items()
        for key, value in entries.items()
    }
    return dict(saved["state_dict"]), state


@pytest.mark.any_device
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * ("paged" in n)) for n in OPTIMIZERS])
def test_the_state_is_that_of_one_process_across_rank_counts_and_formats(name, tmp_path):
    if devices.IS_SIMULATED and name != "torchao":
        pytest.skip("The simulated GPU lacks the kernels of bitsandbytes.")
    paths = [tmp_path / f"{index}.ckpt" for index in range(5)]

    def alone():
        train(name, "ddp", 1, None, paths[0])
        train(name, "ddp", 3, None, paths[1])

    def folder():
        return YaFSDPStrategy(checkpoint_format="distributed", cpu_offload=True)

    run_ranks(alone, 1)
    run_ranks(lambda: train(name, YaFSDPStrategy(), 1, None, paths[2]), 3)
    run_ranks(lambda: train(name, folder(), 2, paths[2], paths[3]), 2)
    run_ranks(lambda: train(name, YaFSDPStrategy(), 3, paths[3], paths[4]), 3)
    for ours, theirs in ((2, 0), (4, 1)):
        torch.testing.assert_close(contents(paths[ours]), contents(paths[theirs]), rtol=1e-6, atol=1e-6)
    assert any(value.dtype == torch.uint8 for value in torch.utils._pytree.tree_leaves(contents(paths[4])[1])
               if isinstance(value, torch.Tensor))  # fmt: skip


def test_experts_that_stay_on_their_ranks_step_alike_if_they_are_whole_blocks():
    def train_mixture(count, expert_parallel):
        class Module(mixture_of(lambda: Experts(count))):
            def configure_optimizers(self):
                return OPTIMIZERS["bitsandbytes"](self.parameters())

        torch.manual_seed(0)
        quiet_trainer(YaFSDPStrategy(expert_parallel=expert_parallel)).fit(module := Module(), batches(2))
        return module.state_dict()

    def work():
        torch.testing.assert_close(train_mixture(128, True), train_mixture(128, False), rtol=0, atol=1e-3)
        with pytest.raises(ValueError, match="a rank's experts must have a multiple of 256 elements"):
            train_mixture(50, True)

    run_ranks(work)


def zero_class():
    """The first call in a rank imports it, which may be in the middle of a run."""
    return importlib.import_module("torch.distributed.optim").ZeroRedundancyOptimizer


def test_what_cannot_step_on_blocks_is_refused():
    refused = {
        "with code of its own": lambda params: type("Own", (zero_class(),), {})(params, torch.optim.Adam),
        "LAMB8bit": lambda params: bitsandbytes.optim.LAMB8bit(params),
        "AdamW4bit": torchao.AdamW4bit,
        "AdamW8bit": lambda params: torchao.AdamW8bit(params, block_size=128),
        "min_8bit_size": lambda params: bitsandbytes.optim.AdamW8bit(params, min_8bit_size=1),
    }

    def work():
        for message, make in refused.items():
            module = Lit()
            module.configure_optimizers = lambda make=make, module=module: make(module.parameters())
            with pytest.raises(ValueError, match=message):
                quiet_trainer(YaFSDPStrategy()).fit(module, batches(1))

    run_ranks(work)


suite = Suite(fast=".")


@suite.case(not_simulated="broadcast_object_list between two ranks of a subgroup", slow=[])
def zero_redundancy_optimizer(run):
    class Module(Lit):
        def configure_optimizers(self):
            groups = [{"params": list(self.blocks.parameters()), "lr": 0.02}, {"params": list(self.head.parameters())}]
            optimizer = zero_class()(groups, torch.optim.AdamW, lr=0.01, eps=1e-3)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    trainer = run.fit(Module(), max_epochs=2)
    trainer.save_checkpoint("zero.ckpt")
    see(torch.load("zero.ckpt", map_location="cpu")["optimizer_states"][0]["state"])
    run.trainer(max_epochs=3).fit(module := Module(), batches(), ckpt_path="zero.ckpt")
    see(dict(module.state_dict()))


test_parity = suite.as_test()
