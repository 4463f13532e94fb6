"""Whatever a model is made of, each training step leaves it as eager does. `-k "[17]"` repeats one seed."""

import pytest

from tests.compiler.random_models import BLOCKS, Recipe, assert_trains_like_eager

# Falling back is allowed. Computing something else is not.
pytestmark = pytest.mark.filterwarnings("ignore::lightning_forge.errors.ForgeWarning")


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(2 * len(BLOCKS)))
def test_with_aot_eager(seed):
    assert_trains_like_eager(Recipe.from_seed(seed), "aot_eager")


@pytest.mark.slow
@pytest.mark.inductor
@pytest.mark.parametrize("seed", range(100, 100 + 15 * len(BLOCKS)))
def test_with_inductor(seed):
    assert_trains_like_eager(Recipe.from_seed(seed), "inductor")
