"""MiniLM with `optimize=True` and `quantize="auto"`, beside files made by hand with ONNX Runtime's own tools.

python -m benchmarks.encoding
"""

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import lightning.pytorch as pl
import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

from benchmarks.harness import Row, alternate, save
from lightning_forge import Export, export_model

MODEL, STOCK_EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SHAPES, BATCHES, PAIRS, WORDS, LIMIT, ROUNDS = ((1, 16), (8, 64), (1, 512)), 12, 8, 24, 0.02, 25
METHOD = (
    f"all-MiniLM-L6-v2. The peer is {STOCK_EXPORT} after `onnxruntime.transformers`' optimizer. Latency is the median "
    f"CPU time of {ROUNDS} calls on one thread, taken in turns. The metric is the mean reciprocal rank of the {WORDS} "
    f"words that follow a passage of Python's manual, among {PAIRS} candidates, for {BATCHES * PAIRS} passages; it may "
    f"change by {LIMIT}. By hand, that file is also quantized dynamically and in blocks of 8 and of 4 bits, and the "
    "fastest is taken that holds the metric and gives a row the same result in any batch. In float, the peer "
    "saves what is left of the gap by one product for query, key and value, and by a mask with one number for each key."
)

Batch = dict[str, torch.Tensor]


def reciprocal_rank(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    queries, passages = torch.nn.functional.normalize((states * mask[..., None]).sum(1)).chunk(2)
    scores = queries @ passages.T
    return (1 / (scores >= scores.diag()[:, None]).sum(1)).mean()


class Retriever(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor):
        return self.encoder(input_ids, attention_mask, token_type_ids).last_hidden_state

    def training_step(self, batch: Batch) -> torch.Tensor:
        return self(**batch).mean()

    def validation_step(self, batch: Batch) -> None:
        self.log("mrr", reciprocal_rank(self(**batch), batch["attention_mask"]), batch_size=PAIRS)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0)


def retrieval_batches() -> list[Batch]:
    words = [word for text in topics.values() for word in text.split() if word.strip(".,").isalpha()]
    tokenizer, starts = transformers.AutoTokenizer.from_pretrained(MODEL), torch.randperm(len(words) - 2 * WORDS)
    batches = []
    for chosen in starts[: BATCHES * PAIRS].split(PAIRS):
        texts = [" ".join(words[start : start + WORDS]) for start in (*chosen, *(chosen + WORDS))]
        batches.append(dict(tokenizer(texts, padding=True, return_tensors="pt")))
    return batches


def files_by_hand(folder: Path) -> dict[str, Path]:
    files = {name: folder / f"peer {name}.onnx" for name in ("float", "dynamic", "8 bits", "4 bits")}
    stock = huggingface_hub.hf_hub_download(STOCK_EXPORT, "onnx/model.onnx")
    optimizer.optimize_model(stock, "bert", 12, 384).save_model_to_file(str(files["float"]))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(files["float"], files["dynamic"], per_channel=True, extra_options=options)
    for bits in (8, 4):
        quantizer = MatMulNBitsQuantizer(onnx.load(files["float"]), bits, 32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(files[f"{bits} bits"]))
    return files


def session_of(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def states_of(session: onnxruntime.InferenceSession, batch: Batch) -> torch.Tensor:
    return torch.from_numpy(session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})[0])


def metric_of(session: onnxruntime.InferenceSession, batches: list[Batch]) -> float:
    return float(np.mean([reciprocal_rank(states_of(session, batch), batch["attention_mask"]) for batch in batches]))


def is_independent(session: onnxruntime.InferenceSession, batch: Batch) -> bool:
    alone = states_of(session, {name: tensor[:1] for name, tensor in batch.items()})
    return torch.allclose(alone, states_of(session, batch)[:1], atol=1e-3)


def times(sessions: dict[str, onnxruntime.InferenceSession], batch: Batch) -> dict[str, list[float]]:
    def timed(session: onnxruntime.InferenceSession) -> dict[str, float]:
        start = time.process_time()
        states_of(session, batch)
        return {"ms": 1000 * (time.process_time() - start)}

    runs = alternate({name: functools.partial(timed, each) for name, each in sessions.items()}, ROUNDS + 1)
    return {name: figures["ms"][1:] for name, figures in runs.items()}


def rows(folder: Path) -> Iterator[Row]:
    module, batches = Retriever(), retrieval_batches()
    peers = {name: session_of(file) for name, file in files_by_hand(folder).items()}
    print(export_model(module, folder / "float.onnx", batches[0], optimize=True))
    sessions = {"ours": session_of(folder / "float.onnx"), "peer": peers["float"]}
    for count, length in SHAPES:
        ids = torch.randint(1000, 20000, (count, length))
        ms = times(sessions, {"input_ids": ids, "attention_mask": ids.sign(), "token_type_ids": 0 * ids})
        yield Row.of(f"Float, {count} x {length} tokens", "ms", ms["ours"], ms["peer"], "the optimizer", 1.03)

    export = Export(folder / "auto.onnx", optimize=True, quantize="auto", validate={"mrr": LIMIT}, preflight=False)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer = pl.Trainer(max_epochs=1, limit_train_batches=1, callbacks=[export], default_root_dir=folder)
    trainer.fit(module, loader, loader)
    expected = metric_of(peers["float"], batches)
    sessions = {
        name: session
        for name, session in peers.items()
        if abs(metric_of(session, batches) - expected) <= LIMIT and is_independent(session, batches[0])
    }
    ms = times({"ours": session_of(folder / "auto.onnx"), **sessions}, batches[0])
    best, (report,) = min(sessions, key=lambda name: np.median(ms[name])), export.reports
    title = f'"auto" ({report.quantization or "float"})'
    yield Row.of(title, "ms", ms["ours"], ms[best], f"by hand ({best})", 1.05)
    yield Row(f"{title}: change of the metric", "", abs(np.subtract(*report.metrics["mrr"])), target=LIMIT)


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        save("encoding", "Optimized encoders", METHOD, rows(Path(folder)))


if __name__ == "__main__":
    main()
