"""Where the reference runs, and what lack of memory and generated inputs may do to it."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_forge import ExportError, ForgeWarning, export_model
from tests.exporter.models import assert_matches, checking, module_of, rows


def tight(is_too_much):
    def forward(self, x):
        if not (torch.jit.is_tracing() or torch.compiler.is_exporting()) and is_too_much(x):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.net(x)

    return module_of(forward)


def test_checks_that_run_out_of_memory_are_dropped_out_loud():
    with pytest.warns(ForgeWarning, match="ran out of memory") as caught:
        report = export_model(tight(lambda x: len(x) > 4), "m.pt", rows())
    assert any("was not checked on them" in str(each.message) for each in caught)
    assert {str(each.message) for each in caught} <= set(report.notes)
    assert (report.axes, report.tolerance) == ({"x": {0: "batch"}}, 1e-4)


def test_an_example_that_fits_nowhere_is_not_blamed_on_the_inputs():
    with pytest.raises(ExportError, match=r"ran out of memory on cpu.*smaller example"):
        export_model(tight(lambda x: True), "m.pt", rows())


def test_a_reference_that_is_narrower_for_lack_of_memory_is_a_warning():
    with pytest.warns(ForgeWarning, match="compared with the model in bfloat16"):
        export_model(tight(lambda x: x.dtype == torch.float32).bfloat16(), "m.pt", rows())


@pytest.mark.gpu
@pytest.mark.parametrize("most", [0, 1], ids=["the example", "a larger batch"])
def test_a_full_gpu_costs_neither_a_check_nor_the_tolerance(most):
    model = tight(lambda x: x.is_cuda and len(x) > most).cuda()
    with pytest.warns(ForgeWarning, match="reference outputs on the CPU, not on cuda:0.*out of memory"):
        report = export_model(model, "m.pt2", rows(1))
    assert (report.axes, report.tolerance, "batch 4" in report.checks) == ({"x": {0: "batch"}}, 1e-4, True)
    assert_matches("m.pt2", model.cpu(), rows(9))


class DeviceKernels(TorchDispatchMode):
    """Records the operators that are given a GPU tensor."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(isinstance(argument, torch.Tensor) and argument.is_cuda for argument in args):
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "call"),
    [
        ("binary_cross_entropy", lambda x, n: nn.functional.binary_cross_entropy(x.sigmoid(), x * 0 + n / 3)),
        ("masked_scatter", lambda x, n: x.masked_scatter(x * 0 + 3 < n, x[0])),
        ("take", lambda x, n: x.take(n * 7)),
        ("repeat_interleave", lambda x, n: torch.repeat_interleave(3 - n)),
        ("_assert_async", lambda x, n: torch._assert_async(n < 4)),
        ("scatter_add", lambda x, n: x.scatter_add(0, n[None], x)),
        ("index_put", lambda x, n: x.index_put((n,), x[0])),
        ("embedding", lambda x, n: nn.functional.embedding(n, x)),
        ("index", lambda x, n: x[n]),
    ],
)
def test_a_generated_input_never_reaches_a_gpu_kernel_that_would_assert(kernel, call):
    x, valid, invalid = rows().cuda(), torch.tensor([3]).cuda(), torch.tensor([4]).cuda()
    with DeviceKernels() as launched, checking(), pytest.raises((RuntimeError, IndexError)):
        call(x, invalid)
    assert kernel not in launched.names
    with DeviceKernels() as launched, checking():
        call(x, valid)
    assert kernel in launched.names
