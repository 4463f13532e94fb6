import pytest

from lightning_forge.common.checkpoints import WeightsError
from lightning_forge.common.checkpoints.keys import find_match


def match_keys(*arguments):
    return find_match(*arguments).file_keys


KEYS = ["embed.weight", "blocks.0.fc.weight", "blocks.1.fc.weight"]


@pytest.mark.parametrize("in_file", ["", "module.", "_orig_mod.", "model._orig_mod.", "module.model."])
@pytest.mark.parametrize("in_model", ["", "net.", "model."])
def test_wrapper_prefixes(in_file, in_model):
    matched = match_keys([in_file + key for key in KEYS], [in_model + key for key in [*KEYS, "head.weight"]])
    assert matched == {in_model + key: in_file + key for key in KEYS}


def test_a_renamed_layer_is_not_a_wrapper():
    assert match_keys(["fc.weight", "fc.bias"], ["head.weight", "head.bias"]) == {}


def test_two_equally_good_readings_are_refused():
    with pytest.raises(WeightsError, match=r"teacher.*student"):
        match_keys(KEYS, [f"{side}.{key}" for side in ("teacher", "student") for key in KEYS])


@pytest.mark.parametrize(
    ("in_file", "in_model"),
    [("encoder.", "decoder."), ("model.encoder.", "net.decoder."), ("teacher.trunk.", "student.trunk.")],
)
def test_one_part_of_a_model_does_not_load_into_another(in_file, in_model):
    assert match_keys([in_file + key for key in KEYS], [in_model + key for key in KEYS]) == {}


def test_a_librarys_own_wrapper_name_is_dropped():
    matched = match_keys([f"bert.{key}" for key in KEYS], [f"encoder.{key}" for key in KEYS], ["bert"])
    assert matched == {f"encoder.{key}": f"bert.{key}" for key in KEYS}
