import fractions
import json
import sys
import tomllib
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_forge.cli import doctor, main
from tests.callbacks.export_models import assert_file_matches
from tests.cli import project
from tests.helpers import ROOT, make_trainer, run_python

PROJECT = project.__name__


class LinkingCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.init_args.width", "model.init_args.width")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished LightningCLI run, and the options that name its files."""
    folder = tmp_path_factory.mktemp("run é")
    activation = {"class_path": "torch.nn.LeakyReLU", "init_args": {"negative_slope": 0.3}}
    settings = {"path": str(folder / "trained.pt2"), "tolerance": 1e-3, "preflight": False}
    config = {
        "seed_everything": 0,
        "model": {"class_path": f"{PROJECT}.Model", "init_args": {"activation": activation}},
        "data": {"class_path": f"{PROJECT}.Data", "init_args": {"width": 7}},
        "trainer": {
            "max_epochs": 1,
            "accelerator": "cpu",
            "default_root_dir": str(folder),
            "callbacks": [{"class_path": "lightning_forge.Export", "init_args": settings}],
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["train.py"])
        cli = LinkingCLI(args={"fit": config, "subcommand": "fit"})
    files = ["--config", str(next(folder.rglob("config.yaml"))), "--checkpoint", str(next(folder.rglob("*.ckpt")))]
    return types.SimpleNamespace(folder=folder, files=files, net=cli.model.net.eval())


@pytest.fixture
def command(capsys, monkeypatch):
    """Run a command with `--json`, and return what it printed."""
    monkeypatch.syspath_prepend(".")  # restores `sys.path` afterwards

    def run_command(*arguments):
        capsys.readouterr()
        status = main([*arguments, "--json"])
        result = json.loads(capsys.readouterr().out)
        print(result)  # shown if the test fails
        assert status == (0 if result["passed"] else 1)
        return result

    return run_command


def test_export_from_a_config_and_verify(run, command):
    (report,) = command("export", *run.files, "--path", "out/model.onnx", "--opset", "18")["reports"]
    assert (report["opset"], report["tolerance"]) == (18, 1e-3)
    assert_file_matches("out/model.onnx", run.net, "input")
    assert command("verify", *run.files, "--path", "out/model.onnx")["passed"]


def test_verify_fails_for_other_weights(run, command):
    assert command("verify", *run.files)["reports"][0]["path"] == str(run.folder / "trained.pt2")
    checkpoint = torch.load(run.files[-1])
    checkpoint["state_dict"]["net.2.weight"] *= 1.05
    torch.save(checkpoint, "other.ckpt")
    result = command("verify", *run.files[:-1], "other.ckpt")
    assert not result["passed"]
    assert result["reports"][0]["failures"]


def test_options_replace_the_settings_of_the_config(run, command):
    options = ["-o", "[a.pt2,b.ts]", "--tolerance=1e-5", "--dynamic=false", "--method=net.0"]
    reports = command("export", *run.files, *options)["reports"]
    assert [(each["path"], each["tolerance"]) for each in reports] == [("a.pt2", 1e-5), ("b.ts", 1e-5)]
    assert reports[0]["outputs"][0]["shape"] == [4, 7]


def test_a_class_path_and_a_checkpoint_are_enough(command):
    model, trainer = project.SelfContained(width=5), make_trainer()
    trainer.fit(model)
    trainer.save_checkpoint("memory://last.ckpt")
    assert command("export", "--model", f"{PROJECT}.SelfContained", "--checkpoint=memory://last.ckpt", "-o=m.pt2")[
        "passed"
    ]
    assert_file_matches("m.pt2", model.net.eval())


def test_a_plain_module_from_a_config_without_class_paths(command, tmp_path):
    model = project.Plain(width=2)
    safetensors.torch.save_file(model.state_dict(), "weights.safetensors")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"model": {"width": 2}}))
    options = ["-c", "config.yaml", "--checkpoint", "weights.safetensors", "-o", "m.pt2"]
    assert "--model" in command("export", *options)["error"]
    options += ["--model", f"{PROJECT}.Plain"]
    assert "inputs" in command("export", *options)["error"]
    assert command("export", *options, "--inputs", f"{PROJECT}.example")["passed"]
    assert_file_matches("m.pt2", model)


@pytest.fixture
def plain():
    """Options that export a plain module, which `config.yaml` describes."""
    torch.save(project.Plain(width=2).state_dict(), "weights.pt")
    return ["-c=config.yaml", f"--model={PROJECT}.Plain", "--checkpoint=weights.pt", f"--inputs={PROJECT}.example"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_was_saved_on_windows(plain, command, encoding):
    Path("config.yaml").write_text("# é\nfit:\n  model:\n    width: 2\n    scale: 1e-3\n", encoding, newline="\r\n")
    assert command("export", *plain, "-o=m.pt2")["passed"]
    model = project.Plain(2, 0.001)
    model.load_state_dict(torch.load("weights.pt"))
    assert_file_matches("m.pt2", model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {widht: 2}", "Did you mean 'width'"),
        ("modle: {width: 2}\ntrainer: {}", "Did you mean 'model'"),
        ("model: [2]", "must hold names and values"),
        ("width: 2", "not a LightningCLI config"),
        ("", "not a LightningCLI config"),
        ("model:\n\twidth: 2", "line 2"),
        ("model: {width: 4}", "layer.weight"),
    ],
)
def test_a_wrong_config_is_named(plain, command, text, message):
    Path("config.yaml").write_text(text)
    assert message in command("export", *plain, "-o=m.pt2")["error"]


