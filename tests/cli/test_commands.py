import fractions
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_forge import ForgeWarning
from tests.callbacks.export_models import assert_file_matches
from tests.cli import project
from tests.helpers import make_trainer

PROJECT = project.__name__


class LinkingCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.init_args.width", "model.init_args.width")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished LightningCLI run, and the options that name its files."""
    pytest.importorskip("jsonargparse")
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


@pytest.mark.heavy
def test_export_from_a_config_and_verify(run, command):
    (report,) = command("export", *run.files, "--path", "out/model.onnx", "--opset", "18")["reports"]
    assert (report["opset"], report["tolerance"]) == (18, 1e-3)
    assert_file_matches("out/model.onnx", run.net, "input")
    assert command("verify", *run.files, "--path", "out/model.onnx")["passed"]


@pytest.mark.heavy
def test_verify_fails_for_other_weights(run, command):
    assert command("verify", *run.files)["reports"][0]["path"] == str(run.folder / "trained.pt2")
    checkpoint = torch.load(run.files[-1])
    checkpoint["state_dict"]["net.2.weight"] *= 1.05
    torch.save(checkpoint, "other.ckpt")
    result = command("verify", *run.files[:-1], "other.ckpt")
    assert not result["passed"]
    assert result["reports"][0]["failures"]


@pytest.mark.heavy
def test_options_replace_the_settings_of_the_config(run, command):
    options = ["-o", "[a.pt2,b.ts]", "--tolerance=1e-5", "--dynamic=false", "--method=net.0"]
    reports = command("export", *run.files, *options)["reports"]
    assert [(each["path"], each["tolerance"]) for each in reports] == [("a.pt2", 1e-5), ("b.ts", 1e-5)]
    assert reports[0]["outputs"][0]["shape"] == [4, 7]


@pytest.mark.heavy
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
        pytest.param("model: " + "[" * 100_000, "nest", id="deep"),
        pytest.param("#" * (9 << 20), "larger than 8 MiB", id="large"),
        pytest.param(f"model: [{'x, ' * 50_000}]", "must hold names and values", id="long"),
        pytest.param("model: &a [*a]", "names no finished value", id="circular"),
        pytest.param(
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)) + "model: *a40",
            "expands to more than",
            id="aliases",
        ),
    ],
)
def test_a_wrong_config_is_named(plain, command, text, message):
    Path("config.yaml").write_text(text)
    error = command("export", *plain, "-o=m.pt2")["error"]
    assert message in error
    assert len(error) < 600


@pytest.mark.heavy
def test_settings_as_people_type_them(plain, command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("config.yaml").write_text("model: {width: 2}")
    options = ["--dtype=torch.float16", '--dynamic={"x": {0: rows}}', "--swaps={torch.nn.Linear: torch.nn.Linear}"]
    (report,) = command("export", *plain, *options, f"--check_inputs={PROJECT}.example", "-o=~/a b/é.PT2")["reports"]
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


@pytest.mark.heavy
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


def test_a_subclass_of_export_is_followed(plain, command):
    callback = {"class_path": f"{PROJECT}.ExportToParts", "init_args": {"name": "mine"}}
    Path("config.yaml").write_text(yaml.safe_dump({"model": {"width": 2}, "trainer": {"callbacks": [callback]}}))
    (report,) = command("export", *plain)["reports"]
    assert (report["path"], report["tolerance"]) == ("mine.pt2", 3e-3)


def test_verify_takes_the_axes_of_a_file_with_fixed_shapes(plain, command):
    Path("config.yaml").write_text("model: {width: 2}")
    model = project.Plain(2)
    model.load_state_dict(torch.load("weights.pt"))
    torch.export.save(torch.export.export(model, (project.example(),)), "foreign.pt2")
    assert command("verify", "foreign.pt2", *plain, "--dynamic", "false")["passed"]
    assert not command("verify", "foreign.pt2", *plain, "--dynamic.x=[0]")["passed"]


@pytest.mark.heavy
def test_outputs_are_chosen_and_verified(command):
    torch.save((model := project.TwoHeads()).state_dict(), "weights.pt")
    options = [f"--model={PROJECT}.TwoHeads", "--checkpoint=weights.pt", f"--inputs={PROJECT}.example"]
    (report,) = command("export", *options, "--outputs=logits", "--metadata={version: 3}")["reports"]
    assert report["metadata"] == {"checkpoint": "weights.pt", "version": "3"}
    assert_file_matches("model.onnx", lambda x: model(x)["logits"])
    assert command("verify", "model.onnx", *options)["passed"]


def fit_and_save(model):
    trainer = make_trainer()
    trainer.fit(model)
    trainer.save_checkpoint("last.ckpt")
    return [f"--model={PROJECT}.{type(model).__name__}", "--checkpoint=last.ckpt", "-o=m.pt2"]


@pytest.mark.heavy
def test_on_load_checkpoint_runs(command):
    model = project.Rescaled()
    assert command("export", *fit_and_save(model))["passed"]
    assert_file_matches("m.pt2", model.net.eval())


@pytest.mark.heavy
def test_a_checkpoint_of_the_trainable_weights_alone(command):
    torch.save(torch.nn.Linear(6, 8).state_dict(), "pretrained.pt")
    options = fit_and_save(model := project.Adapted("pretrained.pt"))
    with pytest.warns(ForgeWarning, match="lacks net.0.weight.*own code"):
        assert command("export", *options)["passed"]
    assert_file_matches("m.pt2", model.net.eval())


@pytest.mark.heavy
def test_frozen_random_weights_need_the_seed_of_the_run(command):
    torch.manual_seed(7)
    options = fit_and_save(model := project.Adapted())
    assert "net.0.weight, net.0.bias, which the model initializes at random" in command("export", *options)["error"]
    Path("config.yaml").write_text("seed_everything: 7\nmodel: {}")
    with pytest.warns(ForgeWarning, match="seed_everything: 7"):
        assert command("export", *options, "-c=config.yaml")["passed"]
    assert_file_matches("m.pt2", model.net.eval())


def test_missing_trainable_weights_are_refused_without_advice_for_python(command):
    torch.save({"layer.bias": torch.ones(3)}, "part.pt")
    error = command("export", f"--model={PROJECT}.Plain", "--checkpoint=part.pt", "-o=m.pt2")["error"]
    assert "Missing from the file: layer.weight" in error
    assert "strict" not in error
