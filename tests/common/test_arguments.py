import pytest
import torch

from lightning_forge.common import arguments


@pytest.mark.parametrize("spelling", ["float16", "fp16", "FP16", "torch.float16", "half", torch.float16, 16])
def test_one_dtype_has_many_spellings(spelling):
    assert arguments.float_dtype("dtype", spelling) is torch.float16


def test_a_typo_names_the_nearest_value():
    with pytest.raises(ValueError, match=r"`init='exatc'`.*Did you mean 'exact'\?.*'fast'"):
        arguments.choice("init", "exatc", ["exact", "fast"])
    with pytest.raises(ValueError, match="Did you mean 'float16'"):
        arguments.float_dtype("dtype", "flaot16")


def test_numbers_flags_and_lists_as_yaml_gives_them():
    assert arguments.number("tolerance", "1e-3") == 0.001
    assert arguments.as_tuple("head") == ("head",)
    with pytest.raises(ValueError, match="must be a number"):
        arguments.number("tolerance", True)
    with pytest.raises(TypeError, match="True or False"):
        arguments.flag("strict", "false")


def test_import_paths():
    assert arguments.import_object("backend", "torch.nn.Linear") is torch.nn.Linear
    with pytest.raises(ValueError, match=r"`backend='torch.nn.Linaer'` cannot be imported"):
        arguments.import_object("backend", "torch.nn.Linaer")
