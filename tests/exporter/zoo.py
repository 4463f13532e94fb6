"""Tiny models of well-known architectures. Each entry gives a model, and a function from (batch, length) to a call."""

import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def pretrained_class(name, **config):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**config))


def ids(batch, length):
    return torch.randint(3, 20, (batch, length))


def text(batch, length):
    """The last row is padded on the left, so that a causal model has positions that may look at nothing."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, : length // 3] = 0
    return {"input_ids": ids(batch, length), "attention_mask": mask}


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(16, 5)
        self.recurrent = kind(8, 8, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, words):
        return self.head(self.recurrent(self.embedding(words))[0])


class PackedTagger(Tagger):
    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.embedding(words), lengths.cpu(), batch_first=True, enforce_sorted=False)
        steps, state = self.recurrent(packed)
        return self.head(nn.utils.rnn.pad_packed_sequence(steps, batch_first=True)[0]), state


def sentences(batch, length):
    return {"words": ids(batch, length), "lengths": torch.tensor([*torch.randint(1, length, (batch - 1,)), length])}


class Translator(nn.Module):
    """Time-major, and with a mask that it does not declare causal."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 1, enable_nested_tensor=False)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, custom_encoder=encoder)

    def forward(self, source, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[0])
        embedded = self.embedding(source), self.embedding(target)
        return self.transformer(*embedded, tgt_mask=causal, src_key_padding_mask=source.T == 0)


def whisper():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
    config |= {"d_model": 16, "max_source_positions": 8, "decoder_start_token_id": 1, "num_mel_bins": 4}
    return (
        pretrained_class("WhisperForConditionalGeneration", **config, **TOKENS),
        lambda batch, length: {"input_features": torch.randn(batch, 4, 16), "decoder_input_ids": ids(batch, length)},
    )


def wav2vec2():
    config = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 4}
    return (
        pretrained_class("Wav2Vec2ForCTC", intermediate_size=16, **config, **SMALL, **TOKENS),
        lambda batch, length: {"input_values": torch.randn(batch, 50 * length)},
    )


def t5():
    config = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return (
        pretrained_class("T5ForConditionalGeneration", **config, **TOKENS),
        lambda batch, length: text(batch, length) | {"decoder_input_ids": ids(batch, length)},
    )


def lora():
    import peft

    config = {"intermediate_size": 16, "num_key_value_heads": 1}
    llama = pretrained_class("LlamaForCausalLM", **config, **SMALL, **TOKENS)
    return peft.get_peft_model(llama, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)), text


ZOO = {
    "gpt2": lambda: (pretrained_class("GPT2LMHeadModel", n_positions=64, **SMALL, **TOKENS), text),
    "distilbert": lambda: (
        pretrained_class("DistilBertForSequenceClassification", hidden_dim=16, **SMALL, **TOKENS),
        text,
    ),
    "t5": t5,
    "resnet": lambda: (
        pretrained_class("ResNetForImageClassification", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        images,
    ),
    "vit": lambda: (
        pretrained_class("ViTForImageClassification", intermediate_size=16, image_size=32, **SMALL),
        images,
    ),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "lstm": lambda: (Tagger(), lambda batch, length: {"words": ids(batch, length)}),
    "gru": lambda: (Tagger(nn.GRU), lambda batch, length: {"words": ids(batch, length)}),
    "packed_lstm": lambda: (PackedTagger(), sentences),
    "packed_gru": lambda: (PackedTagger(nn.GRU), sentences),
    "transformer": lambda: (
        Translator(),
        lambda batch, length: {"source": ids(length, batch), "target": ids(length - 1, batch)},
    ),
    "lora": lora,
}
