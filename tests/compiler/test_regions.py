"""What `regions` and `exclude` compile."""

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_forge.compiler import compile_model, compile_report
from lightning_forge.errors import CompileError
from tests.compiler.models import Block, Classifier, run_like_eager

X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.mark.parametrize(
    ("settings", "compiled", "graphs"),
    [
        ({}, "forward", 1),
        ({"regions": "blocks"}, "blocks.0 blocks.1 blocks.2", 1),
        ({"regions": "head"}, "head", 1),
        ({"regions": ["blocks"]}, "blocks.0 blocks.1 blocks.2", 1),
        ({"regions": ["blocks.*.norm", "stem"]}, "stem blocks.0.norm blocks.1.norm blocks.2.norm", 2),
        ({"regions": [Block, nn.LayerNorm]}, "blocks.0 blocks.1 blocks.2", 1),
        ({"regions": "blocks", "exclude": "blocks.1"}, "blocks.0 blocks.2", 1),
        ({"exclude": "blocks.0.norm"}, "stem blocks.0.linear blocks.1 blocks.2 head", 4),
        ({"exclude": ["blocks", "stem"]}, "head", 1),
    ],
    ids=str,
)
@pytest.mark.heavy
def test_selection(settings, compiled, graphs):
    report, backend = run_like_eager(Classifier(3), X, fullgraph=True, **settings)
    assert (" ".join(report.compiled), report.graphs) == (compiled, graphs)
    assert backend.runs == 2 * len(report.compiled)


@pytest.mark.parametrize("argument", ["regions", "exclude"])
def test_a_pattern_that_matches_nothing_shows_what_exists(argument):
    with pytest.raises(CompileError, match=rf"`{argument}`: 'layers\.\*' matches no submodule.*blocks\.\*"):
        compile_model(Classifier(), backend="eager", **{argument: "layers.*"})


def test_a_misspelt_keyword_is_recognised():
    with pytest.raises(ValueError, match="Did you mean 'steps'"):
        compile_model(nn.Sequential(nn.ReLU()), backend="eager", regions="step")


def test_blocks_are_required_when_asked_for():
    with pytest.raises(CompileError, match=r"no repeated blocks.*stem, blocks, head"):
        compile_model(Classifier(1), backend="eager", regions="blocks")


@pytest.mark.heavy
def test_stock_layers_compile_and_share_graphs():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoder(layer, 10))
    report, backend = run_like_eager(model, X[None], regions="blocks", fullgraph=True)
    assert (len(report.compiled), report.graphs, backend.runs) == (10, 1, 20)
    assert "1.layers.* (10)" in str(report)


@pytest.mark.heavy
def test_blocks_of_other_sizes_keep_static_shapes():
    model = nn.Sequential(nn.Linear(4, 6), Block(6), Block(6), nn.Linear(6, 8), Block(8), Block(8))
    report, _ = run_like_eager(model, X, regions="blocks")
    assert (report.graphs, report.recompiles) == (2, ())


def test_a_blocks_hooks_and_checkpointing_stay_outside_its_graph():
    model = nn.Sequential(nn.Linear(4, 8), *(checkpoint_wrapper(Block()) for _ in range(3)))
    traced = []
    for block in model.modules():
        block.register_forward_pre_hook(lambda *_: traced.append(torch.compiler.is_compiling()) if traced else None)
        if isinstance(block, Block):
            break
    traced.append(False)
    report, backend = run_like_eager(model, X, regions="blocks", fullgraph=True)
    assert (report.compiled, report.graphs, backend.runs) == (("1", "2", "3"), 1, 12)
    assert len(traced) > 1
    assert not any(traced)


@pytest.mark.heavy
def test_a_break_inside_a_sequential_leaves_the_other_layers_compiled():
    class Noisy(nn.Module):
        def forward(self, x):
            print(end="")
            return x

    report, backend = run_like_eager(nn.Sequential(nn.Linear(4, 4), Noisy(), nn.Linear(4, 2)), X)
    assert backend.count("linear") == 2
    assert report.graph_breaks[0].file == __file__


