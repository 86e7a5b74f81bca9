"""Values that differ between ranks never reach a sharded tensor unnoticed, and equal ones are not refused."""

import copy
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.tensor import provenance
from parity_suite import WIDTH, Block, Lit, Manual, Suite, batches, quiet_trainer, sampled, see
from ranks import rank, run_ranks


def own_noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(rank())).to(like.device)


class NoiseOnGradients(Lit):
    """blocks.1.up.weight.grad"""

    def on_before_optimizer_step(self, optimizer):
        self.blocks[1].up.weight.grad.add_(own_noise(self.blocks[1].up.weight), alpha=0.01)


class OwnScaleOnGradients(Lit):
    """different values to embed.weight.grad"""

    def on_before_backward(self, loss):
        self.scale = loss.detach()

    def on_after_backward(self):
        torch._foreach_div_([param.grad for param in self.parameters()], self.scale)


class OwnGradientIsAssigned(Lit):
    """head.weight.grad"""

    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad = own_noise(self.head.weight)


class OwnNumberOnceWritesShareABarrier(Lit):
    """different values to .*weight, or to a tensor that is written soon after it"""

    def on_train_batch_end(self, outputs, tokens, index):
        for param in self.parameters():
            param.data.mul_(0.9 + rank() * (index == 2 and param is self.head.weight))


class OneRankSkipsAWrite(Lit):
    """left out a write"""

    def on_train_batch_end(self, outputs, tokens, index):
        for param in self.parameters():
            if (index, rank()) != (2, 1) or param is not self.head.weight:
                param.data.mul_(0.9)


class NoiseBesideARecurringMask(Lit):
    """different values to head.weight"""

    def on_train_batch_end(self, outputs, tokens, index):
        self.head.weight.data.mul_(torch.ones(WIDTH, device=self.device))
        if index == 2:
            self.head.weight.data.add_(own_noise(self.head.weight))


class OneElementDiffers(Lit):
    """different values to head.weight"""

    def on_train_batch_end(self, *_):
        self.head.weight.data[rank(), 3] = 1


class RandomInitialization(Lit):
    """different values to head.weight"""

    def on_train_start(self):
        torch.manual_seed(rank())
        nn.init.normal_(self.head.weight)


class NoisyOptimizer(Lit):
    """different values to head.weight"""

    def configure_optimizers(self):
        class Langevin(torch.optim.Optimizer):
            def step(self, closure):
                closure()
                for param in self.param_groups[0]["params"]:
                    param.data.sub_(param.grad + own_noise(param), alpha=0.1)

        return Langevin([self.head.weight], {})


class StepSizeFromOwnLoss(Lit):
    """step of Polyak uses a number that differs"""

    def configure_optimizers(self):
        class Polyak(torch.optim.Optimizer):
            def step(self, closure):
                size = 1e-5 * float(closure())
                for param in self.param_groups[0]["params"]:
                    param.data.mul_(0.99).sub_(param.grad, alpha=size)

        return Polyak(self.parameters(), {})


class OwnSumIsRead(Lit):
    """have computed .* from head.weight from different values"""

    def on_train_batch_end(self, outputs, tokens, index):
        fisher = torch.zeros_like(self.head.weight)
        fisher += torch.autograd.grad(self.loss(tokens), self.head.weight)[0].square()
        dist.all_reduce(fisher)


class SnapshotsOfDifferentSteps(Lit):
    """different values to embed.weight"""

    def on_train_batch_end(self, outputs, tokens, index):
        if index == rank():
            self.best = {key: value.clone() for key, value in self.state_dict().items()}

    def on_train_end(self):
        self.load_state_dict(self.best)


class SnapshotsAreSaved(SnapshotsOfDifferentSteps):
    """Could not save.* best.embed.weight from different values, or at different steps"""

    def on_train_end(self):
        self.trainer.save_checkpoint("spliced.ckpt")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["best"] = self.best


class LearningRatesDrift(Lit):
    """learning rate, or another setting of SGD, differs.*sync_dist"""

    def on_train_batch_end(self, *_):
        self.optimizers().param_groups[0]["lr"] /= 1 + rank()


