"""What NCCL's kernels do: each rank sends its input to all others over local sockets, and computes its own result."""

import contextlib
import functools
import os
import pickle
import socket
import threading
import uuid
from collections import defaultdict
from datetime import timedelta

import _simulated_gpu as native
import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

import simulated_gpu

_OPERATIONS = {
    int(dist.ReduceOp.SUM): torch.add,
    int(dist.ReduceOp.AVG): torch.add,
    int(dist.ReduceOp.PRODUCT): torch.mul,
    int(dist.ReduceOp.MIN): torch.minimum,
    int(dist.ReduceOp.MAX): torch.maximum,
}


def install():
    distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d._NCCL_AVAILABLE = True
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    # Communicators cannot be split here, so a device mesh makes new ones.
    device_mesh.split_group = lambda split_ranks, **_: dist.new_subgroups_by_enumeration(split_ranks)[0]


class ProcessGroupNCCL(native.Backend):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self._timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size, Communicator(store, rank, size, self))

    def _group_start(self):
        """It groups the calls of this thread alone, and torch aborts on another."""

    _group_end = _group_start


class Communicator:
    def __init__(self, store, rank, size, backend):
        self._store, self._rank, self._size, self._backend = store, rank, size, backend
        self._sockets = []
        self._received = defaultdict(dict)  # by the collective's number, then by rank
        self._changed = threading.Condition()
        self._is_closed = False

    def connect(self, device):
        address, gpu = f"\0simulated-nccl-{uuid.uuid4().hex}", (os.environ.get("NCCL_HOSTID"), device)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(self._size)
            self._store.set(str(self._rank), pickle.dumps((address, gpu)))
            addresses, gpus = zip(*(pickle.loads(self._store.get(str(r))) for r in range(self._size)), strict=True)
            for lower in addresses[: self._rank]:
                self._sockets.append(socket.socket(socket.AF_UNIX))
                self._sockets[-1].connect(lower)
            self._sockets += [listener.accept()[0] for _ in addresses[self._rank + 1 :]]
        if len(set(gpus)) < self._size:
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected.")
        for peer in self._sockets:
            threading.Thread(target=self._receive, args=(peer,), name="simulated-nccl", daemon=True).start()

    def close(self):
        with self._changed:
            self._is_closed, self._store = True, None
            self._changed.notify_all()
        for peer in self._sockets:
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)

    @torch.inference_mode()
    def run(self, number, kind, detail, inputs, outputs):
        """On the stream's thread. `detail` is a broadcast's root or a reduction's operation."""
        if kind == "all_to_all":
            return self._all_to_all(number, inputs, outputs)
        own = torch.cat([_in_memory_order(tensor) for tensor in inputs])
        call = f"{kind}({own.numel()} x {own.dtype}, {detail})"
        messages = self._exchange(number, (call, own.view(torch.uint8).numpy()))
        if messages is None:  # An aborted kernel just ends, and the stream goes on with what the outputs held.
            return
        calls, data = zip(*messages, strict=True)
        if len(set(calls)) > 1:  # NCCL would hang, or mix up their bytes.
            simulated_gpu.report(f"order: collective {number} of a communicator differs between ranks: {calls}")
            return
        if own.numel():
            result = self._compute(kind, detail, [torch.from_numpy(each).view(own.dtype) for each in data])
            for output, values in zip(outputs, result.chunk(len(outputs)), strict=True):
                _in_memory_order(output).copy_(values)

    def _all_to_all(self, number, inputs, outputs):
        parts = [_in_memory_order(tensor).view(torch.uint8).numpy() for tensor in inputs]
        messages = self._exchange(number, ("all_to_all", parts))
        for (call, parts), output in zip(messages or (), outputs, strict=False):
            if call != "all_to_all" or parts[self._rank].size != output.nbytes:
                simulated_gpu.report(f"order: collective {number} of a communicator differs between ranks: {call}")
            elif output.numel():
                _in_memory_order(output).copy_(torch.from_numpy(parts[self._rank]).view(output.dtype))

    def _compute(self, kind, detail, values):
        if kind == "broadcast":
            return values[detail]
        if kind == "all_gather":
            return torch.cat(values)
        total = functools.reduce(_OPERATIONS[detail], values)  # It rounds after each rank, as a ring does.
        if detail == int(dist.ReduceOp.AVG):
            total = (total / self._size).to(total.dtype)
        return total.chunk(self._size)[self._rank] if kind == "reduce_scatter" else total

    def _exchange(self, number, message):
        """The messages of all ranks, or None after an abort."""
        for peer in self._sockets:
            with contextlib.suppress(OSError):  # A kernel does not notice that its peer is gone.
                peer.sendall(pickle.dumps((number, self._rank, message)))
        with self._changed:
            messages = self._received[number]
            messages[self._rank] = message
            self._changed.wait_for(lambda: self._is_closed or len(messages) == self._size)
            del self._received[number]
            return None if self._is_closed else [messages[rank] for rank in range(self._size)]

    def _receive(self, peer):
        with peer, peer.makefile("rb") as file, contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            while True:
                number, rank, message = pickle.load(file)
                with self._changed:
                    self._received[number][rank] = message
                    self._changed.notify_all()
                self._backend.begin(number)


def _in_memory_order(tensor):
    return tensor.as_strided((tensor.numel(),), (1,))
