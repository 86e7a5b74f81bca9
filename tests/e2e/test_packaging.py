"""Install the package outside the checkout, beside nothing but what it declares that it needs."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, text=True, capture_output=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed(requirements, extras=(), found=None):
    """The installed distributions that these requirements lead to."""
    found = {} if found is None else found
    for requirement in map(Requirement, requirements):
        marker, key = requirement.marker, (requirement.name.lower(), *sorted(requirement.extras))
        if key not in found and (not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))):
            found[key] = metadata.distribution(requirement.name)
            needed(found[key].requires or (), requirement.extras, found)
    return found.values()


def make_environment(folder):
    """A virtual environment with links to the dependencies, which spares their download. Returns site-packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for distribution in needed(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return packages


def install(folder, what):
    packages = make_environment(folder)
    run(*PIP, "--python", folder / "bin/python", "install", *OFFLINE, "--no-compile", what, cwd=folder)
    return packages


def files_of(packages):
    files = (packages / "lightning_yafsdp").rglob("*")
    return {f.relative_to(packages): f.read_bytes() for f in files if f.is_file() and f.suffix != ".pyc"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building leaves files in the source tree."""
    folder = tmp_path_factory.mktemp("source")
    for file in [ROOT / "pyproject.toml", ROOT / "LICENSE", ROOT / "NOTICE", *ROOT.glob("README*")]:
        shutil.copy(file, folder)
    shutil.copytree(ROOT / "lightning_yafsdp", folder / "lightning_yafsdp", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copytree(ROOT / "docs", folder / "docs")
    return folder


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, shutil.copytree(source, folder / "source"), cwd=folder)
    return folder / "env", install(folder / "env", next(folder.glob("*.whl")))


def test_the_wheel_has_all_files_and_the_licence(source, from_wheel):
    _, packages = from_wheel
    pages = {Path("lightning_yafsdp/docs", page.name): page.read_bytes() for page in (source / "docs").iterdir()}
    assert files_of(packages) == files_of(source) | pages and Path("lightning_yafsdp/py.typed") in files_of(packages)
    (licences,) = packages.glob("lightning_yafsdp-*.dist-info/licenses")
    assert "Apache License" in (licences / "LICENSE").read_text()
    assert "Yandex" in (licences / "NOTICE").read_text() and "independent" in (licences / "NOTICE").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_the_same(source, from_wheel, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    shutil.copy(ROOT / ".gitignore", repository)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Add all"]):
        run("git", *arguments, cwd=repository)
    assert files_of(install(tmp_path / "env", f"git+{repository.as_uri()}")) == files_of(from_wheel[1])
    assert (tmp_path / "env/bin/yafsdp").exists()


TRAIN = """
import sys
from importlib.util import find_spec

import lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel

import lightning_yafsdp

assert lightning_yafsdp.__file__.startswith(sys.prefix), lightning_yafsdp.__file__
assert not any(map(find_spec, ["transformers", "peft", "safetensors", "jsonargparse", "matplotlib", "s3fs"]))
strategy = lightning_yafsdp.YaFSDPStrategy(start_method="fork")
saving = L.pytorch.callbacks.ModelCheckpoint(".", "trained")
L.Trainer(accelerator="cpu", devices=2, strategy=strategy, limit_train_batches=3, max_epochs=1, callbacks=[saving]).fit(
    BoringModel()
)
"""

FABRIC = """
import lightning as L
import torch

import lightning_yafsdp

fabric = L.Fabric(accelerator="cpu", devices=2, strategy="yafsdp")
fabric.launch()
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
for _ in range(3):
    fabric.backward(model(torch.ones(4)).sum())
    optimizer.step()
fabric.save("fabric.ckpt", {"model": model, "optimizer": optimizer})
"""

MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))
"""


@pytest.mark.slow
def test_it_trains_exports_and_plans_without_any_extra(from_wheel, tmp_path):
    programs = from_wheel[0] / "bin"
    run(programs / "python", "-c", TRAIN, cwd=tmp_path)
    saved = torch.load(tmp_path / "trained.ckpt")
    assert saved["global_step"] == 3

    (tmp_path / "loop.py").write_text(FABRIC)
    run(programs / "python", "loop.py", cwd=tmp_path)
    assert torch.load(tmp_path / "fabric.ckpt")["optimizer"]["state"][0]["step"] == 3

    run(programs / "yafsdp", "export", "trained.ckpt", "exported", cwd=tmp_path)
    exported = (tmp_path / "exported/model.safetensors").read_bytes()
    assert all(tensor.numpy().tobytes() in exported for tensor in saved["state_dict"].values())

    (tmp_path / "model.py").write_text(MODEL)
    size = ["--ranks", "4", "--tokens", "16", "--memory", "1GiB"]
    plan = json.loads(run(programs / "yafsdp", "plan", "model.py:build", *size, "--json", cwd=tmp_path))
    assert plan["parameters"] == 50 * 8 + (8 * 8 + 8) + (8 * 50 + 50) and plan["ranks"] == 4


@pytest.mark.slow
def test_errors_name_a_page_that_was_installed(from_wheel, tmp_path):
    code = "from lightning_yafsdp.comm.errors import SEE_DOCS; print(SEE_DOCS)"
    page = Path(run(from_wheel[0] / "bin/python", "-c", code, cwd=tmp_path).strip().removeprefix("See ")[:-1])
    assert page.is_relative_to(from_wheel[1]) and page.read_text() == (ROOT / "docs/troubleshooting.md").read_text()
