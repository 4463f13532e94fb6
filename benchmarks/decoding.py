"""A decoder with `optimize=True`, in float, int8 and int4, beside the files of onnxruntime-genai's model builder.

    python -m benchmarks.decoding [FOLDER]

Files that are already in FOLDER are used again. The model is downloaded once (0.3 GB).
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime_genai as genai
import torch
import transformers

from benchmarks.harness import Row, Usage, alternate, emit, measure, save
from lightning_forge import export_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = {"float": "fp32", "int8": "int8", "int4": "int4"}  # and the builder's names for them
LENGTHS, NEW, ROUNDS, JUDGED = (1024, 4096), 8, 15, 256
METHOD = (
    "SmolLM2-135M with `generate=True, optimize=True`, beside onnxruntime-genai's model builder with its defaults, "
    f"both in onnxruntime-genai on one thread. A token's CPU time is the median of {ROUNDS} rounds of {NEW} tokens, "
    "taken in turns. The exports get 8 passages of 64 tokens from Python's manual. KL is the mean divergence "
    f"from the model over {JUDGED} tokens of another passage. Each export ran once, in a fresh process."
)


def tokens_of(*names: str) -> torch.Tensor:
    text = " ".join(" ".join(topics[name] for name in names).split())
    return transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]


def load_model() -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def export(form: str, folder: str) -> None:
    model, ids = load_model(), tokens_of("assignment")[:512].view(8, 64)
    settings = {"generate": True, "optimize": True, "quantize": None if form == "float" else form}
    with Usage() as usage:
        print(export_model(model, f"{folder}/model.onnx", ids, **settings))
    emit(**usage.figures())


def write_files(folder: Path) -> None:
    for form, precision in FORMS.items():
        if not (usage := folder / f"{form}.json").exists():
            usage.write_text(json.dumps(measure("benchmarks.decoding", "--export", form, folder / "ours" / form)))
        if not (peer := folder / "builder" / form).exists():
            source = folder / "source"
            if not source.exists():
                load_model().save_pretrained(source)
                transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(source)
            options = ["-i", source, "-o", peer, "-p", precision, "-e", "cpu", "-c", folder / "cache"]
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
            subprocess.run(command, check=True, capture_output=True)


def generator_of(folder: Path) -> genai.Generator:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=max(LENGTHS) + ROUNDS * NEW + 1, do_sample=False)
    return genai.Generator(model, parameters)


def divergence(folder: Path, ids: torch.Tensor, expected: torch.Tensor) -> float:
    generator, logits = generator_of(folder), []
    for token in ids.tolist():
        generator.append_tokens([token])
        logits.append(generator.get_logits().ravel())
    actual = torch.tensor(np.stack(logits)).log_softmax(1)
    return float((expected.exp() * (expected - actual)).sum(1).mean())


def next_tokens(generator: genai.Generator, ids: list[int]) -> dict[str, float]:
    start = time.process_time()
    for token in ids:
        generator.append_tokens([token])
    return {"ms": 1000 * (time.process_time() - start) / len(ids)}


def rows(folder: Path) -> Iterator[Row]:
    sides = {f"{side} {form}": folder / side / form for form in FORMS for side in ("ours", "builder")}
    generators, text = {name: generator_of(path) for name, path in sides.items()}, tokens_of("types", "compound")
    done = 0
    for length in LENGTHS:
        for generator in generators.values():
            generator.append_tokens(text[done:length].tolist())
        steps = {name: functools.partial(next_tokens, each, text[:NEW].tolist()) for name, each in generators.items()}
        ms, done = {name: x["ms"] for name, x in alternate(steps, ROUNDS).items()}, length + ROUNDS * NEW
        for form, target in zip(FORMS, (1.03, 1.05, None), strict=True):
            title = f"{form}: a token after {length:,}"
            yield Row.of(title, "ms", ms[f"ours {form}"], ms[f"builder {form}"], "the builder", target)
        yield Row.of(title, "ms", ms["ours int4"], ms["ours int8"], "our int8", 1.0)
    generators.clear()
    ids = tokens_of("exceptions")[:JUDGED]
    with torch.no_grad():
        expected = load_model()(ids[None]).logits[0].log_softmax(1)
    for form, target in (("int8", 0.02), ("int4", 0.1)):
        yield Row(f"{form}: KL", "nats", divergence(sides[f"ours {form}"], ids, expected), target=target)
        yield Row(f"{form}: KL of the builder's", "nats", divergence(sides[f"builder {form}"], ids, expected))
    usage = {form: json.loads((folder / f"{form}.json").read_text()) for form in FORMS}
    for form, target in (("int8", 1.3), ("int4", None)):
        for title, unit, key in (("CPU time", "s", "cpu_seconds"), ("peak memory", "MiB", "peak_mib")):
            yield Row(f"{form}: the export's {title}", unit, usage[form][key], usage["float"][key], "float", target)


def main() -> None:
    if sys.argv[1:2] == ["--export"]:
        export(*sys.argv[2:])
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(next(iter(sys.argv[1:]), temporary))
        write_files(folder)
        save("decoding", "Optimized and quantized decoders", METHOD, rows(folder))


if __name__ == "__main__":
    main()
