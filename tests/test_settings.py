"""Settings as people type them, in YAML and on the command line."""

import inspect
import re
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_forge import Compile, Export, MetaInit
from tests.test_together import Classifier

CALLBACKS = {cls.__name__: cls for cls in (MetaInit, Compile, Export)}
QUIET = ["max_epochs=1", "accelerator=cpu", "enable_progress_bar=false", "enable_checkpointing=false"]


def example():
    return torch.randn(2, 6)


def examples():
    return [example()]


def keep(name, tensor):
    return None


def unswapped(layer):
    return None


# A value for every argument, as it would be typed. It is the default only where another would contradict the rest.
TYPED = {
    "MetaInit": {"init": "fast", "weights": "s3://bucket/a b.ckpt", "strict": "false", "on_tensor": f"{__name__}.keep"},
    "Compile": {
        "enabled": "false",
        "backend": "inductor",
        "mode": "max-autotune",
        "fullgraph": "true",
        "dynamic": "true",
        "options": "{triton.cudagraphs: false}",
        "regions": "[backbone, torch.nn.Linear]",
        "exclude": "head.*",
        "compiler": "torch.compile",
        "cache_dir": "s3://bucket/cache",
        "check": "true",
        "on_unsupported": "warn",
        "measure": "20",
    },
    "Export": {
        "path": "[~/modèle 1.onnx, s3://bucket/model.ts, out/]",
        "assets": "[labels.txt, ~/tables]",
        "optimize": "true",
        "inputs": f"{__name__}.example",
        "method": "forward",
        "submodules": "null",
        "weights": "best",
        "dynamic": "{x: {0: batch}}",
        "dtype": "fp16",
        "opset": "20",
        "swaps": f"{{torch.nn.Tanh: {__name__}.unswapped}}",
        "tolerance": "1e-3",
        "device": "cpu",
        "preflight": "false",
        "on_failure": "warn",
        "script": "head",
        "check_inputs": f"{__name__}.examples",
        "outputs": "{output: scores}",
        "metadata": "{owner: vision, run: '7'}",
        "format": "null",
        "quantize": "null",
        "generate": "false",
        "validate": "{val_acc: 0.01}",
    },
}


@pytest.fixture(autouse=True)
def no_arguments_from_pytest(monkeypatch):
    monkeypatch.setattr("sys.argv", ["script"])


def as_flags(name, arguments):
    flags = [f"--trainer.callbacks.{key}={value}" for key, value in arguments.items()]
    return [f"--trainer.callbacks+=lightning_forge.{name}", *flags]


def as_file(name, arguments):
    lines = "".join(f"        {key}: {value}\n" for key, value in arguments.items())
    text = f"trainer:\n  callbacks:\n    - class_path: lightning_forge.{name}\n      init_args:\n{lines}"
    Path("typed.yaml").write_text(text, encoding="utf-8")
    return ["--config=typed.yaml"]


def parsed(name, given):
    """The callback's settings, without what differs between any two instances."""
    cli = LightningCLI(Classifier, run=False, seed_everything_default=0, args=["--trainer.logger=false", *given])
    (callback,) = (each for each in cli.trainer.callbacks if isinstance(each, CALLBACKS[name]))
    return settings_of(callback)


def settings_of(callback):
    return {key: value for key, value in vars(callback).items() if key != "_address"}


def printed(capsys, *given):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        LightningCLI(Classifier, run=False, args=list(given))
    return capsys.readouterr().out


@pytest.mark.parametrize("name", CALLBACKS)
def test_every_argument_works_from_both_and_survives_print_config(name, capsys):
    assert TYPED[name].keys() == inspect.signature(CALLBACKS[name].__init__).parameters.keys() - {"self"}
    in_python = {key: yaml.safe_load(value) for key, value in TYPED[name].items()}
    expected = settings_of(CALLBACKS[name](**in_python))
    for given in (as_flags(name, TYPED[name]), as_file(name, TYPED[name])):
        assert parsed(name, given) == expected
        Path("printed.yaml").write_text(first := printed(capsys, *given, "--print_config"), encoding="utf-8")
        assert parsed(name, ["--config=printed.yaml"]) == expected
        assert printed(capsys, "--config=printed.yaml", "--print_config") == first


@pytest.mark.parametrize("name", CALLBACKS)
def test_every_argument_is_explained_in_help(name, capsys):
    text = " ".join(printed(capsys, f"--trainer.callbacks.help=lightning_forge.{name}").split())
    for argument in TYPED[name]:
        explanation = re.search(rf"^ +{argument}: (\w+ \w+|.{{5}})", CALLBACKS[name].__doc__, re.MULTILINE)[1]
        assert re.search(rf"--trainer\.callbacks\.(init_args\.)?{argument}\b", text)
        assert explanation in text


@pytest.mark.parametrize(
    ("name", "argument", "spellings"),
    [
        ("Export", "dtype", ["float16", "fp16", "torch.float16", "FP16"]),
        ("Export", "tolerance", ["0.001", "1e-3", "1.0e-3", "1E-3"]),
        ("Export", "path", ["a.onnx", "[a.onnx]"]),
        ("Export", "submodules", ["head", "[head]"]),
        ("Export", "outputs", ["logits", "[logits]", "{logits: logits}"]),
        ("Export", "quantize", ["int8", "INT8"]),
        ("Export", "generate", ["true", "True"]),
        ("Export", "validate", ["true", "{}"]),
        ("Compile", "regions", ["head", "[head]"]),
        ("Compile", "exclude", ["torch.nn.Tanh", "[torch.nn.Tanh]"]),
    ],
)
@pytest.mark.heavy
def test_spellings_of_one_value(name, argument, spellings):
    first, *others = (parsed(name, way(name, {argument: each})) for each in spellings for way in (as_flags, as_file))
    assert first != settings_of(CALLBACKS[name]())
    assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("name", "argument", "typo", "meant"),
    [
        ("MetaInit", "init", "fsat", "fast"),
        ("Compile", "backend", "inducter", "inductor"),
        ("Compile", "mode", "max_autotun", "max-autotune"),
        ("Compile", "on_unsupported", "warning", "warn"),
        ("Export", "dtype", "flaot16", "float16"),
        ("Export", "weights", "bset", "best"),
        ("Export", "on_failure", "eror", "error"),
        ("Export", "device", "cdua", "cuda"),
        ("Export", "path", "model.onxx", ".onnx"),
    ],
)
def test_a_typo_names_the_nearest_value(name, argument, typo, meant):
    with pytest.raises(ValueError, match=rf"Did you mean .{re.escape(meant)}"):
        parsed(name, as_file(name, {argument: typo}))


@pytest.mark.heavy
def test_awkward_paths_and_the_saved_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = "~/not yet/größe 模型"
    files = [f"{folder}/a model.PT2", "memory://bucket/run/model.pt2"]
    given = [
        *(f"--trainer.{setting}" for setting in QUIET),
        *as_flags("MetaInit", {}),
        *as_flags("Compile", {"backend": "eager"}),
        *as_flags("Export", {"path": f"[{', '.join(files)}]", "tolerance": "1e-3"}),
    ]
    for arguments in (given, ["--config=lightning_logs/version_0/config.yaml"]):
        LightningCLI(Classifier, seed_everything_default=0, args=["fit", *arguments])
        for filesystem, path in map(fsspec.url_to_fs, files):
            assert filesystem.size(path)
            filesystem.rm(path)
