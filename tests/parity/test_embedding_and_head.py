"""An embedding and a head that are larger than the layers, and losses that read the head's weight."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.engine import direct_grad
from lightning_yafsdp.plan import costs, layout
from lightning_yafsdp.trainer.strategy import runtime_of
from parity_suite import MIXED, WIDTH, Evaluated, Manual, Suite, batches, logged_warnings, quiet_trainer, see
from ranks import rank, run_ranks

LARGE = 301  # The embedding and the head are then six times as large as a block.
suite = Suite(big=True, slow=[], fast="^(wordy|chunked_loss)(-mixed)?$|^(fused|head_called_twice).*mixed")


def case(body, **settings):
    suite.case(body, **settings)
    return suite.case(body, variant="mixed", trainer=MIXED, tolerance=2e-3, **settings)


@case
@suite.case(variant="recomputed", options={"activation_checkpointing": "all"}, trainer={"accumulate_grad_batches": 2})
@suite.case(variant="replicated", options={"shard_size": 1}, trainer=MIXED | {"accumulate_grad_batches": 2})
@suite.case(variant="budget", options={"memory_budget": "1GiB"})
class Wordy(Evaluated):
    def build(self):
        self.embed, self.head = nn.Embedding(LARGE, WIDTH), nn.Linear(WIDTH, LARGE, bias=False)


@case
class HeadCalledTwice(Wordy):
    """Backward needs the head again when the layers' gradients have taken its memory."""

    def forward(self, tokens):
        x = self.blocks[1](self.blocks[0](self.embed(tokens)))
        return self.head(x) + self.head(self.blocks[3](self.blocks[2](x)))


@case
class EmbeddingCalledAgainAtTheEnd(Wordy):
    def forward(self, tokens):
        return self.head(self.trunk(self.embed(tokens)) + self.embed(tokens.flip(1)))


class HeadOnOneRank(Wordy):
    def loss(self, tokens):
        return (
            super().loss(tokens) if rank() == self.global_step % 2 else self.trunk(self.embed(tokens)).square().mean()
        )


case(HeadOnOneRank, unused=True)


@case
class FrozenEnds(Wordy):
    def build(self):
        super().build()
        self.embed.requires_grad_(False)
        self.head.requires_grad_(False)


class EmbeddingUnfrozenBesideAnUnusedWeight(Wordy):
    """The first block's gradients are still in their buffer when the embedding's first needs a place."""

    def build(self):
        super().build()
        self.embed.requires_grad_(False)
        self.blocks[0].unused = nn.Linear(WIDTH, WIDTH, bias=False)

    def training_step(self, tokens, index):
        self.embed.requires_grad_(index > 0)
        return super().training_step(torch.arange(18, device=self.device).view(3, 6) + index, index)  # DDP's is local.


case(EmbeddingUnfrozenBesideAnUnusedWeight, unused=True, slow=None)


@case
class TwoForwardsThenTwoBackwards(Manual):
    build = Wordy.build

    def differentiate(self, tokens):
        with self.optimizers().toggle_model(sync_grad=False):
            first, second = self.loss(tokens), self.loss(tokens.flip(1))
            self.manual_backward(see(first))
            self.manual_backward(see(second))
        self.manual_backward(self.loss(tokens))


# Losses that read the head's weight


class ReadsTheWeight(Wordy):
    def loss(self, tokens):
        return self.head_loss(self.trunk(self.embed(tokens)).flatten(0, 1), tokens.roll(1, 1).flatten())


@case
class ChunkedLoss(ReadsTheWeight):
    def head_loss(self, hidden, targets):
        return sum(map(self.chunk_loss, hidden.chunk(3), targets.chunk(3))) / 3

    def chunk_loss(self, hidden, targets):
        return F.cross_entropy(F.linear(hidden, self.head.weight).float(), targets)


