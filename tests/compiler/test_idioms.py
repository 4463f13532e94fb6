"""Each idiom trains as in eager: in a step, in a compiled step, and inside a network."""

import pytest

from tests.compiler.idioms import IDIOMS
from tests.compiler.random_models import Recipe, Residual, assert_trains_like_eager

# Falling back is allowed. Computing something else is not.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::lightning_forge.errors.ForgeWarning")]
BACKENDS = ["aot_eager", pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("place", ["step", "compiled step", "network"])
@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom(name, place, backend):
    where = {"in_network" if place == "network" else "in_step": (name,)}
    recipe = Recipe(Residual, depth=0, regions="steps" if place == "compiled step" else "auto", **where)
    assert_trains_like_eager(recipe, backend=backend)
