"""The Trainer's settings, precisions, callbacks and tuning aids."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn

import devices
from parity_suite import MIXED, VOCABULARY, WIDTH, Block, Evaluated, Lit, Suite, batches, see
from ranks import rank

suite = Suite()
case = suite.case
CLIPPED = {"gradient_clip_val": 0.1}

for name, settings in {
    "plain": {},
    "big": {"big": True},
    "zero-stage-2": {"options": {"zero_stage": 2}},
    "layers-by-class": {"options": {"layers": [nn.Linear]}},
    "layers-by-pattern": {"options": {"layers": ["blocks.[12]"]}},
    "accumulation-with-a-short-tail": {"trainer": {"accumulate_grad_batches": 2, "max_epochs": 2}, "big": True},
    "clipped-by-norm": {"trainer": CLIPPED},
    "clipped-by-value": {"trainer": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}},
    "sanity-check-and-validation-in-mid-epoch": {"trainer": {"num_sanity_val_steps": 1, "val_check_interval": 2}},
    "anomaly-detection": {"trainer": {"detect_anomaly": True}, "big": True},
    "bf16-mixed": {"trainer": MIXED, "big": True},
    "bf16-true": {"trainer": {"precision": "bf16-true"}, "tolerance": 2e-2, "big": True},
    "64-true": {"trainer": {"precision": "64-true"} | CLIPPED, "tolerance": 1e-12, "big": True},
}.items():
    suite.add(name, Evaluated, slow=[], **settings)


@case(slow=[], big=True)
class TiedHeadAndGroupsByShape(Lit):
    def build(self):
        self.head.weight = self.embed.weight

    def configure_optimizers(self):
        matrices, vectors = ([p for p in self.parameters() if p.ndim == ndim] for ndim in (2, 1))
        return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], weight_decay=1)

    def on_fit_end(self):
        see(self.head.weight is self.embed.weight)


@case
def ranks_seeded_differently(run):
    torch.manual_seed(rank())
    run.fit(Lit())


@case
def every_entry_point_in_any_order(run):
    module, trainer = Evaluated(), run.trainer()
    see(trainer.validate(module, batches(1), verbose=False))
    trainer.fit(module, batches(), batches(1))
    see([trainer.test(module, batches(1), verbose=False), trainer.predict(module, batches(1))])
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, batches(), batches(1))
    see(dict(module.state_dict()))


@case(slow=[])
def metrics_and_summary(run):
    class Module(Evaluated):
        def build(self):
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=VOCABULARY)
            self.example_input_array = torch.zeros(2, 6, dtype=torch.long)

        def validation_step(self, tokens, index):
            self.accuracy(self(tokens).flatten(0, 1), tokens.flatten())
            self.log("accuracy", self.accuracy)

        def on_train_start(self):
            summary = ModelSummary(self, max_depth=2)
            see([summary.total_parameters, summary.param_nums, summary.model_size, summary.out_sizes])

    see(dict(run.fit(Module()).callback_metrics))


@case
def model_summary_on_rank_zero_with_an_example(run):
    module = Lit()
    module.example_input_array = torch.zeros(2, 6, dtype=torch.long)
    run.fit(module, enable_model_summary=True, enable_progress_bar=True)


@case(slow=[])
class LayersMadeInConfigureModel(Lit):
    def configure_model(self):
        with torch.device("cpu"):  # DDP would build it on the GPU, with that device's random numbers.
            self.blocks.append(Block())


# Precision


@case(trainer=MIXED, slow=[], tolerance=2e-3, big=True)
def mixed_with_fused_adamw_and_clipping(run):
    class Module(Lit):
        def configure_optimizers(self):
            # Under DDP, Lightning refuses to clip for a fused optimizer.
            return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4, fused=run.sharded)

    run.fit(Module(), **CLIPPED)


@case(trainer=MIXED, big=True)
class IslandsOfFp32(Lit):
    class block(Block):
        def __init__(self):
            super().__init__()
            self.router, self.exact = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            see([x.dtype, self.up.weight.dtype])
            with torch.autocast(devices.TYPE, enabled=False):
                gate = self.router(x.float()).sigmoid()
            return super().forward(x) * gate + self.exact.weight.exp().mean(0) * self.exact.bias


def scaled_case(fused):
    def overflow_in_one_shard(run):
        class Module(Lit):
            def on_after_backward(self):
                if self.global_step == 1:
                    self.blocks[1].up.weight.grad[0, 0] = torch.inf

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), eps=1e-3, fused=fused)

        scaler = torch.amp.GradScaler(devices.TYPE, init_scale=256)
        run.fit(Module(), plugins=MixedPrecision("16-mixed", devices.TYPE, scaler), **{} if fused else CLIPPED)
        assert see(scaler.get_scale()) == 128

    case(overflow_in_one_shard, variant="fused" if fused else "clipped", tolerance=1e-3)


scaled_case(fused=False)
scaled_case(fused=True)


@case
def users_precision_plugin_is_used(run):
    class Halving(Precision):
        def pre_backward(self, tensor, module):
            return super().pre_backward(tensor / 2, module)

        def forward_context(self):
            return torch.autocast(devices.TYPE, torch.bfloat16)

    run.fit(Lit(), plugins=Halving())


@case
def users_precision_plugin_converts_the_module(run):
    class Doubling(Precision):
        def convert_module(self, module):
            return module.double()

    run.fit(Lit(), plugins=Doubling())


# Callbacks and tuning aids


class Normalised(Evaluated):
    def build(self):
        self.blocks.insert(2, nn.BatchNorm1d(6))


@case
def stochastic_weight_averaging(run):
    run.fit(Normalised(), max_epochs=3, callbacks=callbacks.StochasticWeightAveraging(0.05, 1, 1, device=None))


if hasattr(callbacks, "WeightAveraging"):

    @case
    def weight_averaging(run):
        averaging = callbacks.WeightAveraging(multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
        trainer = run.fit(Normalised(), max_epochs=2, callbacks=averaging)
        trainer.save_checkpoint(path := f"averaged-{run.sharded}.ckpt")
        saved = torch.load(path)
        see([dict(saved[key]) for key in ("state_dict", "current_model_state")])


@case(unused=True)
def backbone_finetuning(run):
    class Module(Lit):
        def build(self):
            self.backbone = self.blocks

        def configure_optimizers(self):
            return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], lr=0.1)

        def loss(self, tokens):
            # The same batch everywhere, as DDP does not share the gradients of what was frozen at the start.
            return super().loss(torch.arange(18, device=self.device).view(3, 6))

    run.fit(Module(), max_epochs=2, callbacks=callbacks.BackboneFinetuning(1))


def pruning_case(method, **settings):
    def pruning(run):
        module = Evaluated()
        targets = [(block.up, "weight") for block in module.blocks]
        # One rewind only. It assigns to `.data`, so under DDP later steps also change the weights that it kept.
        rewinds = {"use_lottery_ticket_hypothesis": lambda epoch: epoch == 0}
        pruner = callbacks.ModelPruning(method, targets, amount=0.2, **rewinds, **settings)
        run.fit(module, max_epochs=2, callbacks=pruner)

    case(pruning, variant=method)


pruning_case("l1_unstructured")
pruning_case(
    "ln_structured", pruning_dim=0, pruning_norm=2, use_global_unstructured=False, make_pruning_permanent=False
)


@case(slow=[])
def accumulation_scheduler_and_monitors(run):
    scheduler, monitor = callbacks.GradientAccumulationScheduler({1: 2}), callbacks.LearningRateMonitor()
    stopping = callbacks.EarlyStopping("loss", min_delta=10, patience=1)
    logger = L.pytorch.loggers.CSVLogger("logs")
    see(run.fit(Evaluated(), max_epochs=4, callbacks=[scheduler, monitor, stopping], logger=logger).global_step)


@case
def best_checkpoint_is_tested_and_resumed(run):
    saving = callbacks.ModelCheckpoint(f"best-{run.sharded}", monitor="loss", save_last=True)
    trainer = run.fit(module := Evaluated(), max_epochs=2, callbacks=saving, enable_checkpointing=True)
    see(trainer.test(module, batches(1), ckpt_path="best", verbose=False))
    see(dict(Evaluated.load_from_checkpoint(saving.best_model_path).state_dict()))
    run.trainer(max_epochs=3).fit(module := Evaluated(), batches(), batches(1), ckpt_path=saving.last_model_path)
    see(dict(module.state_dict()))


@case(tolerance=1e-4)
def learning_rate_finder(run):
    class Module(Lit):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)

    module, trainer = Module(), run.trainer()
    found = Tuner(trainer).lr_find(module, batches(), min_lr=1e-3, max_lr=0.3, num_training=4, update_attr=False)
    see(found.results)
    trainer.fit(module, batches())
    see(dict(module.state_dict()))


@case
def learning_rate_finder_as_a_callback(run):
    module = Lit()
    module.lr = 0.1
    run.fit(module, callbacks=callbacks.LearningRateFinder(1e-3, 0.3, 4, update_attr=False))


@case
def profiler_and_fast_dev_run(run):
    run.fit(Evaluated(), profiler="simple", fast_dev_run=2)


@case(slow=[])
class EpochCutShortByAHook(Lit):
    def on_train_batch_start(self, tokens, index):
        return -1 if index == 2 else None

    def training_step(self, tokens, index):
        loss = F.mse_loss(self(tokens), torch.zeros((), device=self.device).expand(3, 6, VOCABULARY))
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return {"loss": loss, "tokens": tokens}


test_like_ddp = suite.as_test()
