"""Model folders."""

import json
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from lightning_forge import Export, ExportError, ExportReport, ForgeWarning, export_model, load_export, verify_export
from tests.exporter.generation import models
from tests.exporter.models import mlp, rows
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy


def tokenizer(first="once"):
    """Loaded from a folder, whose path must not get into the files."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = ["[PAD]", "[BOS]", "[EOS]", "[UNK]", first, "upon", "a", "time", *(f"w{n}" for n in range(56))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]").save_pretrained("source")
    return transformers.AutoTokenizer.from_pretrained(Path("source").resolve())


class Texts(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.tokenizer = tokenizer()

    def train_dataloader(self):
        return models.text_batches()


def files_in(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }


def run_snippet(folder, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    with monkeypatch.context() as inside:
        inside.chdir(folder)
        exec(code, names := {})
    return names


def test_a_decoders_folder_has_the_data_modules_tokenizer_and_a_snippet_that_runs(monkeypatch):
    module = models.Finetuner(models.decoder("llama", use_cache=False))
    make_trainer(Export("out/", generate=True, preflight=False), max_epochs=1).fit(module, Texts())
    files = files_in("out")
    configs = {f"{name}config.json" for name in ("", "genai_", "generation_", "tokenizer_")}
    assert files.keys() == {"model.onnx", "model.onnx.json", "README.md", "tokenizer.json", *configs}
    assert not any(str(Path.cwd()).encode() in content for content in files.values())
    config = json.loads(files["config.json"])
    assert (config["architectures"], config["use_cache"]) == (["LlamaForCausalLM"], True)
    assert not module.model.config.use_cache
    tokens = run_snippet("out", monkeypatch)["tokens"]
    assert [tokens[4:]] == models.own_tokens(module.model, 20, input_ids=torch.tensor([tokens[:4]]))


def test_a_classifier_keeps_its_labels_and_is_told_of_a_missing_tokenizer_before_it_trains(monkeypatch):
    class Classifier(models.Finetuner):
        def training_step(self, batch):
            assert any("`assets=`" in str(warning.message) for warning in caught)
            return self.model(**batch, labels=batch["input_ids"][:, 0] % 2).loss

    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(**models.SIZES, num_hidden_layers=1, vocab_size=64, id2label={0: "no", 1: "yes"})
    module = Classifier(transformers.BertForSequenceClassification(config))
    with pytest.warns(ForgeWarning, match="holds a tokenizer") as caught:
        make_trainer(Export("out/", preflight=False), max_epochs=1).fit(module, models.text_batches())
    assert json.loads(files_in("out")["config.json"])["id2label"] == {"0": "no", "1": "yes"}
    module.one, module.other = tokenizer(), tokenizer("twice")
    example = {"inputs": next(iter(models.text_batches())), "method": "model"}
    with pytest.raises(ExportError, match="different tokenizers"):
        export_model(module, "out/", **example)
    export_model(module, "out/", **example, assets=[module.other])
    names = run_snippet("out", monkeypatch)
    expected = module.model.eval()(torch.tensor([names["text"].ids])).logits
    torch.testing.assert_close(torch.tensor(names["outputs"][0]), expected)
    assert b"twice" in files_in("out")["tokenizer.json"]


def test_assets_are_published_with_the_model_and_no_file_of_the_user_is_lost(monkeypatch):
    for name in ("labels.txt", "tables/a/b.csv", "out/mine.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    model, x = mlp().eval(), rows()
    report = export_model(model, "out/", x, assets=["labels.txt", Path("tables"), "out/mine.txt"])
    assert (report.path, set(report.side_files)) == ("out/model.onnx", {"README.md", "labels.txt", "tables/a/b.csv"})
    assert ExportReport.load("out/") == report
    assert verify_export(model, "out/", x).passed
    torch.testing.assert_close(load_export(Path("out"))(x), model(x))
    assert run_snippet("out", monkeypatch)["outputs"][0].shape == (4, 3)

    export_model(model, "out/", x, assets="out/labels.txt")
    assert Path("out/labels.txt").read_text() == "labels.txt"
    Path("out/labels.txt").write_text("edited")
    before = files_in("out")
    with pytest.raises(ExportError, match=r"would replace out/labels\.txt"):
        export_model(mlp(), "out/", x, assets="labels.txt")
    assert files_in("out") == before
    export_model(model, "out/", x)
    assert files_in("out").keys() == {"model.onnx", "model.onnx.json", "README.md", "labels.txt", "mine.txt"}


@pytest.mark.parametrize(
    ("assets", "message"), [([], r"would replace out/README\.md"), (["lost.txt"], "does not exist")]
)
def test_what_would_stop_the_folder_is_found_before_training(assets, message):
    Path("out").mkdir()
    Path("out/README.md").write_text("Mine.")
    trainer = make_trainer(Export("out/", assets=assets, preflight=False), max_epochs=1)
    with pytest.raises(ExportError, match=message):
        trainer.fit(models.Finetuner(mlp()), [rows()])
    assert (trainer.global_step, files_in("out")) == (0, {"README.md": b"Mine."})


def test_assets_need_a_folder():
    with pytest.raises(ValueError, match="ends in `/`"):
        Export("model.onnx", assets=["labels.txt"])
    with pytest.raises(ValueError, match="a string that ends in `/`"):
        Export(Path("out/"))
    with pytest.raises(TypeError, match="save_pretrained"):
        Export("out/", assets=[3])