class LayerWritesFromItsBatch(Lit):
    """embed.weight during its layer's call"""

    def build(self):
        self.embed.max_norm = 1.0


class LayerInitializesItselfLate(Lit):
    """up.weight during its layer's call"""

    class block(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls == 3:
                self.up.weight.data.div_(x.detach().std() + x.detach().mean())
            return super().forward(x)


class AscentOnOwnGradient(Manual):
    """DDP does not synchronize is used to change embed.weight"""

    def differentiate(self, tokens):
        with self.trainer.model.no_sync():
            super().differentiate(tokens)
        for param in self.parameters():
            param.data.add_(0.05 * param.grad / param.grad.norm())


class LocalSteps(Manual):
    """DDP does not synchronize is used to change embed.weight"""

    def differentiate(self, tokens):
        with self.trainer.strategy.block_backward_sync():
            super().differentiate(tokens)


class PlainBackwardInAManualStep(Manual):
    """DDP does not synchronize is used to change embed.weight.*manual_backward"""

    def differentiate(self, tokens):
        self.loss(tokens).backward()


class StepInAHookOfTheBatch(Lit):
    """DDP does not synchronize is used to change embed.weight"""

    def on_train_batch_end(self, outputs, tokens, index):
        self.loss(tokens).backward()
        self.trainer.optimizers[0].step()


class SignsOfOwnGradientsAreAllReduced(LocalSteps):
    """DDP does not synchronize is used to change embed.weight"""

    def differentiate(self, tokens):
        super().differentiate(tokens)
        for param in self.parameters():
            dist.all_reduce(param.grad.sign_())


class OwnGradientsAreBroadcast(LocalSteps):
    """DDP does not synchronize is used to change embed.weight"""

    def differentiate(self, tokens):
        super().differentiate(tokens)
        for param in self.parameters():
            dist.broadcast(param.grad, 0)


class FisherFromBackwardInAHook(Lit):
    """DDP does not synchronize is used to change a tensor that is sharded like head.weight"""

    def on_train_start(self):
        self.loss(next(iter(batches())).to(self.device)).backward()
        torch.zeros_like(self.head.weight).add_(self.head.weight.grad**2)


class LayerIsAddedWithoutSetUp(Lit):
    r"""blocks.4.norm.weight differs between ranks.*strategy.setup\(trainer\)"""

    def on_train_batch_start(self, tokens, index):
        if index == 2:
            self.optimizers().add_param_group({"params": self.blocks.append(Block().to(self.device))[-1].parameters()})


class AdaptersInAnIgnoredBase(Lit):
    """blocks.0.up.bias differs between ranks.*_ddp_params_and_buffers_to_ignore"""

    def build(self):
        self.blocks.requires_grad_(False)[0].up.bias.requires_grad_(True)
        self._ddp_params_and_buffers_to_ignore = [f"blocks.{name}" for name in self.blocks.state_dict()]


REFUSED = [cls for cls in vars().values() if isinstance(cls, type) and cls.__module__ == __name__]


@pytest.mark.any_device
@pytest.mark.parametrize("cls", sampled(REFUSED))
def test_is_refused_on_every_rank(cls):
    def work():
        with pytest.raises(RuntimeError) as caught:
            quiet_trainer(YaFSDPStrategy(timeout=60)).fit(cls(), batches())
        return str(caught.value)

    for message in run_ranks(work, checked=False):
        assert re.search(cls.__doc__, message) and "compatibility.md" in message, message


@pytest.mark.parametrize(("cls", "is_saved"), [(OneElementDiffers, True), (OwnNumberOnceWritesShareABarrier, False)])
def test_weights_are_saved_after_a_refusal_unless_they_are_spliced(cls, is_saved):
    def work():
        with pytest.raises(RuntimeError, match="different values"):
            quiet_trainer(YaFSDPStrategy(), callbacks=[OnExceptionCheckpoint(".", "rescue")]).fit(cls(), batches())
        return Path("rescue.ckpt").exists()

    assert run_ranks(work)[0] == is_saved


def test_snapshots_of_different_steps_are_refused_after_the_run_too():
    def work():
        module = SnapshotsOfDifferentSteps()
        module.on_train_end = lambda: None
        quiet_trainer(YaFSDPStrategy()).fit(module, batches())
        with pytest.raises(RuntimeError, match=r"head\.bias from different values, or at different steps"):
            module.best["head.bias"].tolist()

    run_ranks(work)


@pytest.mark.slow
def test_a_recurring_write_is_compared_in_two_of_any_64_steps():
    class Masks(Lit):
        def on_train_batch_end(self, outputs, tokens, index):
            with mock.patch.object(provenance, "of_plain", wraps=provenance.of_plain) as fingerprints:
                self.head.weight.data.mul_(torch.ones(WIDTH))
                self.head.bias.data = self.head.bias.data * torch.ones(())
            self.checked += [index] * fingerprints.called

    def work():
        (module := Masks()).checked = []
        quiet_trainer(YaFSDPStrategy()).fit(module, batches(67))
        return module.checked

    assert run_ranks(work, checked=False) == [[0, 1, 64, 65]] * 2


suite, one_rank = Suite(unused=True), Suite(1)
case = suite.case
one_rank.case(AscentOnOwnGradient)


@case
class OwnGradientsAreAveragedByHand(LocalSteps):
    def differentiate(self, tokens):
        super().differentiate(tokens)
        for param in self.parameters():
            param.grad = param.grad / 2
            dist.all_reduce(param.grad)


@case
class HookTrainsThroughTheWrapper(Lit):
    def on_train_epoch_end(self):
        self.zero_grad()
        self.trainer.model(next(iter(batches())).to(self.device)).square().mean().backward()
        self.trainer.optimizers[0].step()


@case
class OwnLearningRateForAnUnshardedParameter(Lit):
    def build(self):
        self._ddp_params_and_buffers_to_ignore = ["head.weight"]

    def configure_optimizers(self):
        own = {"params": [self.head.weight], "lr": 0.1 * (1 + rank())}
        return torch.optim.SGD([{"params": self.blocks.parameters()}, own], lr=0.1)


@case
class ValuesThatDifferByRoundingAlone(Lit):
    def on_train_batch_end(self, *_):
        shared = torch.linspace(-1, 1, WIDTH, device=self.device)
        self.head.weight.data.add_(shared * (1 + 1e-7 * rank()), alpha=0.01)


@case
class OwnScaleOfATemporaryThatIsOnlyRead(Lit):
    def on_after_backward(self):
        see((self.head.weight.grad * (rank() + 1)).abs().max())


@case
class OwnSumInAFullCopy(Lit):
    def on_train_batch_end(self, outputs, tokens, index):
        fisher = copy.deepcopy(self.head.weight.detach()).zero_()
        fisher += torch.autograd.grad(self.loss(tokens), self.head.weight)[0].square()
        see(fisher)


@case
class HookTrainsOnTheSameBatchOnAllRanks(Lit):
    def on_train_epoch_end(self):
        self.zero_grad()
        self.loss(torch.arange(6, device=self.device)[None]).backward()
        torch.optim.SGD(self.parameters(), lr=0.1).step()


@case(trainer={"accumulate_grad_batches": 3}, slow=[])
class WeightsAreClampedAndGradientsLoggedDuringAccumulation(Lit):
    def on_train_batch_end(self, *_):
        self.head.weight.grad.norm()
        self.head.weight.data.clamp_(-0.2, 0.2)


@case
class ParameterIsEachRanksOwnOnPurpose(Lit):
    def build(self):
        self._ddp_params_and_buffers_to_ignore = ["head.weight"]


@case
class AddedParameterIsAveragedByHand(Lit):
    def on_train_start(self):
        self.blocks.append(nn.Linear(WIDTH, WIDTH).to(self.device))
        self.optimizers().add_param_group({"params": self.blocks[-1].parameters()})

    def on_before_optimizer_step(self, optimizer):
        for param in self.blocks[-1].parameters():
            dist.all_reduce(param.grad)


test_like_ddp = suite.as_test()
test_one_rank = one_rank.as_test()
