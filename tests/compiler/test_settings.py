"""Settings as people type them."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_forge.compiler import CompileSettings, compile_model, compile_settings
from tests.compiler.models import Block, Counting, miscompiling


def settings(**arguments):
    return CompileSettings.from_arguments(arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "inductr"}, ValueError, "Did you mean 'inductor'.*aot_eager"),
        ({"backend": "no.such.backend"}, ValueError, "cannot be imported"),
        ({"backend": "math.pi"}, TypeError, "must be a function"),
        ({"backend": 3}, TypeError, "a name, an import path or a function"),
        ({"mode": "reduce_overhead"}, ValueError, "Did you mean 'reduce-overhead'.*max-autotune"),
        ({"options": {"epilog_fusion": True}}, ValueError, "Did you mean 'epilogue_fusion'"),
        ({"options": {"epilogue_fusion": "no"}}, TypeError, "type bool"),
        ({"options": ["epilogue_fusion"]}, TypeError, "must be a dict"),
        ({"backend": "eager", "mode": "default", "options": {"a": 1}}, ValueError, "together"),
        ({"fullgraph": "false"}, TypeError, "True or False"),
        ({"dynamic": "auto"}, TypeError, "True or False"),
        ({"regions": []}, ValueError, "is empty"),
        ({"exclude": [Block()]}, TypeError, "names, globs and nn.Module classes"),
        ({"compiler": lambda function: function, "dynamic": True}, TypeError, r"compiler\(function, dynamic=...\)"),
        ({"cache_dir": " "}, ValueError, "empty path"),
        ({"on_unsupported": "warning"}, ValueError, "Did you mean 'warn'"),
        ({"measure": True}, ValueError, "a number of steps"),
        ({"full_graph": True}, TypeError, "Did you mean 'fullgraph'"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_setting_is_refused_with_the_fix(arguments, error, message):
    with pytest.raises(error, match=message):
        settings(**arguments)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"backend": " Inductor", "regions": "AUTO", "options": {}}, {}),
        ({"backend": "tests.compiler.models.miscompiling"}, {"backend": miscompiling}),
        ({"compiler": "torch:compile"}, {"compiler": torch.compile}),
        ({"regions": "head", "exclude": nn.Linear}, {"regions": ("head",), "exclude": (nn.Linear,)}),
        ({"options": {"triton": {"cudagraphs": True}}}, {"options": {"triton.cudagraphs": True}}),
        ({"cache_dir": "~/my cache"}, {"cache_dir": str(Path.home() / "my cache")}),
        ({"cache_dir": "s3://bucket/é"}, {"cache_dir": "s3://bucket/é"}),
    ],
)
def test_spellings(typed, meant):
    assert settings(**typed).changed() == meant


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "enabled": st.booleans(),
            "mode": st.sampled_from(["default", "max-autotune"]),
            "dynamic": st.none() | st.booleans(),
            "options": st.just({"epilogue_fusion": False}),
            "regions": st.sampled_from(["steps", "blocks", "head", ["a.*", nn.Linear]]),
            "exclude": st.lists(st.sampled_from(["head", Block])),
            "check": st.booleans(),
        },
    )
)
def test_settings_survive_being_read_back_and_pickled(arguments):
    made = settings(**arguments)
    assert settings(**made.changed()) == made == pickle.loads(pickle.dumps(made))
    assert made.over(made) == settings().over(made) == made


def test_options_go_on_top_of_a_mode():
    made = settings(mode="reduce-overhead", options={"epilogue_fusion": False})
    assert made.torch_arguments() == {"options": {"triton.cudagraphs": True, "epilogue_fusion": False}}
    assert made.uses_cuda_graphs
    assert not settings(mode="reduce-overhead", options={"triton.cudagraphs": False}).uses_cuda_graphs


def test_another_backends_options_are_not_adopted():
    found = settings(mode="max-autotune", dynamic=True)
    assert settings(backend="eager").over(found).changed() == {"backend": "eager", "dynamic": True}


def test_a_custom_backend_gets_its_options():
    compile_model(Block(), backend=(backend := Counting()), options={"level": 3})(torch.ones(8))
    assert backend.options == {"options": {"level": 3}}


def test_a_compiler_takes_the_place_of_torch_compile():
    calls, backend = [], Counting()

    def compiler(function, **arguments):
        calls.append(arguments)
        return torch.compile(function, backend=backend)

    model = compile_model(Block(), compiler=compiler, dynamic=False)
    assert not calls
    model(torch.ones(8))
    assert (calls, backend.runs) == ([{"dynamic": False}], 1)
    assert compile_settings(model).compiler is compiler


@pytest.mark.parametrize(
    ("config", "changed"),
    [
        ({"train_batch_size": 8}, {"enabled": False}),
        ({"compile": {"backend": "eager"}}, {"enabled": False, "backend": "eager"}),
        ({"compile": {"enabled": True, "kwargs": {"fullgraph": True}}}, {"fullgraph": True}),
        ({"compile": {"enabled": True, "kwargs": {"disable": True}}}, {"enabled": False}),
    ],
)
def test_a_deepspeed_style_config(config, changed):
    Path("config.json").write_text(text := json.dumps(config))
    assert CompileSettings.from_config(config).changed() == changed
    assert CompileSettings.from_config("config.json").changed() == changed
    assert json.dumps(config) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"compile": {"kwargs": {"backend": "eager"}}}', "Set `compile.backend`"),
        ('{"compile": {"enable": true}}', "Did you mean 'enabled'"),
        ('{"compile": true}', "must be a dict"),
        pytest.param("[" * 200_000, "not valid JSON", id="nested"),
        pytest.param(str(list(range(100_000))), r"must be a dict.{,80}$", id="long"),
        ('{"compile": ', "config.json is not valid JSON"),
    ],
)
def test_a_bad_config_is_refused(text, message):
    Path("config.json").write_text(text)
    with pytest.raises((ValueError, TypeError), match=message):
        CompileSettings.from_config("config.json")
