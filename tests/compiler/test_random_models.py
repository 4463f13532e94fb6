"""Whatever a model is made of, each training step leaves it as eager does. `-k "[17]"` repeats one seed."""

import pytest
import torch

from lightning_forge import Compile
from tests.compiler.random_models import BLOCKS, WIDTH, Dropping, Recipe, Trajectory
from tests.helpers import make_trainer

# Falling back is allowed. Computing something else is not.
pytestmark = pytest.mark.filterwarnings("ignore::lightning_forge.errors.ForgeWarning")


def train(recipe, *callbacks):
    model, trajectory = recipe.build(), Trajectory()
    batches = torch.utils.data.DataLoader(torch.randn(4 * WIDTH, WIDTH), batch_size=WIDTH)
    make_trainer(trajectory, *callbacks).fit(model, batches)
    return trajectory.steps


def assert_trains_like_eager(recipe, **settings):
    callback = Compile(regions=recipe.regions, **settings)
    actual, expected = train(recipe, callback), train(recipe)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, msg=lambda text: f"{recipe}\n{text}")
    assert callback.report.graphs
    assert not [event for event in callback.report.fallbacks if "could not be compiled" in event.reason]
    print(recipe, callback.report, sep="\n")


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(len(BLOCKS)))
def test_with_aot_eager(seed):
    assert_trains_like_eager(Recipe.from_seed(seed), backend="aot_eager")


@pytest.mark.slow
@pytest.mark.inductor
@pytest.mark.parametrize("seed", range(100, 308))
def test_with_inductor(seed):
    recipe = Recipe.from_seed(seed)
    # Scalar kernels build faster, and the tensors are too small for vector instructions anyway.
    assert_trains_like_eager(recipe, options={"fallback_random": recipe.block is Dropping, "cpp.simdlen": 1})
