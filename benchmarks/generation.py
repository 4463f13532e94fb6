"""Greedy decoding from the files of `generate=True`, beside the model's own `generate` and `transformers.exporters`.

    python -m benchmarks.generation [--no-peer] [WORKLOAD ...]

The models are downloaded once (1.3 GB). Whisper's speech comes from the `espeak-ng` program.
"""

import argparse
import dataclasses
import functools
import io
import subprocess
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers

from benchmarks.harness import Row, alternate, emit, measure, save
from lightning_forge import export_model

DECODERS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT, NEW, ROUNDS = 256, 64, 5
TEXT = (
    "The train to the city leaves at seven in the morning, and it is often late in the winter. "
    "We bought our tickets the day before, because we did not want to wait at the station."
)
METHOD = (
    f"Greedy decoding of one sequence in float32. The decoders get a prompt of {PROMPT} tokens and give {NEW}; T5 "
    "translates two sentences, and Whisper transcribes them from synthesized speech. The files run in a plain Python "
    "loop, on as many threads as torch. The peer is `transformers.exporters` with its ONNX Runtime fusions, in the "
    f"same loop. After a warm-up there are {ROUNDS} rounds. All sides must give the same tokens."
)

Sides = dict[str, Callable[[], list[int]]]


@dataclasses.dataclass
class Graph:
    """An ONNX file whose outputs are the logits and then its cache, or only a cache."""

    path: Path

    def __post_init__(self) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        self.inputs = {value.name: value.shape for value in self.session.get_inputs()}
        self.outputs = [value.name for value in self.session.get_outputs()]

    def empty_cache(self) -> dict[str, np.ndarray]:
        past = {name: shape for name, shape in self.inputs.items() if name.startswith("past_key_values")}
        return {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in past.items()}


def continue_prompt(first: Graph, later: Graph, prompt: np.ndarray) -> list[int]:
    cache_names = [name for name, shape in later.inputs.items() if len(shape) == 4]
    graph, ids, cache, tokens = first, prompt, first.empty_cache(), list[int]()
    for total in range(prompt.shape[1], prompt.shape[1] + NEW):
        feed = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **cache}
        if "position_ids" in graph.inputs:
            feed["position_ids"] = np.arange(total - ids.shape[1], total)[None]
        logits, *present = graph.session.run(None, feed)
        tokens.append(int(logits[0, -1].argmax()))
        graph, ids, cache = later, np.array([tokens[-1:]]), dict(zip(cache_names, present, strict=True))
    return tokens


def transduce(
    encoder: Graph, decoder: Graph, source: dict[str, np.ndarray], start: list[int], config: Any
) -> list[int]:
    fixed = dict(zip(encoder.outputs, encoder.session.run(None, source), strict=True))
    fixed |= {"encoder_attention_mask": source["attention_mask"]} if "attention_mask" in source else {}
    ids, cache, tokens = np.array([start]), decoder.empty_cache(), list[int]()
    while len(tokens) < NEW:
        logits, *present = decoder.session.run(None, {"input_ids": ids, **cache, **fixed})
        logits[0, -1, (config.suppress_tokens or []) + ([] if tokens else config.begin_suppress_tokens or [])] = -np.inf
        if (token := int(logits[0, -1].argmax())) == config.eos_token_id:
            break
        tokens.append(token)
        ids, cache = np.array([[token]]), dict(zip(cache, present, strict=True))
    return tokens


def decoder_sides(name: str, folder: Path, *, with_peer: bool) -> Sides:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    text = " ".join(topics["assignment"].split())[: 8 * PROMPT]
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :PROMPT]
    export_model(model, folder / "model.onnx", generate=True)
    ours = Graph(folder / "model.onnx")
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": NEW, "do_sample": False}
    sides = {
        "ours": functools.partial(continue_prompt, ours, ours, prompt.numpy()),
        "eager": lambda: model.generate(prompt, **settings)[0, PROMPT:].tolist(),
    }
    if with_peer:
        from transformers.exporters import OnnxConfig, OnnxExporter

        sample = {"input_ids": prompt[0, :16].view(2, 8), "attention_mask": torch.ones(2, 8, dtype=torch.long)}
        sample["attention_mask"][0, :2] = 0
        config = OnnxConfig(dynamic=True, ort_fusions="cpu")
        OnnxExporter().export_for_generation(model, sample, config).save_pretrained(folder / "peer")
        graphs = (Graph(folder / "peer" / f"{stage}.onnx") for stage in ("prefill", "decode"))
        sides["peer"] = functools.partial(continue_prompt, *graphs, prompt.numpy())
    return sides


