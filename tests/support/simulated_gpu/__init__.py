"""A simulated GPU: the device type `cuda` and NCCL, in a build of torch that has neither.

Real on it are torch's dispatch to `cuda`, CUDA autocast, autograd's device thread and stream rules, torch.distributed,
DDP and FSDP2. Kernels are the CPU's, so it says nothing about speed. It is as unforgiving as CUDA's rules allow:

- It lags. A queued kernel runs only when something waits for it: the host, a query, a full queue, or another rank's
  collective. Until then memory holds its old bytes.
- It reports two accesses to the same bytes from different streams that no wait orders, whatever the timing.
- The allocator gives freed memory straight back to the stream that allocated it, and fills it with NaN. It counts
  bytes as torch's does, and runs out at a capacity. It does not fragment. Matrix products keep a workspace.
- A `non_blocking` copy of pinned memory is queued like a kernel. Other copies to or from the host wait for the device.
- NCCL takes only device tensors, and needs one order of collectives per communicator. A collective whose peer is dead
  waits for ever. An abort ends it without a result, and then waits for all other kernels of the device.
- A query or a wait on any thread spoils the capture of a CUDA graph.

Sparse and nested tensors, send and receive, SyncBatchNorm, and NCCL's own timeout and network errors are not
simulated. A process uses one device. SIMULATED_GPUS says how many there are, four by default.
"""

import importlib.util
import sys
import traceback
import types

from simulated_gpu import build

_reports = {}  # an ordered set


def install():
    """Call before torch is imported. A process that has run backward on the device can no longer fork ranks."""
    assert "torch" not in sys.modules, "torch looks for CUDA once, when it is imported"
    spec = importlib.util.spec_from_file_location("_simulated_gpu", build.build())
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    from simulated_gpu import nccl, torch_cuda

    torch_cuda.install()
    nccl.install()
    # Without its CUDA kernels, bitsandbytes uses those that it has written in torch's operators.
    sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")


def report(fault):
    """Note a fault that a real GPU would have let pass, with the lines that led to it."""
    frames = [frame for frame in traceback.extract_stack()[:-1] if "/torch/" not in frame.filename]
    lines = "".join(f"\n    {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames[-4:])
    _reports[fault + lines] = None


def take_reports():
    """The faults since the last call."""
    reports = list(_reports)
    _reports.clear()
    return reports


def set_capacity(size):
    """Allocations that would take the device past this many bytes raise `torch.OutOfMemoryError`."""
    sys.modules["_simulated_gpu"].set_capacity(size)


def peek(tensor):
    """A copy of what the device's memory holds at this moment, without waiting for any kernel."""
    return sys.modules["_simulated_gpu"].peek(tensor)
