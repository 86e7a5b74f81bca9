"""The device that ranks train on. TEST_DEVICE names it: "cpu", "simulated" or "cuda". Import this before torch."""

import functools
import os
from contextlib import nullcontext
from unittest import mock

import simulated_gpu
from simulated_gpu import build

NAME = os.environ.get("TEST_DEVICE", "cpu")
if NAME not in ("cpu", "simulated", "cuda"):
    raise ValueError(f'TEST_DEVICE={NAME} is unknown. Use "cpu", "simulated" or "cuda".')
TYPE = "cpu" if NAME == "cpu" else "cuda"
ON_GPU, IS_SIMULATED = TYPE == "cuda", NAME == "simulated"
# Why the tests of the simulated GPU are skipped, if they are.
OBSTACLE = build.obstacle() if IS_SIMULATED else None

# A process cannot fork ranks once it has started OpenMP's threads, or CUDA.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
if not ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if IS_SIMULATED and OBSTACLE is None:
    simulated_gpu.install()

import torch  # noqa: E402
from lightning.fabric.strategies import DDPStrategy as FabricsDDP  # noqa: E402
from lightning.pytorch.strategies import DDPStrategy  # noqa: E402

REPORTS = "The simulated GPU reports:"
_own = {}


@functools.cache
def gpu_count():
    return torch.cuda.device_count()


def enter(rank, count):
    """Set up a new rank. Where ranks outnumber GPUs, each poses as a node, so that NCCL lets them share one."""
    os.environ["LOCAL_RANK"] = str(rank)
    if not ON_GPU:
        return
    if count > gpu_count():
        os.environ.update(LOCAL_RANK="0", NODE_RANK=str(rank), NCCL_HOSTID=f"rank{rank}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    _own["gpu"] = rank % gpu_count()
    torch.cuda.set_device(_own["gpu"])
    torch.backends.cudnn.allow_tf32 = False  # Comparisons are tighter than TF32.
    torch.backends.cudnn.deterministic = True
    # Lightning sets DDP up on a side stream that it never joins, so DDP's first step races with its broadcast.
    DDPStrategy._setup_model = mock.patch("torch.cuda.stream", lambda _: nullcontext())(DDPStrategy._setup_model)
    FabricsDDP.setup_module = mock.patch("torch.cuda.stream", lambda _: nullcontext())(FabricsDDP.setup_module)


def placement(count):
    """The Trainer's arguments for `count` ranks."""
    if ON_GPU and count > gpu_count():
        return {"accelerator": TYPE, "devices": [_own["gpu"]], "num_nodes": count}
    return {"accelerator": TYPE, "devices": count}


def check():
    """In a rank: fail if the simulated GPU has seen a fault, or if a GPU's collectives did not go through NCCL."""
    reports = simulated_gpu.take_reports()
    assert not reports, "\n".join([REPORTS, *reports[:10]])
    if ON_GPU and torch.distributed.is_initialized():
        assert torch.distributed.get_backend() == "nccl", "The ranks fell back to another backend than NCCL."
