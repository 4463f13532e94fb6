"""`outputs=`, and the reports of several files."""

import pytest
import torch

from lightning_forge import ExportError, export_model, verify_export
from tests.exporter.models import every_format, module_of, rows, run_file


def three_outputs():
    return module_of(lambda self, x: {"logits": self.net(x), "hidden": (x * 2, x * 3), "noise": torch.rand(1)})


@every_format
def test_outputs_are_kept_renamed_and_ordered_as_asked(path):
    model, x, outputs = three_outputs(), rows(7), {"hidden": "layer", "logits": "scores"}
    report = export_model(model, path, rows(), outputs=outputs)
    assert [spec.name for spec in report.outputs] == ["layer_0", "layer_1", "scores"]
    torch.testing.assert_close(run_file(path, x), [x * 2, x * 3, model.net(x)])
    assert verify_export(model, path, rows(), outputs=outputs).passed


@pytest.mark.parametrize(
    ("outputs", "error", "message"),
    [
        (["logit"], ExportError, "Did you mean 'logits'.*hidden_0"),
        ([], TypeError, "must be names"),
        ({"logits": "y", "noise": "y"}, ValueError, "one name"),
    ],
)
def test_outputs_that_cannot_be_kept(outputs, error, message):
    with pytest.raises(error, match=message):
        export_model(three_outputs(), "m.pt", rows(), outputs=outputs)
