"""The README.md of a model folder."""

from collections.abc import Collection, Sequence

from lightning_forge.exporter.model.interface import Tensors
from lightning_forge.exporter.report import ExportReport, TensorSpec

NAME = "README.md"

_SESSION = """\
import numpy as np
import onnxruntime
{imports}
session = onnxruntime.InferenceSession("{file}", providers=["CPUExecutionProvider"])
"""
_TOKENIZER = "from tokenizers import Tokenizer\n"
_DECODING = """\
cache = {{x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.{dtype}) for x in session.get_inputs()[2:]}}
new = list(tokens)
for _ in range({count}):
    logits, *present = session.run(None, {{"input_ids": [new], "attention_mask": [[1] * len(tokens)], **cache}})
    cache, new = dict(zip(cache, present)), [int(logits.argmax())]
    tokens += new
"""
_PROMPT = """\
tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.no_padding()
tokens = tokenizer.encode("Once upon a time").ids
"""
_TEXT = """\
text = Tokenizer.from_file("tokenizer.json").encode("Once upon a time")
inputs = {"input_ids": [text.ids], "attention_mask": [text.attention_mask], "token_type_ids": [text.type_ids]}
"""
_RUN = """\
outputs = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})
print([output.shape for output in outputs])
"""
_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_LISTED = 8


def text(
    reports: Sequence[ExportReport], examples: Sequence[Tensors], files: Collection[str], *, generates: bool
) -> str:
    """Describe the files of one folder, each with an example of its inputs, of which only the shapes are shown."""
    first, parts = reports[0], list[str]()
    for report, example in zip(reports, examples, strict=True):
        name = report.path.rpartition("/")[2]
        form = report.quantization or report.dtype
        parts += [f"## {name}", f"{report.method} as ONNX ({form}, {report.size_bytes / 1e6:.3g} MB)."]
        parts += [_table("Input", report.inputs), _table("Output", report.outputs)]
        parts += [f"It requires {'; '.join(report.limits)}."] * bool(report.limits)
        parts += ["Run this in the folder:", f"```python\n{_snippet(report, name, example, files, generates)}```"]
        parts += [f"`{name}.json` says how the file was checked against the model, on {report.device}."]
    if first.metrics:
        rows = (f"| {name} | {model:.6g} | {file:.6g} |" for name, (model, file) in first.metrics.items())
        parts += ["## Validation", "\n".join(["| Metric | Model | File |", "|---|---|---|", *rows])]
    return "\n\n".join(["# Exported model", *parts]) + "\n"


def _table(title: str, specs: Sequence[TensorSpec]) -> str:
    rows = [f"| `{spec.name}` | {spec.dtype} | {', '.join(map(str, spec.shape))} |" for spec in specs]
    if len(rows) > _LISTED and "." in specs[-1].name:  # the layers of a cache
        rows[_LISTED // 2 : -1] = ["| ... | | |"]
    return "\n".join([f"| {title} | Type | Shape |", "|---|---|---|", *rows])


def _snippet(report: ExportReport, name: str, example: Tensors, files: Collection[str], generates: bool) -> str:
    specs = {spec.name: spec for spec in report.inputs}
    is_decoder = "past_key_values.0.key" in specs and "attention_mask" in specs and generates
    takes_any_text = specs.keys() <= _TEXT_INPUTS and all(isinstance(x.shape[-1], str) for x in specs.values())
    has_text = "tokenizer.json" in files and (is_decoder or takes_any_text)
    start = _SESSION.format(imports=_TOKENIZER if has_text else "", file=name)
    if is_decoder:
        loop = _DECODING.format(dtype=report.dtype, count=20 if has_text else 4)
        if has_text:
            return f"{start}{_PROMPT}{loop}print(tokenizer.decode(tokens))\n"
        return f"{start}tokens = [0]\n{loop}print(tokens)\n"
    if has_text:
        return start + _TEXT + _RUN
    lines = [
        f'    "{each}": np.{"ones" if tensor.any() else "zeros"}({list(tensor.shape)}, "{specs[each].dtype}"),\n'
        for each, tensor in example.items()
    ]
    return f"{start}inputs = {{\n{''.join(lines)}}}\n{_RUN}"
