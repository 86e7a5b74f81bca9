"""Any kind of parameter, buffer and module."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import devices
from parity_suite import MIXED, VOCABULARY, WIDTH, Block, Evaluated, Lit, Suite, see
from ranks import rank

suite = Suite(big=True)
case = suite.case


def also_mixed(body):
    return case(case(body), variant="mixed", trainer=MIXED, tolerance=2e-3)


@case(tolerance=1e-2)
class MixedDtypes(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.up.double()
            self.down.bfloat16()

        def forward(self, x):
            return x + self.down(self.up(self.norm(x).double()).tanh().bfloat16())


@case
class ComplexWeights(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.filter = nn.Parameter(torch.randn(6, WIDTH // 2 + 1, dtype=torch.complex64) * 0.1)

        def forward(self, x):
            return super().forward(x) + torch.fft.irfft(torch.fft.rfft(x) * self.filter)

    def on_before_optimizer_step(self, optimizer):
        see(
            [nn.utils.clip_grad_norm_(self.parameters(), 0.5), self.blocks[0].filter.conj(), self.blocks[0].filter.imag]
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), eps=1e-4)


@also_mixed
class AdaptersOnAFrozenBase(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.requires_grad_(False)
            self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

        def forward(self, x):
            return super().forward(x) + self.b(self.a(x))

    def build(self):
        self.embed.requires_grad_(False)


@case(unused=True)
class ScalarIntegerEmptyAndStridedParameters(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(0.9))
            self.order = nn.Parameter(torch.randperm(WIDTH)[None], requires_grad=False)
            self.mask = nn.Parameter(torch.rand(6, WIDTH) > 0.2, requires_grad=False)
            self.empty = nn.Parameter(torch.zeros(0, WIDTH))
            self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t() * 0.1)
            self.register_parameter("absent", None)

        def forward(self, x):
            x = super().forward(x)[..., self.order[0]] * self.mask
            return self.gain * x + x @ self.transposed + self.empty.sum()

    def on_train_batch_end(self, *_):
        gain = self.blocks[0].gain
        self.log("gain", gain)
        gain.data.clamp_(max=0.85)
        see([gain.item(), f"{gain.data:.3f}", bool(gain > 0), gain.exp(), self.trainer.callback_metrics["gain"]])

    def on_fit_end(self):
        see(self.blocks[0].transposed.stride())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), eps=1e-4)


@case
class ParameterListsAndWeightsOfTheRoot(Lit):
    def build(self):
        self.mixers = nn.ParameterList(torch.randn(WIDTH, WIDTH) * 0.1 for _ in self.blocks)
        self.extras = nn.ParameterDict({"position": torch.randn(6, WIDTH)})
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))

    def trunk(self, x):
        x = x + self.extras["position"] + self.token.expand(len(x), -1, -1)
        for block, mixer in zip(self.blocks, self.mixers, strict=True):
            x = block(x) + x @ mixer
        return x


@case
class ParametersCutFromOneTensor(Lit):
    def build(self):
        parts = torch.randn(WIDTH, 4 * (2 * WIDTH + 1)).mul(0.1).chunk(4, dim=1)
        for block, part in zip(self.blocks, parts, strict=True):
            block.down.weight = nn.Parameter(part)


@case
class SubclassOfParameter(Lit):
    class Marked(nn.Parameter):
        pass

    def build(self):
        self.blocks[0].up.weight = self.Marked(self.blocks[0].up.weight.data)

    def on_train_start(self):
        see([isinstance(param, self.Marked) for param in self.parameters()])

    on_fit_end = on_train_start


@also_mixed
class Parametrizations(Evaluated):
    def build(self):
        parametrizations.weight_norm(self.blocks[0].up)
        parametrizations.spectral_norm(self.blocks[1].up)
        parametrizations.spectral_norm(self.head)
        nn.utils.weight_norm(self.blocks[2].up)
        nn.utils.spectral_norm(self.blocks[3].up)


@case
class OrthogonalAndCached(Lit):
    def build(self):
        parametrizations.orthogonal(self.blocks[1].down)

    def trunk(self, x):
        with nn.utils.parametrize.cached():
            return super().trunk(super().trunk(x))


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, padding_mode="circular", groups=2, bias=False)
        self.norm = nn.BatchNorm2d(WIDTH)
        self.second = nn.ConvTranspose2d(WIDTH, WIDTH, 1)

    def forward(self, x):
        picture = x.transpose(1, 2).unflatten(2, (2, 3))
        return x + self.second(F.relu(self.norm(self.first(picture)))).flatten(2).transpose(1, 2)


@also_mixed
class ConvolutionsAndBatchNorm(Evaluated):
    block = Convolution


@case
class ChannelsLast(ConvolutionsAndBatchNorm):
    def build(self):
        self.to(memory_format=torch.channels_last)

    def on_fit_end(self):
        see(self.blocks[0].first.weight.stride())


@case
def memory_format_asked_for_during_the_run_changes_nothing(run):
    module = ConvolutionsAndBatchNorm()
    if run.sharded:  # DDP's gradients go wrong when strides change after it has wrapped the module.
        module.on_fit_start = lambda: module.to(memory_format=torch.channels_last)
    run.fit(module)


@case
class FirstBuffersAppearDuringTheRun(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("latest", None)

        def forward(self, x):
            shift = 0 if self.latest is None else self.latest + self.first
            self.latest = x.detach().mean((0, 1))
            if not hasattr(self, "first"):
                self.register_buffer("first", self.latest.clone())
            return super().forward(x - shift)


@case
class MoreBuffersAppearDuringTheRun(FirstBuffersAppearDuringTheRun):
    def build(self):
        self.register_buffer("constant", torch.ones(1))


@case(trainer={"accumulate_grad_batches": 2})
class QuantizationObserverResizesItsBuffers(Lit):
    def build(self):
        self.quantize = torch.ao.quantization.default_per_channel_weight_fake_quant()

    def trunk(self, x):
        return self.quantize(super().trunk(x))


@case
class ConstantBufferWrittenOnceByOneRank(Lit):
    """DDP undoes rank 1's writes at the next step, and passes rank 0's on."""

    def build(self):
        self.register_buffer("shift", torch.full((WIDTH,), rank() / 10))

    def trunk(self, x):
        return super().trunk(x + self.shift)

    def on_train_batch_end(self, outputs, batch, index):
        if rank() == 1 - index:
            self.shift.data[index] += 1


@case
class BuffersReplacedAndUnsaved(Evaluated):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(WIDTH))
            self.register_buffer("offset", torch.full((), rank() / 10), persistent=False)

        def forward(self, x):
            self.mean = 0.5 * (self.mean + x.detach().mean((0, 1)))
            return super().forward(x - self.mean + self.offset)


@case
class RecurrentNetworks(Evaluated):
    def build(self):
        self.stack = nn.ModuleList([nn.LSTM(WIDTH, WIDTH, 2), nn.GRU(WIDTH, WIDTH), nn.RNN(WIDTH, WIDTH)])
        self.outside, self.cell = nn.LSTM(WIDTH, WIDTH // 2, bidirectional=True), nn.GRUCell(WIDTH, WIDTH)

    def trunk(self, x):
        for network in (*self.stack, self.outside):
            network.flatten_parameters()
            x = x + network(x)[0]
        return super().trunk(x + self.cell(x[0], self.cell(x[1])))

    def on_fit_end(self):
        see(self.outside(torch.ones(2, WIDTH))[0])


@case
class StockTransformer(Evaluated):
    def build(self):
        self.blocks = nn.Transformer(WIDTH, 2, 2, 2, 16, batch_first=True)

    def trunk(self, x):
        # In evaluation, padding makes torch use nested tensors, which the simulated GPU lacks.
        padding = None if self.training or devices.IS_SIMULATED else torch.arange(6).to(x.device).expand(3, 6) > 4
        return self.blocks(x, x, src_key_padding_mask=padding)


@also_mixed
class NoStackAtAll(Lit):
    def build(self):
        self.blocks = Block()

    def trunk(self, x):
        return self.blocks(x)


@case
class NestedStacksAndDictionaries(Lit):
    def build(self):
        stage = nn.Sequential(nn.Sequential(Block(), nn.Tanh(), Block()), nn.Sequential(Block(), Block()))
        self.blocks = nn.ModuleDict({"trunk": stage, "extra": Block()})

    def trunk(self, x):
        return self.blocks["extra"](self.blocks["trunk"][:1](x) + self.blocks["trunk"][1](x))


@case(not_simulated="sparse tensors")
class SparseGradients(Lit):
    def build(self):
        self.embed = nn.Embedding(VOCABULARY, WIDTH, sparse=True, padding_idx=0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@(case if hasattr(torch.jit, "script") else lambda body: body)  # Newer releases have no TorchScript.
class ScriptedActivationAndTeacher(Lit):
    def build(self):
        self.blocks[0].norm = torch.jit.script(nn.Tanh())
        self.blocks[1] = torch.fx.symbolic_trace(self.blocks[1])
        self.teacher = torch.jit.trace(Block().requires_grad_(False), torch.ones(3, 6, WIDTH))
        self._ddp_params_and_buffers_to_ignore = [f"teacher.{name}" for name in self.teacher.state_dict()]

    def trunk(self, x):
        return super().trunk(x) + self.teacher(x)


@case
class TeacherLeftWhole(Lit):
    def build(self):
        self.teacher = Block().requires_grad_(False)
        self._ddp_params_and_buffers_to_ignore = [f"teacher.{name}" for name in self.teacher.state_dict()]

    def trunk(self, x):
        see({type(param).__name__ for param in self.teacher.parameters()})
        return super().trunk(x) + self.teacher(x)


test_like_ddp = suite.as_test()