def test_settings_as_people_type_them(plain, command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("config.yaml").write_text("model: {width: 2}")
    options = ["--dtype=torch.float16", '--dynamic={"x": {0: rows}}', "--swaps={torch.nn.Linear: torch.nn.Linear}"]
    (report,) = command("export", *plain, *options, f"--check-inputs={PROJECT}.example", "-o=~/a b/é.PT2")["reports"]
    assert (report["dtype"], report["axes"], len(report["swaps"])) == ("float16", {"x": {"0": "rows"}}, 1)
    assert command("verify", *plain, "-o", str(tmp_path / "a b/é.PT2"))["passed"]
    assert command("verify", *plain, "-o=~/a b/é.PT2", "--device=cuda")["passed"] == torch.cuda.is_available()


def test_a_hyperparameter_that_cannot_be_read_is_not_replaced_by_its_default(command, tmp_path):
    model = project.Plain()
    saved = {"width": fractions.Fraction(3), "unrelated": fractions.Fraction(1)}
    torch.save({"state_dict": model.state_dict(), "hyper_parameters": saved}, "last.ckpt")
    options = ["--model", f"{PROJECT}.Plain", "--checkpoint=last.ckpt", f"--inputs={PROJECT}.example", "-o=m.pt2"]
    assert "hyperparameter `width`" in command("export", *options)["error"]
    (tmp_path / "config.yaml").write_text("model: {width: 3}")
    assert command("export", *options, "-c", "config.yaml")["passed"]


def test_each_callback_of_the_config_is_followed(run, command, tmp_path):
    config = yaml.safe_load(Path(run.files[1]).read_text())
    arguments = [{"opset": 18}, {"path": "parts.pt2", "submodules": ["net.0", "net.2"]}]
    config["trainer"]["callbacks"] = [{"class_path": "lightning_forge.Export", "init_args": each} for each in arguments]
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/config.yaml").write_text(yaml.safe_dump(config))
    for name in ("export", "verify"):
        result = command(name, *run.files, "--config=logs/config.yaml")
        assert result["passed"]
        assert [each["path"] for each in result["reports"]] == ["logs/model.onnx", "net.0-parts.pt2", "net.2-parts.pt2"]
    (report,) = command("export", *run.files, "--config=logs/config.yaml", "-o=m.ts")["reports"]
    assert (report["path"], report["opset"]) == ("m.ts", None)


def test_verify_fails_for_a_missing_or_damaged_file(run, command, tmp_path):
    assert "There is no file m.onnx" in command("verify", *run.files, "-o=m.onnx")["error"]
    (tmp_path / "m.onnx").write_text("not a model")
    assert not command("verify", *run.files, "-o=m.onnx")["passed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--checkpoint", "missing.ckpt"], "missing.ckpt: it does not exist"),
        (["--checkpoint", "cut.ckpt"], "truncated"),
        (["--config", "missing.yaml"], "Cannot read the config missing.yaml"),
        (["--model", "nowhere.Model"], "cannot be imported"),
        (["--model", f"{PROJECT}.example"], "must name a class"),
        (["--data", "fractions.Fraction"], "derived from LightningDataModule"),
        (["--dtype", "flaot16"], "Did you mean 'float16'"),
        (["--method", "nett"], "Did you mean 'net'"),
    ],
)
def test_a_failure_names_its_cause(run, command, tmp_path, options, message):
    with open(run.files[-1], "rb") as file:
        (tmp_path / "cut.ckpt").write_bytes(file.read()[:900])
    assert message in command("export", *run.files, "-o", "m.pt2", *options)["error"]
    assert not (tmp_path / "m.pt2").exists()


def test_a_mistyped_option_names_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", "--chekpoint", "last.ckpt"])
    assert "Did you mean '--checkpoint'" in capsys.readouterr().err


def test_help_describes_the_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["export", "--help"])
    assert "The ONNX opset to write." in " ".join(capsys.readouterr().out.split())


def test_doctor_reports_what_really_loads(command):
    found = {check["name"]: check["found"] for check in command("doctor")["checks"]}
    assert found["torch"] == torch.__version__
    assert found["ONNX Runtime provider"] == ("CUDA" if torch.cuda.is_available() else "CPU") + "ExecutionProvider"


def test_doctor_fails_with_the_fix_when_there_is_no_compiler():
    done = run_python("-m", "lightning_forge", "doctor", check=False, CXX="no-such-compiler")
    assert done.returncode == 1
    assert "CXX" in done.stdout


def problems(command):
    return {check["name"]: check["problem"] for check in command("doctor")["checks"] if check["problem"]}


def test_doctor_names_broken_and_old_packages(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("lightning.__version__", "2.4.0")
    found = problems(command)
    assert "pip uninstall onnxruntime onnxruntime-gpu" in found["onnxruntime"]
    assert "lightning>=2.6" in found["lightning"]


def test_doctor_notices_both_onnx_runtime_wheels(command, monkeypatch, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"site/{name}-1.0.dist-info").mkdir(parents=True)
        (tmp_path / f"site/{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "both installed" in problems(command)["ONNX Runtime provider"]


def test_doctor_knows_the_oldest_versions_that_the_package_requires():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {f"{name}>={version}" for name, version in doctor.OLDEST.items()} <= set(required)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
@pytest.mark.parametrize(("script", "is_problem"), [("echo Some GPU", True), ("exit 9", False)])
def test_doctor_notices_a_gpu_that_torch_cannot_use(command, monkeypatch, tmp_path, script, is_problem):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert ("GPU" in problems(command)) == is_problem
