"""What a run prints."""

import logging
import warnings

import pytest

from lightning_forge import Export, ExportReport, ForgeWarning, TensorSpec
from tests.callbacks.export_models import Classifier, loader
from tests.helpers import make_trainer


class Scaled(Classifier):
    def validation_step(self, batch):
        self.log("val_score", self(batch[0] / 2).mean())

    def predict_step(self, batch):
        return self(batch[0]).softmax(1)


@pytest.mark.heavy
def test_an_export_prints_a_few_lines_and_nothing_twice(caplog):
    trainer = make_trainer(export := Export("m.pt2", validate=True))
    caplog.clear()
    with caplog.at_level(logging.INFO), warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(Scaled(), loader(), loader())
    (said,) = (str(each.message) for each in caught if each.category is ForgeWarning)
    *preflight, result = (each.getMessage() for each in caplog.records if each.name == "lightning_forge")
    file, signature, checks, metric, advice = result.splitlines()
    assert ("`validation_step` computes" in said, len(preflight)) == (True, 2)
    assert (file.startswith("Export: m.pt2"), "[batch, 6]" in signature, "checks" in checks) == (True, True, True)
    assert ("val_score" in metric, "goes on to apply `softmax`" in advice) == (True, True)
    assert "GPU available" not in caplog.text
    assert "the file answered" in str(export.reports[0])
    assert ExportReport.load("m.pt2").summary() == result.removeprefix("Export: ")


def test_a_metric_that_is_not_logged_is_warned_of_once():
    export = Export("m.pt2", validate={"accuracy": 0.1}, preflight=False, on_failure="warn")
    with pytest.warns(ForgeWarning) as caught:
        make_trainer(export, max_epochs=3).fit(Scaled(), loader(), loader())
    assert sum("unless a later validation" in str(each.message) for each in caught) == 1


def test_the_layers_of_a_cache_are_listed_as_one():
    inputs = [TensorSpec(name, "int64", ("batch",)) for name in ("ids", "past.0.key", "past.0.value", "past.1.key")]
    report = ExportReport("m.onnx", True, "cpu", inputs=tuple(inputs), outputs=tuple(inputs[:1]))
    assert report.summary().splitlines()[1] == "  ids int64[batch], past.* (3) -> ids int64[batch]"
