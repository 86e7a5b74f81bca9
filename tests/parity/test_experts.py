"""`expert_parallel` gives DDP's numbers, also where the ranks disagree."""

import copy
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import devices
from lightning_yafsdp.trainer.strategy import runtime_of
from mixtures import EXPERTS, Experts, LoopedExperts, Mixture, MixtureBlock, mixture_of
from parity_suite import MIXED, Manual, Suite, batches, see
from ranks import rank

ON = {"expert_parallel": True}
suite = Suite(options=ON, unused=True, slow=[], fast="^plain$|mixed|skip|random_programs-0")
on_four = Suite(4, options=ON, unused=True, slow=[], marker=pytest.mark.slow)
GATHERED = ["The experts of blocks.3.experts are all-gathered in backward"]


@suite.case
@suite.case(variant="mixed", trainer=MIXED, tolerance=2e-2)
@suite.case(variant="bf16-true", trainer={"precision": "bf16-true", "accumulate_grad_batches": 2}, tolerance=6e-2)
@suite.case(variant="clipped", trainer={"gradient_clip_val": 0.1, "accumulate_grad_batches": 2})
@suite.case(variant="recomputed", options=ON | {"activation_checkpointing": 3})
@suite.case(variant="zero-2", options=ON | {"zero_stage": 2, "transport": "collectives"})
@suite.case(variant="budget", options=ON | {"memory_budget": "1GiB"})
@suite.case(variant="offloaded", options=ON | {"cpu_offload": True}, trainer={"accumulate_grad_batches": 2})
@suite.case(variant="replicated", options=ON | {"shard_size": 1}, trainer={"accumulate_grad_batches": 2})
@suite.case(variant="experts-as-layers", options=ON | {"layers": ["Experts"], "activation_checkpointing": 2})
@on_four.case
@on_four.case(variant="two-groups", options=ON | {"shard_size": 2}, trainer={"accumulate_grad_batches": 2})
def plain(run):
    class Module(Mixture):
        def on_train_start(self):
            if run.sharded:
                assert len(runtime_of(self.trainer.strategy).engine.plan.experts) == len(self.blocks)

    run.fit(module := Module(), batches(4))
    assert "forward" not in vars(module.blocks[0].experts)


@suite.case(tolerance=2e-2, trainer=MIXED)
class MixedWithALoop(mixture_of(LoopedExperts)):
    pass


@suite.case
@on_four.case(options=ON | {"shard_size": 2})
class IdleRanksAndMaskedPairs(Mixture):
    """The last experts get no token, and some pairs go nowhere."""

    class block(MixtureBlock):
        make_experts = LoopedExperts

        def route(self, tokens):
            index, weights = super().route(tokens)
            return torch.where(index == 3, EXPERTS, index % 2), weights


@suite.case
class RankWithoutTokens(Mixture):
    def trunk(self, x):
        return torch.cat([super().trunk(x[: 2 * rank()]), x[2 * rank() :]])


@suite.case
@suite.case(variant="recomputed", options=ON | {"activation_checkpointing": "all"})
@on_four.case(options=ON | {"shard_size": 2})
class OneRankSkipsAllLayers(Mixture):
    def trunk(self, x):
        return x if rank() == self.global_step % 2 else super().trunk(x)


def _random_program(seed, run):
    """Each rank calls layers of its own choice, some more than once, without gradients, or in a checkpoint."""

    class Module(Mixture):
        def trunk(self, x):
            choose = random.Random(f"{seed} {rank() * (seed % 3 > 0)} {self.global_step}")
            for block in choose.choices(self.blocks, k=choose.randrange(6)):
                how = choose.randrange(5)
                with torch.set_grad_enabled(how > 0 and torch.is_grad_enabled()):
                    change = checkpoint(block, x, use_reentrant=False) if how == 1 else block(x)
                x = (x + change) / 2
            return x

    run.fit(Module(), batches(4), accumulate_grad_batches=1 + seed % 2)


for seed in range(6):
    suite.add(f"random_programs-{seed}", partial(_random_program, seed), slow=None, tolerance=1e-4)
    options = ON | {"shard_size": 2 + seed % 2 * 2}
    on_four.add(f"random_programs-{seed}", partial(_random_program, seed), slow=None, tolerance=1e-4, options=options)


@suite.case(slow=None, tolerance=2e-2)
class RanksDifferInAutocast(Mixture):
    def trunk(self, x):
        with torch.autocast(devices.TYPE, torch.bfloat16, enabled=rank() == 0):
            return super().trunk(x)


@suite.case
class RanksEvaluateForDifferentLengths(Mixture):
    def validation_step(self, tokens, index):
        for length in range(1, 2 + 3 * rank()):
            see(self(tokens[:, :length]))

    def on_train_batch_end(self, *_):
        if rank() == 1:
            with torch.no_grad():
                see(self(torch.ones(1, 2, dtype=torch.int64, device=self.device)))


@suite.case(tolerance=1e-3)
class AsDeepAsARealModel(Mixture):
    """Its first passes negotiate at every layer, and its small layers share units."""

    def build(self):
        self.blocks.extend(MixtureBlock() for _ in range(66))

    def trunk(self, x):
        for block in self.blocks:
            x = x.lerp(block(x), 0.05)
        return x


@suite.case
class FrozenExperts(Mixture):
    def build(self):
        self.embed.requires_grad_(False)
        self.blocks[0].requires_grad_(False)
        self.blocks[1].experts.requires_grad_(False)
        self.blocks[2].experts.up.requires_grad_(False)


@suite.case(tolerance=1e-4, slow=None)
class OptimizerThatNeedsFullTensors(Mixture):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())