def encoder_decoder_sides(model: Any, source: Any, start: list[int], folder: Path, **settings: Any) -> Sides:
    export_model(model, folder / "model.onnx", dict(source), generate=True)
    graphs, config = (Graph(folder / "encoder-model.onnx"), Graph(folder / "model.onnx")), model.generation_config
    arrays = {name: tensor.numpy() for name, tensor in source.items()}

    def eager() -> list[int]:
        tokens = model.generate(**source, max_new_tokens=NEW, **settings)[0].tolist()
        return [token for token in tokens if token not in (*start, config.eos_token_id)]

    return {"ours": functools.partial(transduce, *graphs, arrays, start, config), "eager": eager}


def t5_sides(folder: Path) -> Sides:
    name = "google-t5/t5-small"
    source = transformers.AutoTokenizer.from_pretrained(name)(
        f"translate English to German: {TEXT}", return_tensors="pt"
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    return encoder_decoder_sides(model, source, [model.config.decoder_start_token_id], folder)


def whisper_sides(folder: Path) -> Sides:
    spoken = subprocess.run(["espeak-ng", "--stdout", "-s", "150", TEXT], capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(spoken)) as sound:
        samples, step = np.frombuffer(sound.readframes(len(spoken)), np.int16) / 32768, sound.getframerate() / 16000
    samples = np.interp(np.arange(0, len(samples), step), np.arange(len(samples)), samples)
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    prefix = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    source = processor(samples, sampling_rate=16000, return_tensors="pt")
    start = processor.tokenizer.convert_tokens_to_ids(prefix)
    return encoder_decoder_sides(model, source, start, folder, language="en", task="transcribe")


ENCODER_DECODERS = {"t5-small": t5_sides, "whisper-tiny": whisper_sides}


def run(workload: str, *, with_peer: bool) -> dict[str, Any]:
    """Return each side's seconds in each round."""
    with tempfile.TemporaryDirectory() as folder:
        if workload in DECODERS:
            sides = decoder_sides(DECODERS[workload], Path(folder), with_peer=with_peer)
        else:
            sides = ENCODER_DECODERS[workload](Path(folder))
        tokens = {name: side() for name, side in sides.items()}
        if any(found != tokens["eager"] for found in tokens.values()):
            raise RuntimeError(f"The tokens differ: {tokens}")
        times = alternate({name: functools.partial(timed, side) for name, side in sides.items()}, ROUNDS)
    return {"times": times, "tokens": len(tokens["eager"]), "threads": torch.get_num_threads()}


def timed(side: Callable[[], object]) -> dict[str, float]:
    time.sleep(0.2)  # the last side's threads spin for a moment after their work
    start = time.perf_counter()
    side()
    return {"seconds": time.perf_counter() - start}


def rows(workload: str, times: dict[str, dict[str, list[float]]], tokens: int, threads: int) -> Iterator[Row]:
    name = f"{workload}, {tokens} tokens on {threads} thread{'s' * (threads > 1)}"
    peers = [("eager", "`generate`", 0.7 if workload in DECODERS else 1.0), ("peer", "`transformers.exporters`", 1.0)]
    for side, peer_name, target in (peer for peer in peers if peer[0] in times):
        yield Row.of(name, "s", times["ours"]["seconds"], times[side]["seconds"], peer_name, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*DECODERS, *ENCODER_DECODERS])
    parser.add_argument("--no-peer", action="store_true", help="Leave out the peer, whose export takes minutes.")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        emit(**run(arguments.workloads[0], with_peer=not arguments.no_peer))
        return
    flags = ["--child", *["--no-peer"] * arguments.no_peer]
    results = {name: measure("benchmarks.generation", name, *flags) for name in arguments.workloads}
    save("generation", "Generation", METHOD, (row for name in results for row in rows(name, **results[name])))


if __name__ == "__main__":
    main()
