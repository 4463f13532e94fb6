"""The private names in `common._torch` are still torch's and Lightning's."""

import sys

import lightning.pytorch as pl
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

from lightning_forge.common import _torch
from tests.helpers import make_trainer


def test_the_children_of_wrappers():
    wrappers = (torch.compile(nn.ReLU(), backend="eager"), checkpoint_wrapper(nn.ReLU()))
    children = [name for wrapper in wrappers for name, _ in wrapper.named_children()]
    assert [*children, FSDP_WRAPPED_MODULE] == [_torch.COMPILED_CHILD, _torch.CHECKPOINTED_CHILD, _torch.FSDP_CHILD]


def test_how_a_module_is_called():
    class Caller(nn.Module):
        def forward(self):
            return sys._getframe(1).f_code.co_qualname

    plain, hooked = Caller(), Caller()
    hooked.register_forward_hook(lambda *args: None)
    assert (plain(), hooked()) == _torch.CALLERS_OF_FORWARD[:2]
    plain.compile(backend="eager")
    assert getattr(getattr(plain, _torch.COMPILED_CALL), _torch.ORIGINAL_FUNCTION)
    assert callable(getattr(hooked, _torch.CALL))


def test_attributes():
    owners = {
        pl.LightningModule(): [
            *_torch.RUNNERS,
            _torch.COMPILER_CONTEXT,
            _torch.DEVICE,
            _torch.DTYPE,
            _torch.IS_SCRIPTING,
        ],
        make_trainer(): [_torch.TRAINER_METRICS],
        torch.utils.data.DataLoader([]): [_torch.LOADER_ITERATOR],
        torch: [_torch.CAN_SET_DATA],
    }
    assert [name for owner, names in owners.items() for name in names if not hasattr(owner, name)] == []
    assert nn.modules.module._EXTRA_STATE_KEY_SUFFIX == _torch.EXTRA_STATE


def test_writes_are_counted():
    x = torch.ones(2)
    before = _torch.write_count(x)
    assert _torch.write_count(x.add_(1)) == before + 1


def test_tensors_are_real_without_the_tracers_modes():
    with FakeTensorMode(), torch.device("meta"):
        with _torch.without_modes():
            assert torch.ones(2).sum().numpy() == 2
        assert isinstance(torch.ones(2), FakeTensor)


def test_the_compilers_of_this_machine_are_found():
    assert _torch.cpp_compiler()
    assert not _torch.has_triton() or torch.accelerator.is_available()
