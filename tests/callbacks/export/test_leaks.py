"""Markers are planted in URLs, folders and data, and looked for in everything that is written or said."""

import functools
import http.server
import importlib.util
import io
import struct
import sys
import threading
import traceback
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_forge import Export, ExportError, ForgeError, ForgeWarning, export_model, materialize, meta_init
from lightning_forge.errors import without_secrets
from tests.exporter.models import mlp, rows
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy

NUMBER, IDENTIFIER = 0.987654328, 987654300
MODEL = """
import torch
from tests.callbacks.export_models import Classifier

class Model(Classifier):
    def forward(self, x, notes, record):
        if x.abs().max() > 20 or x.shape[0] == 1:
            raise ValueError(f"cannot score {notes[0]} from {__file__} with {x[0, 0].item()}")
        return self.net(x)

    def training_step(self, batch):
        return self(*batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=4)
"""


def everything_in(content):
    yield content
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                yield from everything_in(archive.read(name))


def files_with(*markers):
    files = [path for path in Path().rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert files
    return [(file.name, x) for file in files for part in everything_in(file.read_bytes()) for x in markers if x in part]


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Its source lies in a marked folder. The checks on values are left out of the file, as for any assertion."""
    (file := tmp_path / "MARKED_FOLDER" / "marked.py").parent.mkdir()
    file.write_text(MODEL)
    spec = importlib.util.spec_from_file_location("marked", file)
    monkeypatch.setitem(sys.modules, "marked", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module.Model()


def marked_data():
    batches = [(rows(), (f"MARKED_ROW {index}",) * 4, IDENTIFIER + index) for index in range(4)]
    for x, *_ in batches:
        x[:, 0] = NUMBER
    return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


MARKERS = (b"MARKED_FOLDER", b"MARKED_ROW", b"98765", struct.pack("f", NUMBER), struct.pack("i", IDENTIFIER)[1:])


@pytest.mark.filterwarnings("ignore::lightning_forge.ForgeWarning")
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2", "m.pt"])
def test_no_file_holds_a_folder_or_a_row(tmp_path, model, name):
    export = Export(tmp_path / "MARKED_FOLDER" / name, validate=True, preflight=False)
    logger = CSVLogger(tmp_path / "MARKED_FOLDER")
    make_trainer(export, logger=logger, log_every_n_steps=1).fit(model, marked_data(), marked_data())
    assert "ValueError: cannot score ... from ... with at marked.py:8" in str(export.reports[0])
    assert files_with(*MARKERS) == []


def test_nor_does_what_a_failed_export_leaves(tmp_path, model):
    torch.save(rows(), inputs := tmp_path / "MARKED_FOLDER" / "x.pt")
    export = Export(tmp_path / "MARKED_FOLDER" / "m.pt", method="net", inputs=str(inputs), script="no", preflight=False)
    with pytest.raises(ExportError, match="weights are saved in"):
        make_trainer(export).fit(model, marked_data())
    assert files_with(*MARKERS) == []


@pytest.fixture
def signed(tmp_path_factory):
    """Returns a URL with credentials and a query, for a file on a server on loopback."""
    pytest.importorskip("aiohttp")
    torch.save(mlp().state_dict(), (folder := tmp_path_factory.mktemp("served")) / "best.ckpt")
    (folder / "cut.ckpt").write_bytes((folder / "best.ckpt").read_bytes()[:500])

    class Ranged(http.server.SimpleHTTPRequestHandler):
        log_message = staticmethod(lambda *args: None)

        def do_GET(self):
            if "Range" not in self.headers:
                return super().do_GET()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = Path(self.translate_path(self.path)).read_bytes()[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(part))
            self.end_headers()
            self.wfile.write(part)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Ranged, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda name: f"http://me:MARKED_KEY@127.0.0.1:{server.server_port}/{name}?sig=MARKED_KEY/x&a=1"
        server.shutdown()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_file_or_message_holds_a_urls_secrets(signed):
    report = export_model(mlp(), "m.onnx", rows(), weights=signed("best.ckpt"))
    assert report.metadata == {"checkpoint": "best.ckpt"}
    assert files_with(b"MARKED_KEY") == []
    with meta_init():
        deferred = mlp(9)
    for work in (
        lambda: export_model(mlp(), "m.pt", rows(), weights=signed("missing.ckpt")),
        lambda: export_model(mlp(), "m.pt", rows(), weights=signed("cut.ckpt")),
        lambda: export_model(mlp(9), "m.pt", rows(), weights=signed("best.ckpt")),
        lambda: export_model(mlp(), "m.pt", signed("inputs.pt")),
        lambda: export_model(mlp(), signed("m.pt"), rows()),
        lambda: export_model(mlp(), signed("m.pt").partition("?")[0], rows()),
        lambda: materialize(deferred, weights=signed("best.ckpt")),
    ):
        with pytest.raises((ForgeError, ValueError), match=r"127.0.0.1") as raised:
            work()
        assert "MARKED_KEY" not in "".join(traceback.format_exception(raised.value))


def test_a_printed_report_has_no_password():
    report = export_model(mlp(), "memory://user:MARKED_KEY@leaks/m.pt", rows())
    assert "MARKED_KEY" not in f"{report} {report!r} {report.to_dict()}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("from ftp://me:p@ss@host/a.ckpt: gone", "from ftp://host/a.ckpt: gone"),
        ("`weights='https://host/a.ckpt?sig=a%2F&b=c'`.", "`weights='https://host/a.ckpt'`."),
        ("Is it s3://bucket/a@2? Or hf://me/model@main?", "Is it s3://bucket/a@2? Or hf://me/model@main?"),
    ],
)
def test_only_the_secrets_are_left_out(text, shown):
    assert without_secrets(text) == str(ForgeWarning(text)) == shown
