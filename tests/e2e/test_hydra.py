"""A user's own Hydra app: the stored strategy config, one output folder, and sweeps."""

import inspect
import json
import sys
from dataclasses import fields

import lightning as L
import pytest
from hydra import compose, initialize_config_dir
from hydra.errors import ConfigCompositionException, InstantiationException
from hydra.utils import instantiate

from lightning_yafsdp import YaFSDPStrategy
from lightning_yafsdp.options import Options
from lightning_yafsdp.trainer.launcher import Launcher
from ranks import free_port, run_command

APP = """
import json, os
from pathlib import Path

import hydra, lightning as L, torch
from hydra.core.hydra_config import HydraConfig

import lightning_yafsdp


class Module(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config, self.net = config, torch.nn.Linear(2, 2)

    def training_step(self, batch):
        if self.config.case == f"fails on rank {self.global_rank}":
            raise ArithmeticError(self.config.case)
        return self.net(batch).sum()

    def validation_step(self, batch):
        job = HydraConfig.get()
        seen = dict(self.config, strategy=None, cwd=os.getcwd(), name=job.job.name, ranks=self.trainer.world_size)
        seen["peers"] = self.all_gather(torch.tensor(len(self.config.case))).flatten().tolist()
        Path(job.runtime.output_dir, f"rank{self.global_rank}.json").write_text(json.dumps(seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def build_trainer(config):
    return L.Trainer(
        accelerator="cpu",
        devices=1 if config.case == "alone" else 2,
        strategy=hydra.utils.instantiate(config.strategy),
        max_epochs=1,
        barebones=True,
    )


@hydra.main(config_path="conf", config_name="absent", version_base="1.3")
def main(config):
    module = Module(config)
    build_trainer(config).fit(module, torch.utils.data.DataLoader(torch.ones(2, 2)))
    build_trainer(config).validate(module, torch.utils.data.DataLoader(torch.ones(2, 2)))


main()
"""