@suite.case
class OnlyExpertsTrain(Mixture):
    def build(self):
        self.requires_grad_(False)
        self.blocks[1].experts.requires_grad_(True)


@suite.case
class UnusedParameterKeepsNoGradient(Mixture):
    def build(self):
        self.blocks[0].experts.spare = nn.Parameter(torch.ones(EXPERTS, 3))

    def on_after_backward(self):
        assert self.blocks[0].experts.spare.grad is None


@suite.case
class HooksSeeTheRanksOwnTokens(Mixture):
    def build(self):
        self.blocks[1].experts.register_forward_hook(lambda _, inputs, output: 2 * see((inputs, output))[1])


@suite.case
class KeywordArguments(Mixture):
    class block(MixtureBlock):
        def forward(self, x):
            index, weights = self.route(tokens := x.flatten(0, 1))
            return x + self.experts(tokens, top_k_weights=weights, top_k_index=index).view(x.shape) / 2


@suite.case
class CollectiveBetweenTheLayers(Mixture):
    """As a loss that balances the load over all ranks has."""

    class block(MixtureBlock):
        def route(self, tokens):
            index, weights = super().route(tokens)
            dist.all_reduce(load := weights.detach().sum())
            return index, weights * load / 100

    def validation_step(self, tokens, index):
        pass


def _saves_products(_, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, _saves_products)}
for name, settings in {"reentrant": {"use_reentrant": True}, "selective": SELECTIVE}.items():

    class Checkpointed(Mixture):
        how = settings

        def trunk(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, **self.how) if self.training else block(x)
            return x

    suite.add(f"checkpoint-{name}", Checkpointed, unused=False)


@suite.case
class OffloadedActivations(Mixture):
    def trunk(self, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return super().trunk(x)


@suite.case(not_simulated="a compiler backend", slow=None)
class CompiledLayers(Mixture):
    def build(self):
        for block in self.blocks:
            block.compile(backend="aot_eager")


class ManualMixture(Manual):
    block = MixtureBlock


@suite.case(unused=False)
class TwoBackwardPassesOfOneGraph(ManualMixture):
    def differentiate(self, tokens):
        loss = see(self.loss(tokens))
        with self.trainer.strategy.block_backward_sync():
            self.manual_backward(loss, retain_graph=True)
        self.manual_backward(2 * loss)


@suite.case(slow=GATHERED)
class OwnGradientOfOneRank(ManualMixture):
    def differentiate(self, tokens):
        if rank() == 0:
            see(torch.autograd.grad(self.loss(tokens), [self.blocks[1].experts.up, self.embed.weight]))
        super().differentiate(tokens)


@suite.case(slow=GATHERED, tolerance=1e-4)
class GradientPenalty(Mixture):
    def loss(self, tokens):
        x = self.embed(tokens)
        loss = self.head(self.trunk(x)).square().mean()
        if self.training:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return loss


@suite.case(slow=GATHERED)
class HookOnAParameter(Mixture):
    def build(self):
        self.blocks[3].experts.down.register_hook(lambda grad: see(grad).clamp(-0.01, 0.01))


@suite.case(slow=["blocks.0.experts.up is used by"])
@on_four.case(slow=["blocks.0.experts.up is used by"], options=ON | {"shard_size": 2})
class LossReadsTheExperts(Mixture):
    def loss(self, tokens):
        return (
            super().loss(tokens) + (1 + rank()) * (self.blocks[0].experts.up[1] @ self.blocks[2].experts.down[0]).mean()
        )


class WritesThroughViews(Experts):
    def forward(self, x, index, weights):
        result = torch.zeros_like(x)
        result[:] = super().forward(x, index, weights)
        result[:, 1:].mul_(2)
        return result


@suite.case(slow=None)
class OneRankServesFromInsideAnOperator(mixture_of(WritesThroughViews)):
    """Rank 0 reads a weight outside its layer, and runs the rest of the schedule's exchanges while it waits for it."""

    def trunk(self, x):
        x = self.blocks[1](self.blocks[0](x))
        if rank() == 0 and self.global_step and x.requires_grad:
            x.register_hook(lambda grad: grad + 0 * (grad @ self.blocks[3].experts.up.detach().sum(0)).sum())
            x = x + 0 * (x @ self.blocks[0].experts.up.detach().mean(0)).sum()
        return self.blocks[3](self.blocks[2](x))


@suite.case
def large_batches_are_summed_in_parts(run):
    with mock.patch("lightning_yafsdp.engine.expert_modules._PRODUCT_NUMEL", 100):
        run.fit(Mixture())


@suite.case
def activations_changed_before_backward_raise(run):
    class ChangesWhatItSaved(Experts):
        def each(self, x, index):
            return super().each(x, index).tanh().mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run.fit(mixture_of(ChangesWhatItSaved)())
    see(True)


@suite.case(slow=None)
class CopyDuringTheRun(Mixture):
    def on_train_end(self):
        see(copy.deepcopy(self.blocks[0])(torch.ones(1, 2, self.embed.embedding_dim, device=self.device)))


@suite.case
def weights_changed_before_backward_raise(run):
    class Module(Mixture):
        class block(MixtureBlock):
            make_experts = LoopedExperts

        @torch.no_grad()
        def on_before_backward(self, loss):
            self.blocks[3].experts.down.mul_(2)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run.fit(Module())
    see(True)


@suite.case
class SomeLayersAreGathered(Mixture):
    def build(self):
        self.blocks[1].experts, self.blocks[1].router = Experts(3), nn.Linear(self.embed.embedding_dim, 3)


test_like_ddp, test_on_four_ranks = suite.as_test(), on_four.as_test()
