"""Published mixture-of-experts models, from load_pretrained through a fit on real ranks to `yafsdp export`."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_yafsdp import YaFSDPStrategy, load_pretrained
from lightning_yafsdp.cli.main import main
from ranks import make_trainer, run_ranks

pytest.importorskip("transformers")

from expert_models import build, publish, reference


class Lit(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def on_fit_start(self):
        self.start = self.weights()

    def weights(self):
        return {name: torch.tensor(value.tolist()) for name, value in self.model.state_dict().items()}

    def training_step(self, batch, batch_idx):
        return self.model(input_ids=batch, labels=batch, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    "name", ["deepseek_v3-fp8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mixtral", "gpt_oss-mxfp4"))]
)
def test_the_ranks_start_from_the_published_weights_and_the_export_loads(name, tmp_path):
    folder = publish(name, tmp_path / "published")

    def train():
        trainer = make_trainer(YaFSDPStrategy(expert_parallel=True))
        with trainer.init_module(empty_init=True):
            module = Lit(build(folder))
        load_pretrained(module.model, folder)
        trainer.fit(module, DataLoader(torch.arange(48).view(6, 8)))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.start, module.weights()

    start, end = run_ranks(train, 3)[0]
    published = reference(folder)
    torch.testing.assert_close(start, published.state_dict(), rtol=0, atol=0)
    assert not any(torch.equal(start[key], end[key]) for key in start if ".experts." in key)

    main(["export", str(tmp_path / "last.ckpt"), str(tmp_path / "out"), "--base", str(folder)])
    torch.testing.assert_close(reference(tmp_path / "out").state_dict(), end, rtol=0, atol=0)
