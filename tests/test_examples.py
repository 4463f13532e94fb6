"""The examples, run as their docstrings say. They take a minute or more, or download a model."""

import importlib
import json
import re
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI

from lightning_forge import ExportReport
from tests.helpers import ROOT, run_python

EXAMPLES = ROOT / "examples"


def run(name, *arguments):
    done = run_python(EXAMPLES / f"{name}.py", *arguments, timeout=1800)
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.inductor
def test_digits_reach_95_percent_through_the_exported_file():
    pytest.importorskip("sklearn")
    output = run("digits", "fit", "--config", EXAMPLES / "digits.yaml")
    assert float(re.search(r"Test accuracy of .*digits.onnx: ([\d.]+)%", output)[1]) >= 95
    report = ExportReport.load("outputs/digits.onnx")
    of_model, of_file = report.metrics["val_acc"]
    assert (report.quantization.startswith("int8"), abs(of_model - of_file) <= 0.01) == (True, True)


@pytest.mark.parametrize("name", ["digits", "gpt_sharded"])
@pytest.mark.heavy
def test_print_config_round_trips(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.argv", [name])
    example = importlib.import_module(name)
    classes = (example.Classifier, example.Digits) if name == "digits" else (example.GPT,)

    def printed(config):
        with pytest.raises(SystemExit, match="0"):
            LightningCLI(*classes, args=["fit", "--config", str(config), "--print_config"])
        return capsys.readouterr().out

    Path("printed.yaml").write_text(first := printed(EXAMPLES / f"{name}.yaml"))
    assert all(f"class_path: lightning_forge.{callback}\n" in first for callback in ("MetaInit", "Compile", "Export"))
    assert printed("printed.yaml") == first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "path"),
    [
        ("gpt", [], "gpt.onnx"),
        ("finetune", [], "distilgpt2.onnx"),
        ("gpt_sharded", ["fit", "--config", EXAMPLES / "gpt_sharded.yaml"], "gpt-sharded.onnx"),
    ],
)
def test_the_longer_examples_end_in_a_verified_file(name, arguments, path):
    output = run(name, *arguments)
    assert all(report in output for report in ("MetaInit", "Compile (inductor)", "Export"))
    assert Path("outputs", path).exists()


@pytest.mark.slow
def test_qlora_ends_in_a_quantized_folder_that_answers_without_torch():
    run("qlora")
    report = ExportReport.load("outputs/forge-chat/")
    of_model, of_file = report.metrics["val_loss"]
    assert (report.quantization, abs(of_model - of_file) <= 0.05) == ("int8, blocks", True)
    done = run_python("-X", "importtime", EXAMPLES / "answer.py", "outputs/forge-chat", "When is the forge lit?")
    assert "dawn" in done.stdout
    assert not re.search(r"\| +(torch|lightning_forge)$", done.stderr, re.MULTILINE)
    assert re.search(r"\| +onnxruntime_genai$", done.stderr, re.MULTILINE)


@pytest.mark.slow
def test_lora_on_two_ranks_generates_what_it_learnt():
    assert "Generated: The forge is lit at dawn" in run("lora_sharded")


@pytest.mark.slow
def test_the_command_for_a_gpu_machine_passes_on_the_cpu():
    run_python("-m", "benchmarks.gpu", "--device=cpu", "--minutes=50", "--output=results", timeout=3300)
    parts = json.loads(Path("results/results.json").read_text())["parts"]
    assert parts["training, warm, ours"]["cache hits"]
    assert parts["ratios"]["warm step, ours / whole model"] > 0
