"""Well-known architectures export from a fit with no argument but a path."""

import contextlib

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from lightning_forge.callbacks.export.callback import Export
from lightning_forge.errors import ForgeWarning
from tests.callbacks.export_models import Wrapper, run_onnx, token_loader
from tests.helpers import make_trainer

pytestmark = pytest.mark.heavy


def batches(make, sizes):
    return DataLoader([make(size) for size in sizes], batch_size=None)


def texts(config):
    return token_loader()


def sentences(config):
    return batches(lambda batch: batch | {"labels": torch.tensor([0, 1])}, token_loader())


def images(config):
    size = getattr(config, "image_size", 64)
    return batches(lambda _: {"pixel_values": torch.randn(2, 3, size, size), "labels": torch.tensor([0, 1])}, range(2))


def spectrograms(config):
    shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
    return batches(lambda size: {"input_features": torch.randn(shape), "labels": torch.randint(20, (2, size))}, (4, 6))


def sounds(config):
    return batches(
        lambda size: {"input_values": torch.randn(2, size), "labels": torch.randint(1, 20, (2, 3))}, (6400, 8000)
    )


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT_INPUTS = ["input_ids", "attention_mask"]
WHISPER = {"d_model": 16, "max_source_positions": 8, "decoder_start_token_id": 1, "num_mel_bins": 4} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
WAV2VEC2 = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (20, 16), "num_conv_pos_embeddings": 4}

# The class, its pretrained weights, a tiny configuration, the data, and the inputs that the file should have.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2", SMALL | TOKENS, texts, TEXT_INPUTS),
    "distilbert": (
        "DistilBertForSequenceClassification",
        "distilbert/distilbert-base-uncased",
        SMALL | TOKENS | {"hidden_dim": 16},
        sentences,
        TEXT_INPUTS,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0} | TOKENS,
        texts,
        [*TEXT_INPUTS, "decoder_input_ids"],
    ),
    "resnet": (
        "ResNetForImageClassification",
        "microsoft/resnet-50",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        images,
        ["pixel_values"],
    ),
    "vit": (
        "ViTForImageClassification",
        "google/vit-base-patch16-224",
        SMALL | {"intermediate_size": 16, "image_size": 32},
        images,
        ["pixel_values"],
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        "openai/whisper-tiny",
        WHISPER | TOKENS,
        spectrograms,
        ["input_features", "decoder_input_ids"],
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        "facebook/wav2vec2-base-960h",
        SMALL | TOKENS | WAV2VEC2 | {"intermediate_size": 16},
        sounds,
        ["input_values"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tiny", "pretrained"])
@pytest.mark.parametrize("name", MODELS)
def test_hugging_face_models(name, pretrained):
    class_name, weights, tiny, data, inputs = MODELS[name]
    cls = getattr(transformers, class_name)
    model = cls.from_pretrained(weights) if pretrained else cls(cls.config_class(**tiny))
    # One of the tiny models is enough to show that the preflight copes with them.
    export, loader = Export("model.onnx", preflight=pretrained or name == "gpt2"), data(model.config)
    make_trainer(export).fit(Wrapper(model), loader)
    assert [spec.name for spec in export.reports[0].inputs] == inputs
    batch = {key: value[:1] for key, value in loader.dataset[-1].items()}
    feed = {key: batch.get(key, batch["labels"][..., :3]) for key in inputs}
    torch.testing.assert_close(run_onnx("model.onnx", **feed)[0], model.eval()(**feed).logits, atol=2e-3, rtol=2e-3)


class Tagger(Wrapper):
    def __init__(self):
        super().__init__(nn.LSTM(8, 8, batch_first=True, bidirectional=True))
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(16, 20)

    def forward(self, words):
        return self.head(self.model(self.embedding(words))[0])

    def training_step(self, batch):
        return functional.cross_entropy(self(batch["input_ids"]).transpose(1, 2), batch["labels"])


class Translator(Wrapper):
    def __init__(self):
        super().__init__(nn.Transformer(8, 2, 1, 1, 16, batch_first=True))
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)

    def forward(self, source, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        embedded = self.embedding(source), self.embedding(target)
        return self.head(self.model(*embedded, tgt_mask=causal, tgt_is_causal=True, src_key_padding_mask=source == 0))

    def training_step(self, batch):
        logits = self(batch["input_ids"], batch["input_ids"][:, :-1])
        return functional.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:])


@pytest.mark.parametrize(
    ("cls", "lengths", "preflight"),
    [
        (Tagger, {"words": 11}, True),
        (Translator, {"source": 11, "target": 3}, False),
        pytest.param(Translator, {"source": 11, "target": 3}, True, marks=pytest.mark.slow),
    ],
)
def test_torch_sequence_models_take_other_lengths(cls, lengths, preflight):
    model = cls()
    # The translator attends to padded positions, where nn.TransformerEncoder's fast path writes zeros.
    with pytest.warns(ForgeWarning, match="fast path") if cls is Translator else contextlib.nullcontext():
        make_trainer(Export("model.onnx", preflight=preflight)).fit(model, token_loader())
    feed = {name: torch.randint(1, 20, (3, length)) for name, length in lengths.items()}
    torch.testing.assert_close(run_onnx("model.onnx", **feed)[0], model.eval()(**feed))
