"""Copies of tensors, modules and Trainers that are made during a run are ordinary objects."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch import nn

from lightning_yafsdp import YaFSDPStrategy
from parity_suite import MIXED, Block, Lit, Suite, batches, quiet_trainer, see
from ranks import rank, run_ranks

suite = Suite(big=True)
case = suite.case

HOST_COPIES = {
    "cpu": lambda tensor: tensor.detach().cpu().clone(),
    "cpu-then-detach": lambda tensor: tensor.cpu().detach().clone(),
    "to": lambda tensor: tensor.detach().to("cpu", copy=True),
    "to-device": lambda tensor: tensor.data.to(device=torch.device("cpu")).clone(),
    "clone-then-cpu": lambda tensor: tensor.detach().clone().cpu(),
    "host-buffer": lambda tensor: torch.empty_like(tensor, device="cpu").copy_(tensor.detach()),
    "to-half": lambda tensor: tensor.detach().to("cpu", torch.float64),
}


@case
def host_copies_serve_one_rank_any_thread_and_the_time_after_the_run(run):
    copies = []

    class Module(Lit):
        def on_train_batch_end(self, *_):
            weight = self.blocks[1].up.weight
            momentum = self.optimizers().state[weight]["momentum_buffer"]
            if rank() == 0:
                copies.extend(
                    make(tensor) for make in HOST_COPIES.values() for tensor in (weight, weight.grad, momentum)
                )
                with ThreadPoolExecutor() as pool:
                    see(pool.submit(lambda: [each.t().add_(1).sum(0) for each in copies]).result())

    run.fit(Module())
    assert all(type(each) is torch.Tensor for each in copies)
    see(copies)


@case
class MovingToItsOwnDeviceKeepsTheParameter(Lit):
    def configure_optimizers(self):
        return torch.optim.SGD([param.to(self.device) for param in self.parameters()], lr=0.1)


@case
class PrunedThroughNumpy(Lit):
    def on_train_batch_end(self, *_):
        for block in self.blocks:
            values = block.up.weight.cpu().detach().numpy()
            values[np.abs(values) < 0.05] = 0
            block.up.weight.data = torch.from_numpy(values).to(self.device)


def clone_tree(module, shallow_copy):
    twin = shallow_copy(module)
    twin._parameters = {key: param if param is None else 1.1 * param for key, param in module._parameters.items()}
    twin._modules = {key: clone_tree(child, shallow_copy) for key, child in module._modules.items()}
    return twin


def with_the_same_dict(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def meta_learner(shallow_copy):
    class Module(Lit):
        def trunk(self, x):
            for block in self.blocks:
                x = clone_tree(block, shallow_copy)(block(x))
            return x

        def on_train_end(self):
            self.twins = [clone_tree(block, shallow_copy) for block in (self.blocks[0], copy.deepcopy(self.blocks[1]))]

    def train(run):
        run.fit(module := Module())
        see([twin(torch.ones(12, device=twin.up.weight.device)) for twin in module.twins])

    return train


suite.add("layer_with_the_same_dict", meta_learner(with_the_same_dict))
suite.add("layer_with_the_same_dict-mixed", meta_learner(with_the_same_dict), trainer=MIXED, tolerance=2e-2)
suite.add("layer_from_copy", meta_learner(copy.copy))


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return batches()


@case
def averaging_copies_a_module_that_leads_to_the_trainer(run):
    module = Lit()
    module.data = Data()
    averaging = StochasticWeightAveraging(0.1, swa_epoch_start=1, device=None)
    run.trainer(max_epochs=3, callbacks=[averaging]).fit(module, datamodule=module.data)
    see(dict(module.state_dict()))


@pytest.mark.any_device
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_the_trainer_is_no_part_of_the_run(duplicate):
    def work():
        saving = ModelCheckpoint(".", save_last="link")
        trainer = quiet_trainer(YaFSDPStrategy(async_checkpoint=True), callbacks=[saving], max_epochs=2, **MIXED)
        trainer.fit(module := CopiesItsTrainer(duplicate), datamodule=Copied())
        return module.differences

    assert run_ranks(work) == [[0, 0]] * 2


class Batches:
    """Unlike a DataLoader's, its iterator can be pickled."""

    def __iter__(self):
        return iter(list(batches()))


class Copied(L.LightningDataModule):
    """As when a loader pickles `collate_fn=self.collate` for its workers."""

    def train_dataloader(self):
        return Batches()


class CopiesItsTrainer(Lit):
    def __init__(self, duplicate):
        super().__init__()
        self.differences, CopiesItsTrainer.duplicate = [], staticmethod(duplicate)

    def on_train_epoch_end(self):
        trainer = self.duplicate(self.trainer.datamodule).trainer
        weight = trainer.lightning_module.head.weight
        assert (
            type(weight) is nn.Parameter and trainer.fit_loop.epoch_loop.advance.__self__ is trainer.fit_loop.epoch_loop
        )
        self.differences.append(float((weight.cpu() - self.head.weight.cpu()).abs().max()))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, None, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, _, weight = ctx.saved_tensors
        return x.scale * grad @ weight, weight.scale * grad.flatten(0, 1).T @ x.flatten(0, 1)


@case
@case(variant="recomputed", options={"activation_checkpointing": "all"})
class SavedTensorsKeepTheirAttributes(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.down.weight.scale = 0.1

        def forward(self, x):
            hidden = F.gelu(self.up(self.norm(x)))
            hidden.scale = 0.5
            return x + Product.apply(hidden, self.down.weight)


@case
class GradientIsTransposedInPlace(Lit):
    def on_before_optimizer_step(self, optimizer):
        grad = self.blocks[0].up.weight.grad.data.t_().unsqueeze_(0)
        grad[0, 1].mul_(3)
        see(grad.contiguous())


test_like_ddp = suite.as_test()