DECODERS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=10, num_attention_heads=2
        )
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=10, n_head=2)
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("decoder", DECODERS)
def test_the_layers_of_a_hugging_face_decoder_share_graphs_with_its_cache_on(decoder):
    def logits_and_cache(output):
        assert type(output.past_key_values.layers) is list
        return torch.cat([output.logits.flatten(), *(layer.keys.flatten() for layer in output.past_key_values.layers)])

    tokens = torch.arange(10).reshape(2, 5)
    model = DECODERS[decoder]()
    report, _ = run_like_eager(model, tokens, pick=logits_and_cache, regions="blocks", fullgraph=True)
    assert (report.graphs <= 4, report.recompiles) == (True, ())
    assert sum(name.endswith("mlp") for name in report.shared) == 10, "keys and values have gradients of their own"
    with torch.no_grad():
        model(tokens)
    assert compile_report(model).graphs == report.graphs + 1
    assert len(compile_report(model).shared) == len(report.shared) + 10


@pytest.mark.heavy
def test_generation_reads_each_layers_own_cache():
    model = DECODERS["llama"]().eval()
    arguments = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(torch.tensor([[3, 4, 5]]), **arguments).logits
    compile_model(model, backend="eager", regions="blocks", check=True)
    torch.testing.assert_close(model.generate(torch.tensor([[3, 4, 5]]), **arguments).logits, expected)
    assert compile_report(model).graphs <= 3


def tower(blocks, width=1000, outputs=2):
    return nn.Sequential(nn.Linear(4, width), *(Block(width) for _ in range(blocks)), nn.Linear(width, outputs))


@pytest.mark.parametrize(
    ("make", "is_block_by_block"),
    [
        (lambda: tower(4, 999), True),  # 1,000,998 weights in a block
        (lambda: tower(4, 998), False),
        (lambda: tower(3), False),
        (lambda: tower(4, outputs=4000), True),  # the blocks are just over half
        (lambda: tower(4, outputs=4010), False),
        (lambda: nn.Sequential(nn.Embedding(5000, 1000), *tower(4)[1:]), True),
        (lambda: nn.Sequential(*(nn.Sequential(nn.Conv2d(400, 400, 3), nn.ReLU()) for _ in range(4))), False),
    ],
    ids=["large", "small", "few", "over half", "under half", "beside a table", "convolutions"],
)
def test_auto_goes_block_by_block_where_large_blocks_hold_most_of_the_work(make, is_block_by_block):
    with torch.device("meta"):
        model = make()
    compile_model(model, backend="eager")
    compiled = [name for name, part in model.named_modules() if "forward" in vars(part)]
    assert compiled == (["1", "2", "3", "4"] if is_block_by_block else [""])
    assert compile_report(model).choice.startswith("block by block" if is_block_by_block else "whole networks")


@pytest.mark.heavy
def test_the_report_lists_the_blocks_that_share_a_graph():
    model = nn.Sequential(*(Block(4) for _ in range(4)))
    model[2].norm.eps = 0.1
    report, _ = run_like_eager(model, X, regions="blocks")
    assert (report.graphs, report.shared) == (3, ("1", "3")), "the input of the first has no gradient"


@pytest.mark.heavy
def test_blocks_that_look_alike_each_do_their_own_work():
    model = nn.Sequential(nn.Linear(4, 4), *(Block(4) for _ in range(6)))
    model[1].requires_grad_(False)
    model[2].linear.register_forward_hook(lambda *arguments: -arguments[2])
    model[3].linear.weight = model[2].linear.weight
    model[4].norm.eval()
    model[5].linear.forward = torch.sin
    report, _ = run_like_eager(model, X, backend="aot_eager", regions="blocks")
    assert (len(report.compiled), report.fallbacks) == (6, ())


@pytest.mark.heavy
def test_many_blocks_with_constants_of_their_own_stay_under_the_recompile_limit():
    model = nn.Sequential(*(Block(4) for _ in range(10)))
    for index, block in enumerate(model):
        block.norm.eps = 0.1 * (1 + index)
    report, _ = run_like_eager(model, X, regions="blocks")
    assert (len(report.compiled), report.fallbacks, report.recompiles) == (10, (), ())
