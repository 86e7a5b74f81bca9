"""The bindings behind `torch.cuda`, which a build without CUDA lacks, made of torch's device-independent ones."""

from types import SimpleNamespace

import _simulated_gpu as native
import torch
import torch._dynamo  # Were it imported later, it would look for more bindings.

_C = torch._C
_CUDA = int(_C._autograd.DeviceType.CUDA)
_operators = torch.library.Library("aten", "IMPL")


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, **_):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def install():
    vars(_C).update(
        _cuda_getDeviceCount=native.device_count,
        _cuda_getDevice=_C._accelerator_getDeviceIndex,
        _cuda_setDevice=_C._accelerator_setDeviceIndex,
        _cuda_getCurrentStream=lambda index: (_C._accelerator_getStream(index).stream_id, index, _CUDA),
        _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
        _cuda_setStream=lambda **identity: _C._accelerator_setStream(Stream(**identity)),
        _cuda_synchronize=lambda: _C._accelerator_synchronizeDevice(_index(None)),
        _cuda_set_sync_debug_mode=lambda mode: native.forbid_host_waits(mode == 2),
        _cuda_memoryStats=_C._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=_C._accelerator_resetPeakStats,
        _cuda_resetAccumulatedMemoryStats=_C._accelerator_resetAccumulatedStats,
        _cuda_emptyCache=_nothing,
        _host_emptyCache=_nothing,
        _cuda_sleep=_nothing,  # Every stream is as late as it can be already.
    )
    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=_C._accelerator_exchangeDevice,
        _maybe_exchange_device=_C._accelerator_maybeExchangeDevice,
        default_generators=tuple(map(native.default_generator, range(native.device_count()))),
        device_count=native.device_count,
        get_device_properties=_properties,
        is_current_stream_capturing=native.is_capturing,
        mem_get_info=lambda device=None: _C._accelerator_getMemoryInfo(_index(device)),
        CUDAGraph=native.Graph,
        Event=Event,
        Stream=Stream,
    )
    torch.distributed.Logger.set_runtime_stats_and_log = _nothing  # DDP times itself with CUDA's own events.
    torch.storage._to = _move_storage
    torch.UntypedStorage.clone = lambda storage: _as_bytes(storage).clone().untyped_storage()
    torch.UntypedStorage.resize_ = _resize_storage
    # Without cuDNN, recurrent modules call these two. Here autograd differentiates them step by step.
    _operators.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    _operators.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
    for library in ("cudnn", "miopen"):
        _operators.impl(f"_use_{library}_ctc_loss", lambda *_: False, "CUDA")
        _operators.impl(f"_use_{library}_ctc_loss.Tensor", lambda *_: False, "CUDA")
    _operators.impl("histc", _histogram, "CUDA")
    _operators.impl("mm.dtype_out", _product_in, "CUDA")


def _nothing(*_):
    pass


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _properties(device=None):
    memory = torch.cuda.mem_get_info(device)[1]
    speed = dict.fromkeys(("multi_processor_count", "memory_clock_rate", "memory_bus_width"), 1)
    return SimpleNamespace(name="simulated GPU", major=9, minor=0, total_memory=memory, **speed)


def _move_storage(storage, device, non_blocking=False):
    if storage.device == device:
        return storage
    return _as_bytes(storage).to(device, non_blocking=non_blocking).untyped_storage()


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _resize_storage(storage, size):
    (native.resize_storage if storage.is_cuda else _C.StorageBase.resize_)(storage, size)
    return storage


def _histogram(values, *bins_and_range):
    """Unlike the CPU's kernel, CUDA's takes integers."""
    counts = values.new_empty(0, dtype=torch.float64)
    return torch.histc(values.double(), *bins_and_range, out=counts).to(values.dtype)


def _product_in(left, right, dtype, *, out):
    """Only CUDA has a product whose result is wider than its factors."""
    assert left.dtype == right.dtype and out.dtype == dtype
    return torch.mm(left.to(dtype), right.to(dtype), out=out)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, output = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    inputs, hiddens = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return candidate + update * (hidden - candidate), candidate


def _biased(gates, bias):
    return gates if bias is None else gates + bias
