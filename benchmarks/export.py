"""Export plus verification, against a bare `torch.onnx.export` plus one load and run in ONNX Runtime.

python -m benchmarks.export
"""

import os
import sys
import tempfile
import warnings
from functools import partial

from benchmarks.harness import MIB, Row, Usage, alternate, emit, measure, save

ROUNDS = 3
MODELS = {"gpt2": "distilgpt2", "resnet": "ResNet-50"}
SIDES = {"gpt2": ("ours", "bare"), "resnet": ("ours", "bare", "two formats")}


def build(name):
    """Return a model of the real size with random weights, an example, and its free axes."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
        example = {"input_ids": torch.randint(50257, (2, 32)), "attention_mask": torch.ones(2, 32, dtype=torch.long)}
        return model.eval(), example, {key: {0: "batch", 1: "length"} for key in example}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    example = {"pixel_values": torch.randn(2, 3, 224, 224)}
    return model.eval(), example, {"pixel_values": {0: "batch"}}


def child(name, side):
    # Both sides find every package imported.
    import onnxruntime
    import torch

    import lightning_forge.exporter.formats.onnx

    warnings.simplefilter("ignore")
    model, example, axes = build(name)
    with tempfile.TemporaryDirectory() as folder, Usage() as usage:
        path = os.path.join(folder, "model.onnx")
        if side != "bare":
            paths = path if side == "ours" else [path, os.path.join(folder, "model.pt2")]
            assert lightning_forge.export_model(model, paths, example, dynamic=axes).passed
        else:
            torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=axes, verbose=False)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            session.run(None, {key: value.numpy() for key, value in example.items()})
    emit(**usage.figures(), weights_mib=sum(each.nbytes for each in model.parameters()) / MIB)


def main():
    rows = []
    for name, title in MODELS.items():
        runs = alternate({side: partial(measure, "benchmarks.export", name, side) for side in SIDES[name]}, ROUNDS)
        ours, bare = runs["ours"], runs["bare"]
        peaks = zip(ours["peak_mib"], bare["peak_mib"], ours["weights_mib"], strict=True)
        more_copies = [(mine - theirs) / weights for mine, theirs, weights in peaks]
        rows += [
            Row.of(f"{title}: time", "s", ours["seconds"], bare["seconds"], "bare export"),
            Row.of(f"{title}: CPU time", "s", ours["cpu_seconds"], bare["cpu_seconds"], "bare export", 1.5),
            Row.of(f"{title}: peak memory above the bare export's", "copies of the weights", more_copies, target=1),
        ]
        if both := runs.get("two formats"):
            rows += [
                Row.of(f"{title}: CPU time with `.pt2` too", "s", both["cpu_seconds"], ours["cpu_seconds"], "ONNX")
            ]
    method = (
        "`export_model` to ONNX, with all its checks, checksums, synced write and child process, against "
        "`torch.onnx.export` with the same free axes, one ONNX Runtime load and one run. Each is the first export of "
        f"a fresh process, after the imports, in {ROUNDS} rounds. The models have their real sizes and random weights, "
        "and the example has two rows."
    )
    save("export", "Export and verification", method, rows)


if __name__ == "__main__":
    child(*sys.argv[1:]) if sys.argv[1:] else main()
