"""The Python half of the stand-in: `torch.cuda`, and the few operators that exist only as CUDA kernels."""

import contextlib
import ctypes
import types

import torch
import torch._dynamo  # while CUDA still looks absent, so that it asks torch._C for nothing

DEVICES = 2
OPERATORS = torch.library.Library("aten", "IMPL")


def install(library):
    _replace_functions(library)
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
    for index, generator in enumerate(torch.cuda.default_generators):
        library.hostcuda_adopt(index, ctypes.c_void_p(generator._cdata))
    torch.version.cuda = "13.0"
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # without its warning that there is no cuDNN
    torch.UntypedStorage.clone = _clone_storage
    torch.serialization.register_package(0, lambda storage: None, _restore_storage)
    OPERATORS.impl("native_dropout", _dropout, "CUDA")
    OPERATORS.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    OPERATORS.impl("_thnn_fused_lstm_cell", _lstm_cell, "CUDA")
    OPERATORS.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
    OPERATORS.impl("_thnn_fused_gru_cell", _gru_cell, "CUDA")


def _replace_functions(library):
    def index_of(device):
        return torch.cuda._utils._get_device_index(device, optional=True)

    def exchange_device(index):
        if index < 0:
            return -1
        previous = library.hostcuda_current()
        library.hostcuda_set(index)
        return previous

    def nothing(*args, **kwargs):
        return None

    properties = types.SimpleNamespace(
        name="stand-in", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132
    )
    replacements = {
        "_initialized": True,
        "_lazy_init": nothing,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": lambda index: exchange_device(index),  # Dynamo needs two distinct functions
        "init": nothing,
        "synchronize": lambda device=None: None,
        "empty_cache": nothing,
        "reset_peak_memory_stats": nothing,
        "is_available": lambda: True,
        "device_count": lambda: DEVICES,
        "current_device": lambda: library.hostcuda_current(),
        "set_device": lambda device: library.hostcuda_set(index_of(device)),
        "is_bf16_supported": lambda *args, **kwargs: True,
        "is_current_stream_capturing": lambda: False,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "get_device_name": lambda device=None: properties.name,
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (properties.total_memory, properties.total_memory),
        "memory_allocated": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
        "current_stream": lambda device=None: torch.accelerator.current_stream(index_of(device)),
        "stream": lambda stream: contextlib.nullcontext(),
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        for name in replacements.keys() & vars(module).keys():
            setattr(module, name, replacements[name])


def _copy_storage(storage, device):
    """A CPU build cannot construct a CUDA storage, but it can take one from a tensor."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_bytes.to(device, copy=True).untyped_storage()


def _clone_storage(storage, stock=torch.UntypedStorage.clone):
    return _copy_storage(storage, storage.device) if storage.device.type == "cuda" else stock(storage)


def _restore_storage(storage, location):
    return _copy_storage(storage, location) if location.startswith("cuda") else None


def _dropout(x, p, train):
    """Draws from the device's generator, which the CPU kernel would not."""
    keep = 1.0 if train is False else 1.0 - p
    mask = torch.empty_like(x).bernoulli_(keep)
    return x * mask * (1 / keep if keep else 0.0), mask.bool()


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _with_bias(input_gates, input_bias) + _with_bias(hidden_gates, hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates.detach()


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _with_bias(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _with_bias(hidden_gates, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), input_gates.detach()
