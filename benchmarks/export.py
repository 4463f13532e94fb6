"""Export plus verification, against a bare `torch.onnx.export` plus one load and run in ONNX Runtime.

python -m benchmarks.export
"""

import os
import sys
import tempfile
import warnings

from benchmarks.harness import MIB, Row, Usage, emit, measure, save

MODELS = {"gpt2": "distilgpt2", "resnet": "ResNet-50"}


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
        if side == "ours":
            assert lightning_forge.export_model(model, path, example, dynamic=axes).passed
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
        ours, bare = (measure("benchmarks.export", name, side) for side in ("ours", "bare"))
        more_copies = (ours["peak_mib"] - bare["peak_mib"]) / ours["weights_mib"]
        rows += [
            Row(f"{title}: time", "s", ours["seconds"], bare["seconds"], "bare export", 1.3),
            Row(f"{title}: CPU time", "s", ours["cpu_seconds"], bare["cpu_seconds"], "bare export", 1.3),
            Row(f"{title}: peak added memory", "MiB", ours["peak_mib"], ours["weights_mib"], "the weights"),
            Row(f"{title}: peak memory above the bare export's", "copies of the weights", more_copies, target=1),
        ]
    method = (
        "`export_model` to ONNX, with all its checks, checksums and a synced write, against `torch.onnx.export` with "
        "the same free axes, one ONNX Runtime load and one run. Each is the first export of a fresh process, after "
        "the imports. The models have their real sizes and random weights, and the example has two rows."
    )
    save("export", "Export and verification", method, rows)


if __name__ == "__main__":
    child(*sys.argv[1:]) if sys.argv[1:] else main()
