"""int8 files of two pretrained classifiers, against our float files and ONNX Runtime's quantizer used by hand.

python -m benchmarks.quantization
"""

import itertools
import os
import tempfile
import time

import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from benchmarks.harness import Row, save
from lightning_forge import export_model

ROWS, CALIBRATION_BATCHES, REPEATS = 16, 8, 15
THINGS = ("film", "plot", "acting", "ending", "script", "music")
GOOD = ("wonderful", "moving", "clever", "decent", "watchable")
BAD = ("dreadful", "dull", "clumsy", "thin", "forgettable")


def sentiment():
    """DistilBERT, and sentences whose label follows from their template."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    pairs = []
    for thing, good, bad in itertools.product(THINGS, GOOD, BAD):
        pairs += [
            (f"The {thing} is {bad} at first, but in the end it is {good}.", 1),
            (f"The {thing} is {good} at first, but in the end it is {bad}.", 0),
            (f"I was told that the {thing} was {bad}, and yet I found it {good}.", 1),
            (f"Far from being {good}, the {thing} is {bad}.", 0),
        ]
    texts, labels = zip(*(pairs[index] for index in torch.randperm(len(pairs))), strict=True)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(list(texts), padding=True, return_tensors="pt")
    return model, {key: tokens[key] for key in ("input_ids", "attention_mask")}, torch.tensor(labels)


def digits():
    """ResNet-18 with its head fitted to scikit-learn's digits, and the digits that the head has not seen."""
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-18").eval()
    data = load_digits()
    order = torch.randperm(len(data.target))[:1200]
    images, labels = torch.tensor(data.images).float()[order, None] / 8 - 1, torch.tensor(data.target)[order]
    images = torch.nn.functional.interpolate(images, 64, mode="bilinear").expand(-1, 3, -1, -1)
    with torch.no_grad():
        features = torch.cat([model.resnet(batch).pooler_output.flatten(1) for batch in images[:560].split(ROWS)])
    fitted = LogisticRegression(max_iter=500).fit(features, labels[:560])
    model.classifier[1] = head = torch.nn.Linear(features.shape[1], 10)
    head.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    return model, {"pixel_values": images[560:].contiguous()}, labels[560:]


class Batches(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def rows_for(title, target, model, inputs, labels, folder):
    batches = [{key: value[row : row + ROWS] for key, value in inputs.items()} for row in range(0, len(labels), ROWS)]
    feeds = [{key: value.numpy() for key, value in batch.items()} for batch in batches]
    files = {side: os.path.join(folder, f"{side}.onnx") for side in ("float", "int8", "by hand")}
    export_model(model, files["float"], batches[0])
    settings = {"check_inputs": batches[1:CALIBRATION_BATCHES], "quantize": "int8", "optimize": True}
    report = export_model(model, files["int8"], batches[0], **settings)
    print(report)
    if report.quantization.endswith("static"):
        reader, unsigned = Batches(feeds[:CALIBRATION_BATCHES]), quantization.QuantType.QUInt8
        quantization.quantize_static(files["float"], files["by hand"], reader, activation_type=unsigned)
    else:
        quantization.quantize_dynamic(files["float"], files["by hand"])

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {
        side: onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]) for side, file in files.items()
    }
    wrong, times = {}, {side: [] for side in files}
    for side, session in sessions.items():
        predicted = torch.cat(
            [torch.tensor(session.run(None, feed)[0]) for feed in feeds[CALIBRATION_BATCHES:]]
        ).argmax(1)
        wrong[side] = 100 * (predicted != labels[CALIBRATION_BATCHES * ROWS :]).float().mean().item()
    for _, (side, session) in itertools.product(range(REPEATS), sessions.items()):
        start = time.process_time()
        session.run(None, feeds[0])
        times[side].append(1000 * (time.process_time() - start))
    size = {side: os.path.getsize(file) / 1e6 for side, file in files.items()}
    return [
        Row(f"{title}: size", "MB", size["int8"], size["float"], "our float file", 0.3),
        Row.of(f"{title}: latency", "ms", times["int8"], times["float"], "our float file", target),
        Row.of(f"{title}: latency, against the quantizer by hand", "ms", times["int8"], times["by hand"], "by hand"),
        Row(f"{title}: accuracy lost", "points", wrong["int8"] - wrong["float"], target=1),
        Row(f"{title}: accuracy lost by hand", "points", wrong["by hand"] - wrong["float"]),
    ]


def main():
    rows = []
    for title, build, target in (("DistilBERT", sentiment, 0.7), ("ResNet-18", digits, 0.26)):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            rows += rows_for(title, target, *build(), folder)
    method = (
        f'`quantize="int8", optimize=True` with default limits, on {CALIBRATION_BATCHES} batches of {ROWS}. By hand '
        "is ONNX Runtime's quantizer with its defaults, in the same mode. Latency is the median CPU time of "
        f"{REPEATS} calls on one thread, taken in turns. Accuracy is measured on other batches: for pretrained "
        "DistilBERT (SST-2), 472 sentences whose label follows from their template; for pretrained ResNet-18 with a "
        "fitted head, 512 of scikit-learn's digits at 64 x 64."
    )
    save("quantization", "int8", method, rows)


if __name__ == "__main__":
    main()