CONFIG = """
defaults: [_self_, strategy: yafsdp]
case: plain
echo: nothing
folder: ${hydra:runtime.output_dir}
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "mine.yaml").write_text(CONFIG)
    (tmp_path / "app.py").write_text(APP)
    return tmp_path


def run(app, *arguments, **environment):
    return run_command([sys.executable, *arguments, "strategy.timeout=200"], app, **environment)


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def compose_app(app, *overrides):
    with initialize_config_dir(str(app / "conf"), version_base="1.3"):
        return compose("mine", list(overrides))


@pytest.mark.slow
def test_ranks_share_a_timestamped_folder(app):
    folder = "hydra.run.dir='my runs, old/a=b ${now:%H-%M-%S-%f}'"
    done = run(app, "app.py", "--config-name", "mine", folder, "hydra.job.chdir=true", "echo=${case}")
    assert done.returncode == 0, done.stderr

    (output,) = (app / "my runs, old").iterdir()
    first, second = reports(output)
    assert first == second
    assert (first["folder"], first["cwd"], first["name"], first["echo"]) == (str(output), str(output), "app", "plain")
    assert {path.name for path in output.glob("*.log")} == {"app.log", "app_rank1.log"}
    assert "hydra.run.dir" not in (output / ".hydra" / "overrides.yaml").read_text()


@pytest.mark.slow
def test_each_job_of_a_sweep_has_its_own_ranks_and_survives_a_failed_one(app):
    # The failed job goes on listening on the port that the user fixed.
    port = str(free_port())
    cases = "case=first,'fails on rank 0',alone,'the last, with a comma'"
    done = run(app, "-m", "app", "-m", "-cn", "mine", cases, "echo=${hydra:job.num}", MASTER_PORT=port)
    assert done.returncode == 1
    assert "ArithmeticError: fails on rank 0" in done.stderr

    (sweep,) = app.glob("multirun/*/*")
    assert not (app / "outputs").exists()
    assert reports(sweep / "1") == []
    for number, case, ranks in [(0, "first", 2), (2, "alone", 1), (3, "the last, with a comma", 2)]:
        folder = sweep / str(number)
        expected = {"case": case, "echo": number, "folder": str(folder), "ranks": ranks, "peers": [len(case)] * ranks}
        assert [{key: seen[key] for key in expected} for seen in reports(folder)] == [expected] * ranks, done.stderr


def test_the_strategy_installs_the_launcher():
    assert isinstance(L.Trainer(accelerator="cpu", devices=2, strategy="yafsdp").strategy.launcher, Launcher)


def test_the_stored_config_has_every_option_with_its_default(app):
    stored = dict(compose_app(app).strategy)
    assert stored.pop("_target_") == "lightning_yafsdp.YaFSDPStrategy"
    defaults = {name: option.default for name, option in inspect.signature(YaFSDPStrategy).parameters.items()}
    assert stored == {option.name: defaults[option.name] for option in fields(Options)}
    assert {"layers", "zero_stage", "activation_checkpointing", "timeout"} <= set(stored)


def test_the_stored_config_goes_inside_a_trainers(app):
    config = compose_app(
        app, "+strategy@trainer.strategy=yafsdp", "+trainer={_target_: lightning.Trainer, accelerator: cpu}"
    )
    assert isinstance(instantiate(config.trainer).strategy, YaFSDPStrategy)


def test_a_wrong_option_is_named(app):
    with pytest.raises(ConfigCompositionException, match=r"strategy\.zero_stge"):
        compose_app(app, "strategy.zero_stge=2")
    with pytest.raises(InstantiationException, match="zero_stage"):
        instantiate(compose_app(app, "strategy.zero_stage=5").strategy)


@pytest.mark.slow
def test_the_package_imports_without_hydra():
    code = (
        "import sys, lightning; sys.modules.update(hydra=None, omegaconf=None); "
        "import lightning_yafsdp; print(lightning.Trainer(strategy='yafsdp', accelerator='cpu').strategy)"
    )
    done = run_command([sys.executable, "-c", code])
    assert "YaFSDPStrategy" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("content", "override"),
    [("strategy: ddp", "strategy=yafsdp"), ("strategy: ddp", "++strategy=yafsdp"), ("other: 1", "+strategy=fsdp")],
)
def test_an_app_may_have_a_plain_value_called_strategy(tmp_path, content, override):
    (tmp_path / "plain.yaml").write_text(content)
    (tmp_path / "grouped.yaml").write_text(CONFIG)
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose("plain", [override]).strategy == override.partition("=")[2]
        assert compose("grouped", ["strategy=yafsdp"]).strategy.zero_stage == 3
        assert compose("plain", ["++strategy=null"]).strategy is None
        with pytest.raises(ConfigCompositionException, match="'typo'"):
            compose("plain", [override, "typo=1"])
        with pytest.raises(ConfigCompositionException, match="strategy/yafsdq"):
            compose("grouped", ["strategy=yafsdq"])


UNAWARE_APP = """
import hydra, lightning as L, torch
from lightning.pytorch.demos.boring_classes import BoringModel


@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(config):
    trainer = hydra.utils.instantiate(config.trainer)
    trainer.fit(BoringModel())
    trainer.print("trained with", type(trainer.strategy).__name__, trainer.world_size)


main()
"""


@pytest.mark.slow
def test_an_app_that_never_imports_the_package(tmp_path):
    trainer = {"_target_": "lightning.Trainer", "accelerator": "cpu", "devices": 2, "max_steps": 2, "logger": False}
    (tmp_path / "app.yaml").write_text(json.dumps({"trainer": trainer}))
    (tmp_path / "app.py").write_text(UNAWARE_APP)
    overrides = "+trainer.strategy._target_=lightning_yafsdp.YaFSDPStrategy", "+trainer.strategy.timeout=5m"
    done = run_command([sys.executable, "app.py", *overrides], tmp_path)
    assert done.returncode == 0 and "trained with YaFSDPStrategy 2" in done.stdout, done.stderr
