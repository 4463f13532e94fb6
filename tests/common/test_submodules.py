import pytest
import transformers
from torch import nn

from lightning_forge.common.selection import outermost, repeated_blocks, select


def transformer():
    return nn.Transformer(8, 2, 2, 2, 8, batch_first=True)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("encoder", ["encoder"]),
        ("encoder.layers.*", ["encoder.layers.0", "encoder.layers.1"]),
        ("**.1.linear2", ["encoder.layers.1.linear2", "decoder.layers.1.linear2"]),
        (nn.TransformerDecoderLayer, ["decoder.layers.0", "decoder.layers.1"]),
        ("TransformerDecoder", ["decoder"]),
        ("torch.nn.TransformerDecoder", ["decoder"]),
    ],
)
def test_patterns(pattern, expected):
    assert list(select(transformer(), [pattern], "regions")) == expected


def test_outermost():
    assert list(outermost(select(transformer(), ["encoder", "*.norm"], "regions"))) == ["encoder", "decoder.norm"]


def test_no_match_shows_what_exists():
    with pytest.raises(ValueError, match=r"Did you mean 'encoder.layers.\*'.*has: encoder, decoder"):
        select(transformer(), ["encodr.layers.*"], "regions")


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(2, 1)
        self.experts = nn.ModuleList(mlp() for _ in range(8))

    def forward(self, x):
        raise NotImplementedError


def from_hub(name, **config):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **config))


SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 9}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [2, 2]}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (transformer, [f"{side}.layers.{i}" for side in ("encoder", "decoder") for i in range(2)]),
        (mlp, []),
        (lambda: nn.Sequential(mlp(), mlp()), ["0", "1"]),
        (lambda: nn.Sequential(*[nn.Sequential(mlp(), mlp()) for _ in range(2)]), ["0.0", "0.1", "1.0", "1.1"]),
        (lambda: nn.ModuleList([Experts(), Experts()]), ["0", "1"]),
        (lambda: from_hub("llama", intermediate_size=8, **SMALL), ["layers.0", "layers.1"]),
        (
            lambda: from_hub("t5", num_decoder_layers=2, **SMALL),
            [f"{s}coder.block.{i}" for s in ("en", "de") for i in "01"],
        ),
        (lambda: from_hub("resnet", **RESNET), [f"encoder.stages.{s}.layers.{i}" for s in "01" for i in "01"]),
    ],
)
def test_repeated_blocks(build, expected):
    assert list(repeated_blocks(build())) == expected
