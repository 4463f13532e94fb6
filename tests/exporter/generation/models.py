"""Tiny Hugging Face models, and decoding from their files with ONNX Runtime alone."""

from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import onnxruntime
import pytest
import torch

TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}


def decoder(kind, layers=1, **settings):
    """With weights this large, the tokens depend on the whole prompt."""
    transformers = pytest.importorskip("transformers")
    settings = TOKENS | SIZES | {"num_hidden_layers": layers, "initializer_range": 0.3} | settings
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


def t5():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
    torch.manual_seed(0)
    config = transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def whisper():
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **TOKENS,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=32,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        init_std=0.3,
    )
    torch.manual_seed(0)
    return transformers.WhisperForConditionalGeneration(config).eval()


class Finetuner(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        return self.model(**batch, labels=batch["input_ids"]).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def text_batches(length=6):
    """Padded on the right, as for training."""
    ids, mask = prompts(length, [0, 2, 1, 0])
    rows = [{"input_ids": a.flip(0), "attention_mask": b.flip(0)} for a, b in zip(ids, mask, strict=True)]
    return torch.utils.data.DataLoader(rows, batch_size=2)


def prompts(length, padding, vocabulary=64):
    """One row for each entry of `padding`, with that much on its left."""
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return torch.randint(3, vocabulary, mask.shape, generator=torch.Generator().manual_seed(1)) * mask, mask


def own_tokens(model, count, **prompt):
    """The new tokens of the model's own `generate`, which does not stop early."""
    tokens = model.eval().generate(**prompt, max_new_tokens=count, do_sample=False, eos_token_id=[], pad_token_id=0)
    return tokens[:, -count:].tolist()


def session(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def empty_cache(file, rows):
    past = [value for value in file.get_inputs() if value.name.startswith("past_key_values")]
    dtype = np.float16 if past[0].type == "tensor(float16)" else np.float32
    return {value.name: np.zeros((rows, value.shape[1], 0, value.shape[3]), dtype) for value in past}


def run(file, feed):
    names = [value.name for value in file.get_outputs()]
    return dict(zip(names, file.run(None, {name: np.asarray(value) for name, value in feed.items()}), strict=True))


def file_tokens(path, count, start=None, **prompt):
    """Decode greedily. With `start`, the prompt goes to the encoder, and the decoder starts from those tokens."""
    file, rows = session(path), len(next(iter(prompt.values())))
    feed = prompt
    if start is not None:
        feed = run(session(Path(path).with_name(f"encoder-{Path(path).name}")), prompt) | {"input_ids": [start] * rows}
        feed |= {"encoder_attention_mask": prompt["attention_mask"]} if "attention_mask" in prompt else {}
    feed, tokens = feed | empty_cache(file, rows), []
    for _ in range(count):
        outputs = run(file, feed)
        tokens.append(outputs.pop("logits").argmax(2))
        feed |= {name.replace("present", "past_key_values"): value for name, value in outputs.items()}
        feed["input_ids"] = tokens[-1]
        if start is None:
            feed["attention_mask"] = np.pad(feed["attention_mask"], [(0, 0), (0, 1)], constant_values=1)
    return np.hstack(tokens).tolist()


def genai_tokens(folder, count, input_ids, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    genai = pytest.importorskip("onnxruntime_genai")
    model, (rows, length) = genai.Model(str(folder)), input_ids.shape
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=length + count, batch_size=rows, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(input_ids.int().numpy())
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[length:].tolist() for row in range(rows)]
