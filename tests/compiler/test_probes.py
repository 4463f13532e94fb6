"""On a torch that is not tested, a correction that has stopped working makes the model run eagerly."""

import pytest
import torch
from torch import nn

from lightning_forge import ForgeWarning, compile_model, is_compiled
from lightning_forge.compiler import _torch, probes
from tests.compiler.models import Classifier, fit_like_eager


@pytest.fixture(params=["9.0.0"])
def untested(request, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(request.param))
    probes.first_failure.cache_clear()
    yield
    probes.first_failure.cache_clear()


@pytest.mark.heavy
@pytest.mark.usefixtures("untested")
def test_a_torch_that_passes_compiles_and_keeps_its_random_state():
    model, state = nn.Linear(2, 2), torch.get_rng_state()
    with torch.inference_mode():
        assert is_compiled(compile_model(model, backend="eager"))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("untested", ["9.0.0", "2.13.0a0+nv"], indirect=True)
def test_a_name_that_no_longer_matches_is_noticed(untested, monkeypatch):
    monkeypatch.setattr(_torch, "is_compiled_node", lambda node: False)
    with pytest.warns(ForgeWarning, match="runs eagerly.*`double_backward`"):
        report, _ = fit_like_eager(Classifier())
    assert report is None


def test_a_tested_torch_runs_no_probe(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.14.9+cu130"))
    monkeypatch.setattr(probes, "first_failure", lambda: pytest.fail("it ran"))
    assert is_compiled(compile_model(nn.Linear(2, 2), backend="eager"))