@case
class CheckpointedChunks(ChunkedLoss):
    def chunk_loss(self, hidden, targets):
        return checkpoint(super().chunk_loss, hidden, targets, use_reentrant=False)


class GradientsInForward(torch.autograd.Function):
    """Works as Liger's fused loss does."""

    @staticmethod
    def forward(ctx, hidden, weight, targets):
        loss, grad_hidden, grad_weight = 0, [], torch.zeros_like(weight)
        for rows, wanted in zip(hidden.chunk(3), targets.chunk(3), strict=True):
            logits = (rows @ weight.t()).float()
            loss += F.cross_entropy(logits, wanted, reduction="sum") / len(targets)
            grad = (logits.softmax(-1) - F.one_hot(wanted, LARGE)) / len(targets)
            grad_hidden.append((grad @ weight).float())
            grad_weight += grad.t() @ rows
        ctx.save_for_backward(torch.cat(grad_hidden), grad_weight)
        return loss

    @staticmethod
    def backward(ctx, grad):
        return *(saved * grad for saved in ctx.saved_tensors), None


@case
class FusedLoss(ReadsTheWeight):
    def head_loss(self, hidden, targets):
        return GradientsInForward.apply(hidden, self.head.weight, targets)


class TorchsOwnLoss(ReadsTheWeight):
    def head_loss(self, hidden, targets):
        return F.linear_cross_entropy(hidden, self.head.weight, targets)


class TorchsOwnChunkedLoss(ReadsTheWeight):
    def head_loss(self, hidden, targets):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=6)
        return F.linear_cross_entropy(hidden, self.head.weight, targets, options=options)


TORCHS_OWN = [case(TorchsOwnLoss), case(TorchsOwnChunkedLoss)] if hasattr(F, "linear_cross_entropy") else []


@case
class TiedToTheEmbedding(ChunkedLoss):
    def build(self):
        super().build()
        self.head.weight = self.embed.weight


@case
class ChangesItsOwnCast(ChunkedLoss):
    def chunk_loss(self, hidden, targets):
        return F.cross_entropy(F.linear(hidden, self.head.weight.bfloat16().mul_(2).float()).float(), targets)


test_like_ddp = suite.as_test()


class CopiesOfTheHead(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        if func.overloadpacket.__name__ in ("clone", "_to_copy") and args[0].numel() == LARGE * WIDTH:
            self.found.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.any_device
def test_a_steady_step_neither_copies_the_head_nor_gives_it_a_buffer():
    def observe(cls, precision, **options):
        class Observed(cls):
            def training_step(self, tokens, index):
                self.engine, self.copies = runtime_of(self.trainer.strategy).engine, CopiesOfTheHead()
                self.counts = [*getattr(self, "counts", ()), self.engine.scheduler.negotiations]
                with self.copies:
                    return self.loss(tokens)

            def on_train_end(self):
                self.buffer_bytes = costs.weight_buffers(self.engine.state.current_plan())[0]

        module = Observed()
        with logged_warnings() as messages:
            quiet_trainer(YaFSDPStrategy(**options), precision=precision).fit(module, batches(5))
        root, _, block, *_ = module.engine.plan.units
        expected = [], [], 4, root.weight_bytes + 2 * block.weight_bytes
        found = messages, module.copies.found, module.counts[-1] - module.counts[-2], module.buffer_bytes
        assert found == expected, (cls.__name__, precision, options)

    def work():
        with mock.patch.object(layout, "MIN_UNIT_NUMEL", 1), mock.patch.object(direct_grad, "MIN_NUMEL", 0):
            for cls in (Wordy, ChunkedLoss, FusedLoss, *TORCHS_OWN[:1]):
                observe(cls, "32-true")
                observe(cls, "bf16-mixed")
                observe(cls, "bf16-mixed", param_dtype="bfloat16")
            observe(ChunkedLoss, "32-true", param_dtype="bfloat16")

    run_ranks(work, checked=False)
