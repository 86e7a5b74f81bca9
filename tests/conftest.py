import os
from importlib.util import find_spec

import devices  # isort: skip (it prepares the process for the import of torch)
import pytest
import torch

import race_checker
import ranks

os.environ["HF_HUB_OFFLINE"] = "1"  # On some CPUs, importing bitsandbytes would ask the Hub for a kernel.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# By default each of cuBLAS's workspaces is larger than the models whose memory the tests measure.
os.environ.update(CUBLAS_WORKSPACE_CONFIG=":16:8", CUBLASLT_WORKSPACE_SIZE="128")
if not devices.ON_GPU:
    ranks.AROUND_EVERY_RANK.append(race_checker.checking)

# A test runs on the devices that its closest marker stands for. Without one it runs on the CPU.
DEVICES_OF = {
    "cpu": {"cpu"},
    "gpu": {"simulated", "cuda"},
    "simulated_gpu": {"simulated"},
    "any_device": {"cpu", "simulated", "cuda"},
}

# A GPU machine often comes with torch and Lightning, and without Hydra, which only these files need.
if devices.ON_GPU and find_spec("hydra") is None:
    collect_ignore = [f"e2e/test_{name}.py" for name in ("configs", "examples", "hydra")]
    collect_ignore += ["checkpoint/test_export.py", "unit/test_options.py"]


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out the slow and exhaustive tests")


def pytest_sessionstart():
    if devices.NAME == "cuda" and not devices.gpu_count():
        pytest.exit("TEST_DEVICE=cuda, but torch sees no GPU.", returncode=1)
    if not devices.ON_GPU:
        # Autograd counts devices at its first use, and a process that has found one cannot fork ranks. In a CUDA
        # build of torch, fake tensors make it find one.
        torch.ones((), requires_grad=True).backward()


def pytest_report_header():
    return f"device: {devices.NAME}"


def pytest_collection_modifyitems(config, items):
    def runs_here(item):
        marker = next((marker.name for marker in item.iter_markers() if marker.name in DEVICES_OF), "cpu")
        is_slow = any(devices.NAME in (slow.args or [devices.NAME]) for slow in item.iter_markers("slow"))
        return devices.NAME in DEVICES_OF[marker] and not (is_slow and config.getoption("fast"))

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = sorted(filter(runs_here, items), key=lambda item: item.get_closest_marker("first") is None)
    for item in items if devices.OBSTACLE else ():
        item.add_marker(pytest.mark.skip(f"There is no simulated GPU: {devices.OBSTACLE}."))


@pytest.fixture(autouse=True)
def only_ranks_use_the_gpu():
    """Once this process has started CUDA, it cannot fork the ranks of any later test."""
    yield
    if devices.ON_GPU:
        has_started = torch.cuda.max_memory_allocated() > 0 if devices.IS_SIMULATED else torch.cuda.is_initialized()
        assert not has_started, "The GPU was used outside the ranks. Is a `map_location` missing?"
