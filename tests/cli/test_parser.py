import dataclasses
import shlex

import pytest

import lightning_forge
from lightning_forge.cli import main, parser
from lightning_forge.exporter import ExportSettings
from tests.helpers import run_python


@pytest.mark.parametrize(
    ("line", "sentence"),
    [
        ("export --chekpoint last.ckpt", "There is no option --chekpoint. Did you mean '--checkpoint'?"),
        ("export --ckpt_path last.ckpt", "There is no option --ckpt_path."),
        ("verify --opset 18", "There is no option --opset."),
        ("export --checkpoint", "argument --checkpoint: expected one argument"),
        ("export '--dynamic={x: [0}'", "is not a list or a dict in YAML or JSON"),
        (f"export --outputs={'[' * 9999}{']' * 9999}", "nest"),
        ("exprot", "There is no command 'exprot'. Did you mean 'export'?"),
        ("", "Name a command."),
    ],
    ids=lambda text: text[:20],
)
def test_wrong_usage_gets_one_line(capsys, line, sentence):
    with pytest.raises(SystemExit, match="2"):
        main(shlex.split(line))
    (answer,) = capsys.readouterr().err.splitlines()
    assert sentence in answer


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--check_inputs m.f", {"check_inputs": "m.f"}),
        ("--validate run", {"validate": True, "locations": ["run"]}),
        ("-o [a.onnx,b.pt2] --tolerance 1e-3", {"path": ["a.onnx", "b.pt2"], "tolerance": "1e-3"}),
        ("-o [1]run/a.onnx --method=null", {"path": "[1]run/a.onnx", "method": None}),
        ("--dynamic.x=[0] --dynamic.y [0,1] run", {"dynamic": {"x": [0], "y": [0, 1]}, "locations": ["run"]}),
        ("--generate run", {"generate": True, "locations": ["run"]}),
        ("--generate false", {"generate": False}),
    ],
)
def test_values_as_people_type_them(line, expected):
    options = parser.parse(["export", *line.split()])[1]
    assert {name: options[name] for name in expected} == expected


def test_every_export_setting_is_an_option():
    settings = {field.name for field in dataclasses.fields(ExportSettings)}
    assert parser._SETTINGS.keys() == settings - {"weights"} | {"inputs", "validate"}


@pytest.mark.parametrize("command", ["export", "verify", "doctor"])
def test_the_examples_in_the_help_parse(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text, examples = capsys.readouterr().out.split("examples:\n")
    assert ("The ONNX opset to write." in text) == (command == "export")
    assert {parser.parse(line.split()[1:])[0] for line in examples.splitlines()} == {command}


@pytest.mark.parametrize("arguments", [["--help"], ["export", "--help"], ["--version"]])
def test_help_does_not_wait_for_torch(arguments):
    done = run_python("-X", "importtime", "-m", "lightning_forge", *arguments)
    assert "lightning_forge.cli.parser" in done.stderr
    assert "torch" not in done.stderr
    assert "examples:" in done.stdout or done.stdout.strip() == lightning_forge.__version__
