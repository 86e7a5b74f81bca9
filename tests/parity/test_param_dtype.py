"""`param_dtype` and `reduce_dtype` give the numbers of FSDP2's MixedPrecisionPolicy."""

from collections import namedtuple
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import devices
import simulated_gpu
from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.comm import context
from lightning_yafsdp.comm.collectives import NativeCollectives
from lightning_yafsdp.engine import direct_grad
from lightning_yafsdp.engine.mixed_precision import cast_inputs
from lightning_yafsdp.plan.mesh import Mesh
from parity_suite import WIDTH, Block, Lit, batches, logged_warnings, quiet_trainer
from ranks import run_ranks, world_size

pytestmark = pytest.mark.any_device


class Recorded(Lit):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.losses = []

    def training_step(self, tokens, index):
        self.losses.append((loss := self.loss(tokens)).detach())
        return loss


class OwnModule(Recorded):
    """No Linear holds this weight, and its layer gets an input in fp32."""

    class block(Block):
        def __init__(self):
            super().__init__()
            self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)

        def forward(self, x, *, shift):
            return super().forward(x @ self.mix + shift)

    def trunk(self, x):
        for block in self.blocks:
            x = block(x, shift=torch.full((WIDTH,), 0.1, device=x.device))
        return x


def with_yafsdp(module, count=3, **options):
    with logged_warnings() as messages:
        quiet_trainer(YaFSDPStrategy(**options)).fit(module, batches(count))
    assert messages == []
    devices.check()
    return module.losses, {name: param.detach().cpu() for name, param in module.named_parameters()}


def with_fsdp2(module, count=3, *, param_dtype, reduce_dtype=torch.float32, shard_size=None, **_):
    shape = (world_size(),) if shard_size is None else (world_size() // shard_size, shard_size)
    mesh = init_device_mesh(devices.TYPE, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for part in (*module.to(devices.TYPE).blocks, module):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype, reduce_dtype))
    optimizer, losses = module.configure_optimizers(), []
    for tokens in (tokens.to(devices.TYPE) for tokens in batches(count)):
        optimizer.zero_grad()
        losses.append(module.loss(tokens))
        losses[-1].backward()
        optimizer.step()
    simulated_gpu.take_reports()  # These are about FSDP2, which frees memory before the stream that owns it has waited.
    return losses, {name: full_tensor(param, mesh.get_group("shard")) for name, param in module.named_parameters()}


def full_tensor(param, group):
    """The simulated GPU lacks the collective that DTensor's own method uses."""
    parts = [None] * group.size()
    torch.distributed.all_gather_object(parts, param.detach().to_local().cpu(), group)
    return torch.cat(parts)


BF16 = {"param_dtype": torch.bfloat16}
CASES = {
    "bf16": (Recorded, BF16),
    "fp16": (Recorded, {"param_dtype": torch.float16}),
    "own module": (OwnModule, BF16),
    "recomputed": (OwnModule, BF16 | {"activation_checkpointing": 3, "zero_stage": 2}),
    "bf16 sums": (Recorded, BF16 | {"reduce_dtype": torch.bfloat16}),
    "bf16 sums of fp32 weights": (Recorded, {"param_dtype": None, "reduce_dtype": torch.bfloat16}),
    "bf16 sums over replicas": (Recorded, BF16 | {"reduce_dtype": torch.bfloat16, "shard_size": 1}),
}


def test_losses_and_weights_are_fsdp2s():
    def work():
        for direct in (False, True):
            for name, (module, options) in CASES.items():
                # Our own transport for gloo sums in fp32 in any case, so it is more exact than `reduce_dtype` asks.
                native = mock.patch.object(context, "collectives_for", lambda *_: NativeCollectives)
                with (
                    mock.patch.object(direct_grad, "MIN_NUMEL", 0) if direct else nullcontext(),
                    native if "reduce_dtype" in options else nullcontext(),
                ):
                    ours = with_yafsdp(module(), **options)
                theirs = with_fsdp2(module(), **options)
                torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7, msg=lambda text, name=name: name + text)
        in_fp32 = with_yafsdp(Recorded())
        assert not torch.allclose(in_fp32[0][0], with_yafsdp(Recorded(), **BF16)[0][0], rtol=0, atol=1e-5)

    run_ranks(work)


@pytest.mark.gpu
def test_across_nodes_a_gradient_differs_from_fsdp2s_only_by_its_rounding():
    def work():
        with mock.patch.object(direct_grad, "MIN_NUMEL", 0), mock.patch.object(Mesh, "shards_within_node", False):
            _, ours = with_yafsdp(Recorded(), 1, **BF16)
        _, theirs = with_fsdp2(Recorded(), 1, **BF16)
        for name, before in Recorded().named_parameters():
            update, expected = ours[name] - before, theirs[name] - before
            torch.testing.assert_close(update, expected, rtol=0, atol=2**-7 * expected.abs().max().item())
        assert not torch.equal(ours["blocks.1.up.weight"], theirs["blocks.1.up.weight"])

    run_ranks(work)


def test_shards_gradients_and_optimizer_state_stay_in_fp32_and_batch_norm_works():
    class Looks(Recorded):
        class block(Block):
            def __init__(self):
                super().__init__()
                self.norm = nn.BatchNorm1d(6)

        def on_train_batch_end(self, *_):
            state = self.trainer.optimizers[0].state
            held = (t for param in self.parameters() for t in (param, param.grad, state[param]["momentum_buffer"]))
            self.dtypes = {tensor.dtype for tensor in held}

    def work():
        module, seen = Looks(), set()
        module.blocks[1].up.register_forward_hook(lambda up, _, output: seen.update({up.weight.dtype, output.dtype}))
        losses, _ = with_yafsdp(module, param_dtype="bfloat16")
        torch.testing.assert_close(losses, with_yafsdp(Looks())[0], rtol=0.02, atol=0)
        return module.dtypes, seen

    assert run_ranks(work)[0] == ({torch.float32}, {torch.bfloat16})


@pytest.mark.cpu
def test_inputs_are_cast_inside_containers_and_others_are_passed_on():
    pair, ids, cache = namedtuple("Pair", "first second"), torch.arange(2), []
    (cast, same), named = cast_inputs(((pair(torch.ones(1), ids), cache), {"mask": torch.ones(1)}), torch.bfloat16)
    assert (type(cast), cast.first.dtype, named["mask"].dtype) == (pair, torch.bfloat16, torch.bfloat16)
    assert cast.second is ids and same is cache
