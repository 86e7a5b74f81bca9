"""`torch.compile` gives DDP's numbers, in as few graphs as a plain model needs."""

from functools import partial

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

import devices
from parity_suite import MIXED, Block, Evaluated, Lit, Suite, batches, see

suite = Suite(checked=False, big=True, fast="^in_place-mixed-recomputed$|^whole$")


class Compiler:
    """A backend that counts graphs and calls. It traces and partitions as Inductor does, but generates no code."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs, self.calls = [], 0

    def __call__(self, graph, inputs):
        targets = [getattr(node.target, "__name__", node.target) for node in graph.graph.nodes]
        self.graphs.append(targets)
        compiled = aot_autograd(fw_compiler=_boxed, partition_fn=min_cut_rematerialization_partition)(graph, inputs)

        def run(*args):
            self.calls += "tanh" in targets
            return compiled(*args)

        return run

    def check(self, calls):
        """All blocks share one graph for each kind of input, which has the block's whole body."""
        bodies = [targets for targets in self.graphs if "tanh" in targets]
        assert 1 <= len(bodies) <= 2, self.graphs
        assert all(targets.count("linear") >= 2 for targets in bodies), self.graphs
        assert self.calls >= calls, self.calls


def _boxed(graph, _):
    return torch._functorch.aot_autograd.make_boxed_func(graph.forward)


def in_place(module, **settings):
    for block in module.blocks:
        block.compile(fullgraph=True, **settings)
    return module


def wrapped(module, **settings):
    for index, block in enumerate(module.blocks):
        module.blocks[index] = torch.compile(block, fullgraph=True, **settings)
    return module


def forward_methods(module, **settings):
    for block in module.blocks:
        block.forward = torch.compile(block.forward, fullgraph=True, **settings)
    return module


def submodules(module, **settings):
    for index, block in enumerate(module.blocks):
        block.compile(fullgraph=True, **settings)
        module.blocks[index] = Outer(block)
    return module


def trunk(module, **settings):
    module.blocks = torch.compile(torch.nn.Sequential(*module.blocks), **settings)
    module.trunk = lambda x: module.blocks(x)
    return module


def whole(module, **settings):
    return torch.compile(module, **settings)


class Outer(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def train(compile_, run):
    compiler = Compiler()
    run.fit(compile_(Lit(), backend=compiler), batches(4))
    if run.sharded:
        compiler.check(calls=3 * 4)


RECOMPUTED = {"activation_checkpointing": 3}
LOOSE = {"trainer": MIXED, "tolerance": 1e-2}
for compile_ in (in_place, wrapped, forward_methods, submodules, trunk, whole):
    suite.add(compile_.__name__, partial(train, compile_), slow=[])
    suite.add(f"{compile_.__name__}-mixed-recomputed", partial(train, compile_), options=RECOMPUTED, slow=[], **LOOSE)
for compile_ in (in_place, whole):
    suite.add(f"{compile_.__name__}-mixed", partial(train, compile_), slow=[], **LOOSE)
    suite.add(f"{compile_.__name__}-recomputed", partial(train, compile_), options=RECOMPUTED, slow=[])


@suite.case
def compiled_in_a_hook_then_evaluated_saved_and_resumed(run):
    compiler = Compiler()

    class Module(Evaluated):
        def on_fit_start(self):
            in_place(self, backend=compiler)

    run.fit(Module()).save_checkpoint(path := f"compiled-{run.sharded}.ckpt")
    run.trainer(max_epochs=2).fit(module := Module(), batches(), batches(1), ckpt_path=path)
    see(dict(module.state_dict()))
    compiler.check(calls=24)


@suite.case(**LOOSE)
def compiled_block_reads_a_matrix_in_fp32(run):
    class Module(Lit):
        class block(Block):
            def forward(self, x):
                with torch.autocast(devices.TYPE, enabled=False):
                    exact = x.float() @ self.down.weight
                return super().forward(x) + exact.mean(-1, keepdim=True)

    compiler = Compiler()
    run.fit(in_place(Module(), backend=compiler), batches(4))
    compiler.check(calls=8)


@suite.case
def compiled_step_uses_sharded_weights(run):
    class Module(Lit):
        def loss(self, tokens):
            penalty = sum(block.up.weight.square().sum() for block in self.blocks)
            return super().loss(tokens) + 0.01 * penalty + (self.embed(tokens) @ self.head.weight.t()).mean()

    compiler = Compiler()
    run.fit(whole(Module(), backend=compiler))
    assert compiler.calls


@suite.case
def compiled_loss_is_given_a_weight(run):
    compiler = Compiler()
    project = torch.compile(lambda x, weight: torch.tanh(x @ weight.t()), backend=compiler)

    class Module(Lit):
        def forward(self, tokens):
            return project(self.trunk(self.embed(tokens)), self.head.weight) + self.head.bias

    run.fit(Module())
    assert (compiler.calls == 0) == run.sharded  # Dynamo does not trace a function that is given a sharded tensor.


@suite.case(tolerance=1e-4)
def optimizer_with_a_compiled_function(run):
    compiler = Compiler()

    @torch.compile(backend=compiler)
    def orthogonalised(matrix):
        matrix = matrix / matrix.norm()
        return torch.tanh(1.5 * matrix - 0.5 * matrix @ matrix.T @ matrix)

    class Module(Lit):
        def on_before_optimizer_step(self, optimizer):
            for block in self.blocks:
                block.up.weight.grad = orthogonalised(block.up.weight.grad)

    run.fit(Module())
    assert (compiler.calls == 0) == run.sharded  # Dynamo does not trace a function that is given a sharded tensor.


test_like_ddp = suite.as_test()
