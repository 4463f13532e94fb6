import io
import logging
import re
import sys

import lightning.pytorch as pl
import pytest
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_forge.common.console import print_line
from tests.helpers import make_trainer

LOG = logging.getLogger("lightning_forge")


class Speaks(pl.Callback):
    def on_train_batch_end(self, *_):
        print_line("a message")


@pytest.mark.parametrize("bar", ["tqdm", "rich"])
def test_a_line_is_not_glued_onto_the_progress_bar(bar, monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(LOG, "handlers", [handler := logging.StreamHandler(terminal)])
    monkeypatch.setattr(LOG, "propagate", False)
    if bar == "rich":
        pytest.importorskip("rich")
        progress = pl.callbacks.RichProgressBar(console_kwargs={"force_terminal": True, "force_interactive": True})
    else:
        progress = pl.callbacks.TQDMProgressBar()
    make_trainer(progress, Speaks(), enable_progress_bar=True, limit_train_batches=2).fit(BoringModel())
    lines = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", terminal.getvalue()))
    assert [line for line in lines if "a message" in line] == ["a message"] * 2
    assert any("Epoch 0" in line for line in lines)
    assert handler.stream is terminal


@pytest.mark.parametrize("silenced", ["lightning", "lightning.pytorch", "pytorch_lightning", None, "lightning_forge"])
def test_only_our_own_logger_hides_a_line(silenced, monkeypatch, capsys, caplog):
    monkeypatch.setattr(LOG, "propagate", False)
    monkeypatch.setattr(LOG, "handlers", [])
    with caplog.at_level(logging.ERROR, silenced):
        print_line("100% done")
    assert capsys.readouterr().err == ("" if silenced == "lightning_forge" else "100% done\n")
