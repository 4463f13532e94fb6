"""A file is right, or raises, at every size. The oracle is the eager model at each length from 1 to 64."""

import math
import warnings

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_forge import ExportError, ForgeWarning, export_model, load_export
from lightning_forge.exporter.verification.enforcement import MOST_SIZES_TESTED
from tests.exporter.models import assert_matches, every_format, module_of, rows, run_file

TESTS = {
    "<": lambda length, n: length < n,
    ">": lambda length, n: length > n,
    "==": lambda length, n: length == n,
    "%": lambda length, n: length % (n + 1) == 1,
    "//": lambda length, n: length // 8 == n // 8,
}
# At length 1 they all agree, and some go on agreeing for a while.
POOLS = [
    lambda h: h.mean(1),
    lambda h: h[:, -1],
    lambda h: h[:, :12].mean(1),
    lambda h: h[:, :: h.shape[1] // 24 + 1].mean(1),
]
DYNAMIC = {"x": {0: "batch", 1: "length"}}


def answered_lengths(path, model, lengths=range(1, 65)):
    """The lengths at which the file does not raise. At each, it has to be right."""
    file, answered = load_export(path), []
    for length in lengths:
        x = torch.randn(2, length, 6)
        try:
            actual = file(x)
        except Exception:
            continue
        torch.testing.assert_close(actual, model(x), msg=lambda text, length=length: f"At length {length}: {text}")
        answered.append(length)
    return answered


def needs_legacy_exporter(forward):
    return lambda self, x: (
        forward(self, x) * (1 if torch.jit.is_tracing() or not torch.compiler.is_exporting() else 1 / 0)
    )


@pytest.mark.parametrize("path", ["m.onnx", "legacy.onnx", "m.pt2", "m.pt"])
@settings(max_examples=10, phases=[Phase.generate])
@given(st.sampled_from(list(TESTS)), st.integers(1, 60), st.permutations(POOLS), st.integers(2, 60))
@pytest.mark.heavy
def test_random_branches_on_a_size(path, test, number, pools, example):
    def forward(self, x):
        return (pools[0] if TESTS[test](x.shape[1], number) else pools[1])(self.net(x))

    model = module_of(needs_legacy_exporter(forward) if path == "legacy.onnx" else forward)
    with warnings.catch_warnings(action="ignore", category=ForgeWarning):
        try:
            export_model(model, path, torch.randn(3, example, 6), dynamic=DYNAMIC)
        except ExportError:  # one side of the branch has a single length, or none of the others that were tried
            export_model(model, path, torch.randn(3, example, 6), dynamic={"x": [0]})
    assert example in answered_lengths(path, model)


@pytest.mark.parametrize("path", ["m.pt2", "m.pt"])
@pytest.mark.parametrize("other_side", [MOST_SIZES_TESTED, MOST_SIZES_TESTED + 1])
@pytest.mark.filterwarnings("ignore:The file raises unless")
def test_a_harmless_branch_is_dropped_only_if_all_of_its_other_side_is_tested(path, other_side):
    model = module_of(lambda self, x: self.net(x).mean(1) if x.shape[1] > other_side else self.net(x.mean(1)))
    export_model(model, path, torch.randn(3, 40, 6), dynamic=DYNAMIC)
    first = 1 if other_side <= MOST_SIZES_TESTED else other_side + 1
    assert answered_lengths(path, model) == list(range(first, 65))


@pytest.mark.filterwarnings("ignore:The file raises unless")
def test_a_branch_that_follows_from_one_of_torch_s_own_guards_is_enforced():
    def forward(self, x):
        head = self.net(x)[:, :20]
        return head.mean(1) if x.shape[1] >= 19 or x.shape[1] < 2 or x.shape[1] == 18 else head[:, -1]

    export_model(model := module_of(forward), "m.pt2", torch.randn(3, 40, 6), dynamic=DYNAMIC)
    assert 40 in answered_lengths("m.pt2", model)


@pytest.mark.parametrize("path", ["m.onnx", "m.pt"])
@pytest.mark.parametrize(
    "function",
    [
        lambda h: functional.interpolate(h.mT, size=46),
        lambda h: functional.interpolate(h.mT, scale_factor=0.7, mode="linear"),
        lambda h: h * (torch.arange(h.shape[1]) < h.shape[1] * 0.7 // 1)[:, None],
        lambda h: h.mean(1) / (torch.tensor([h.shape[1]]) / 64).clamp(min=1),
    ],
    ids=["nearest", "linear", "share", "through a tensor"],
)
@pytest.mark.heavy
def test_arithmetic_on_sizes_rounds_as_python_does(path, function):
    model = module_of(lambda self, x: function(self.net(x)))
    export_model(model, path, torch.randn(3, 24, 6), dynamic=DYNAMIC)
    assert len(answered_lengths(path, model, range(2, 200))) == 198


@pytest.mark.parametrize("rounding", [math.ceil, math.floor])
@pytest.mark.heavy
def test_a_share_of_a_length_is_exact_in_onnx(rounding):
    model = module_of(lambda self, x: self.net(x)[:, : rounding(x.shape[1] * 0.3) + 1].mean(1))
    export_model(model, "m.onnx", torch.randn(3, 24, 6), dynamic=DYNAMIC)
    assert len(answered_lengths("m.onnx", model, range(4, 200))) == 196


def test_a_branch_on_the_data_attribute_is_a_branch_on_values():
    with pytest.raises(ExportError, match="depends on a tensor's values"):
        export_model(module_of(lambda self, x: self.net(x / 9 if x.data.abs().max() > 1e4 else x)), "m.pt", rows())


@every_format
@pytest.mark.heavy
def test_a_branch_on_the_model_s_own_tensors_exports(path):
    def forward(self, x):
        if not self.ready or (self.net.bias.abs() > 9).any() or self.mode.item() != 2:
            return -x
        return self.net(x)

    model = module_of(forward, mode=torch.tensor(2))
    model.register_buffer("ready", torch.tensor(True))
    assert not export_model(model, path, rows()).limits
    assert_matches(path, model, rows(3))


@pytest.mark.heavy
@every_format
def test_a_mask_that_is_cached_for_the_last_length(path):
    def forward(self, x):
        if self.mask is None or self.mask.size(0) != x.size(1):
            self.mask = torch.ones(x.size(1), x.size(1)).tril()
        return self.mask @ self.net(x)

    model, x = module_of(forward, mask=None), torch.randn(2, 12, 6)
    model(x)
    export_model(model, path, x, dynamic={"x": {1: "length"}})
    for length in (2, 11, 12, 13, 64):
        assert_matches(path, model, torch.randn(2, length, 6))


def test_ids_that_happen_to_count_up_are_tested_in_larger_batches():
    report = export_model(nn.Embedding(4, 2), "m.pt", torch.arange(4))
    assert any(int(label.split()[1]) > 4 for label in report.checks if label.startswith("batch "))


def test_large_integers_as_lengths_are_no_lack_of_memory():
    def forward(self, x, n):
        packed = nn.utils.rnn.pack_padded_sequence(self.net(x), n, batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0].sum(1)

    model, example = module_of(forward), (torch.randn(3, 5, 6), torch.tensor([5, 2, 3]))
    assert "large integers (OverflowError" in str(export_model(model, "m.pt", example))
    assert_matches("m.pt", model, *example)


def test_a_branch_on_values_is_refused_after_four_traces():
    def forward(self, x):
        traces.append(torch.compiler.is_exporting() or torch.jit.is_tracing())
        return self.net(x) if x.sum() > 0 else -self.net(x)

    traces = []
    with pytest.raises(ExportError, match="depends on a tensor's values"):
        export_model(module_of(forward), "m.onnx", torch.randn(3, 5, 6))
    assert 0 < sum(traces) <= 4


def test_a_program_runs_on_any_kernel_of_attention():
    def forward(self, x):
        heads = x.view(len(x), -1, 3, 2).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads) * 2
        return self.net(mixed.transpose(1, 2).contiguous().view(len(x), -1, 6))

    export_model(model := module_of(forward), "m.pt2", torch.randn(2, 5, 6))
    with sdpa_kernel(SDPBackend.MATH):
        assert_matches("m.pt2", model, torch.randn(3, 4, 6))


@pytest.mark.parametrize("options", [{"mode": "sum"}, {"mode": "mean", "padding_idx": 3}, {"mode": "max"}], ids=str)
@pytest.mark.heavy
def test_bags_of_embeddings(options):
    def bags(*sizes):
        return torch.randint(9, (sum(sizes),)), torch.tensor((0, *sizes[:-1])).cumsum(0)

    model = nn.EmbeddingBag(9, 4, **options)
    export_model(model, "m.onnx", bags(3, 2, 4, 1), check_inputs=[bags(2, 5, 1)])
    for call in (bags(4), bags(3, 0, 2), bags(1, 7, 2, 2, 0)):
        torch.testing.assert_close(run_file("m.onnx", *call), [model(*call)])


def test_skipped_cases_are_listed_and_errors_quote_the_model():
    def forward(self, x):
        if len(x) > 4:
            raise ValueError("four rows at most")
        return self.net(x)

    report = export_model(module_of(forward), "m.pt", rows())
    assert any(
        note.startswith("Test cases skipped") and "batch 7, batch 8 (ValueError: four" in note for note in report.notes
    )
    with pytest.raises(ExportError, match=r"no other size than 6 \(it raised .*(four rows|mat1 and mat2)"):
        export_model(module_of(forward), "m.pt", rows(), dynamic={"x": [1]})


def test_a_length_of_one_that_could_be_another_is_noted():
    report = export_model(nn.GRU(3, 4, batch_first=True), "m.pt", torch.randn(2, 1, 3))
    assert "the model accepts others: axis 1 of `input`" in str(report)


def test_an_encoder_s_mask_that_no_case_fills_is_warned_of():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    model = module_of(
        lambda self, ids: self.encoder(self.net(ids), src_key_padding_mask=ids == 49).mean(1),
        net=nn.Embedding(50, 4),
        encoder=encoder,
    )
    with pytest.warns(ForgeWarning, match="No test case has padding.*fast path"):
        export_model(model, "m.pt2", torch.randint(4, 40, (3, 10)))
