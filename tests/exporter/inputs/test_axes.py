"""Free axes, and models that hold for some sizes only."""

import re

import onnx
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_forge import ExportError, ForgeWarning, export_model, verify_export
from lightning_forge.exporter import _torch
from lightning_forge.exporter.inputs import synthetic
from lightning_forge.exporter.inputs.axes import DynamicAxes
from lightning_forge.exporter.tracing import conditions
from tests.exporter.models import assert_matches, every_format, export_observed, mlp, module_of, rows, run_file


def steps(batch, length):
    return torch.randn(batch, length, 6)


@every_format
def test_the_batch_is_free_from_an_example_of_one_row(path):
    model = module_of(lambda self, x: self.net(x.view(len(x), -1)).expand(x.shape[0], 3))
    report = export_model(model, path, torch.randn(1, 2, 3))
    assert (report.axes, report.outputs[0].shape, report.limits) == ({"x": {0: "batch"}}, ("batch", 3), ())
    assert_matches(path, model, torch.randn(9, 2, 3))


@pytest.mark.heavy
def test_axes_that_varied_are_free_and_those_of_one_size_part_if_they_can():
    def forward(self, source, source_mask, target):
        return self.net(target) + (source * source_mask[..., None]).sum((1, 2))[:, None, None]

    model = module_of(forward)
    report = export_observed(model, "m.pt2", [(steps(2, n), torch.ones(2, n), steps(2, n)) for n in (4, 7)])
    lengths = [axes[1] for axes in report.axes.values()]
    assert lengths == ["source_length", "source_length", "target_length"]
    assert_matches("m.pt2", model, steps(3, 5), torch.ones(3, 5), steps(3, 2))


def test_an_input_without_a_batch_axis_stays_fixed():
    model = module_of(lambda self, x, weights: x * weights)
    assert export_model(model, "m.pt2", (rows(6), torch.randn(6))).axes == {"x": {0: "batch"}, "weights": {}}


@pytest.mark.heavy
def test_axes_by_name_or_fixed():
    model = nn.Linear(6, 3)
    report = export_model(model, "m.onnx", steps(2, 5), dynamic={"input": {-2: "time steps"}})
    assert report.inputs[0].shape == (2, "time steps", 6)
    assert onnx.load("m.onnx").graph.output[0].type.tensor_type.shape.dim[1].dim_param == "time steps"
    assert export_model(model, "m.pt2", rows(), dynamic=False).inputs[0].shape == (4, 6)
    assert verify_export(model, "m.pt2", rows()).passed
    with pytest.raises((RuntimeError, AssertionError), match="4"):
        run_file("m.pt2", rows(5))


@pytest.mark.parametrize(
    ("dynamic", "error", "message"),
    [
        ({"inptu": [0]}, ValueError, "Did you mean 'input'"),
        ({"input": [2]}, ValueError, "whose shape is"),
        ({"input": [1]}, ExportError, "ran at no other size than 6"),
    ],
)
def test_axes_that_cannot_be_freed(dynamic, error, message):
    with pytest.raises(error, match=message):
        export_model(mlp(), "m.pt2", rows(), dynamic=dynamic)


def test_a_model_of_one_batch_size_gets_a_fixed_file_and_a_warning():
    with pytest.warns(ForgeWarning, match="no other batch size") as caught:
        report = export_model(module_of(lambda self, x: x.view(24)), "m.pt2", rows())
    assert report.axes == {"x": {}}
    assert caught[0].filename == __file__


@every_format
@pytest.mark.heavy
def test_a_loop_over_the_batch_is_refused_with_its_line(path):
    model = module_of(lambda self, x: torch.stack([self.net(row) for row in x]))
    with pytest.raises(ExportError, match=r"(?s)test_axes.py:\d+.*for row in x.*dynamic="):
        export_model(model, path, rows())
    assert export_model(model, "fixed.pt", rows(), dynamic=False).passed


@every_format
@pytest.mark.parametrize("most", [4, 1000])
def test_a_branch_on_the_batch_size_is_enforced_in_the_file(path, most, recwarn):
    model = module_of(lambda self, x: self.net(x) * (2 if x.shape[0] > most else 1))
    report = export_model(model, path, rows(3))
    assert len(report.limits) == 1
    if most == 4:
        assert re.search(r"raises unless .*test_axes.py:\d+", str(recwarn.pop(ForgeWarning).message))
    assert_matches(path, model, rows(most))
    with pytest.raises(Exception, match="was exported for inputs with"):
        run_file(path, rows(most + 1))
    assert verify_export(model, path, rows(3)).passed


@every_format
@pytest.mark.heavy
def test_a_branch_that_rules_out_one_row_is_refused(path):
    model = module_of(lambda self, x: self.net(x) * (2 if x.shape[0] > 4 else 1))
    with pytest.raises(ExportError, match=r"(?s)On batch 1.*test_axes.py:\d+"):
        export_model(model, path, rows(8))


@every_format
def test_padding_to_a_multiple_is_enforced(path):
    def forward(self, x):
        return self.net(x if x.shape[1] % 4 == 0 else nn.functional.pad(x, (0, 0, 0, 4 - x.shape[1] % 4))).mean(1)

    model = module_of(forward)
    with pytest.warns(ForgeWarning, match="raises unless"):
        export_observed(model, path, [(steps(2, 8),), (steps(2, 12),)])
    assert_matches(path, model, steps(3, 20))
    with pytest.raises(Exception, match="was exported for inputs with"):
        run_file(path, steps(3, 21))


@pytest.mark.parametrize("path", ["m.onnx", "m.pt2"])
@pytest.mark.heavy
def test_a_table_of_positions_bounds_the_length_and_a_harmless_branch_does_not(path):
    def forward(self, x):
        x = x + self.table[: x.shape[1]]
        return x.cumsum(1) if x.shape[1] > 1 else x

    model = module_of(forward, table=nn.Parameter(rows(16)))
    assert export_observed(model, path, [(steps(2, 5),), (steps(2, 7),)]).limits in {("length <= 16",), ()}
    with pytest.raises(Exception, match=r"16|assertion"):  # torch 2.11 records no condition, and raises later
        run_file(path, steps(1, 17))
    assert_matches(path, model, steps(1, 16))
    assert_matches(path, model, steps(3, 1))


@pytest.mark.heavy
def test_a_branch_on_length_one_that_matters_is_enforced():
    model = module_of(lambda self, x: x.cumsum(1) if x.shape[1] > 1 else -x)
    assert export_observed(model, "m.pt2", [(steps(2, 5),), (steps(2, 7),)]).limits == ("length >= 2",)


def test_a_number_that_changes_between_batches_is_refused():
    model = module_of(lambda self, x, scale: x * scale)
    with pytest.raises(ExportError, match=r"`scale`.*`inputs=`"):
        export_observed(model, "m.pt2", [(rows(), 1.0), (rows(), 2.0)])


A, B = sympy.symbols("s1 s2", integer=True, positive=True)
TERMS = st.sampled_from([A, B, A * B, A + B, A**2, sympy.Mod(A, 3), sympy.Max(A, B), sympy.Min(A, 9), 2 * A - B])
RELATIONS = st.sampled_from([sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt, sympy.Ne, sympy.Eq])


@given(RELATIONS, TERMS, st.integers(0, 40), st.integers(1, 60), st.integers(1, 60))
def test_a_limit_as_it_is_spelled_means_what_the_guard_meant(relation, term, bound, a, b):
    axes, base = DynamicAxes({"a": (("x", 0),), "b": (("x", 1),)}, None), {"a": 5, "b": 7}
    condition = relation(term, bound)
    condition = condition if condition.subs({A: 5, B: 7}) else ~condition
    x = torch.empty(a, b)

    def emit(operation, *operands):
        if operation in ("size", "constant"):
            return torch.tensor(x.shape[operands[1]] if operation == "size" else operands[0])
        return getattr(torch, operation)(*operands)

    limits = conditions.read_constraints([_torch.SizeGuard(condition, (), True)], {A: "a", B: "b"}, axes, base)
    spelled = all(conditions.express(limit.condition, axes, emit) for limit in limits)
    assert spelled == bool(condition.subs({A: a, B: b})) == (not any(limit.excludes({"x": x}) for limit in limits))


@given(st.integers(2, 9), st.integers(2, 9), st.integers(1, 20), st.integers(1, 20))
def test_resized_inputs_stay_valid(batch, length, new_batch, new_length):
    lengths = torch.arange(batch).clamp(1, length - 1).index_fill(0, torch.tensor(0), length)
    tensors = {"mask": torch.arange(length) < lengths[:, None], "positions": torch.arange(length).expand(batch, -1)}
    sizes = {(("mask", 0), ("positions", 0)): new_batch, (("mask", 1), ("positions", 1)): new_length}
    new = next(synthetic.resized(tensors, sizes))
    assert new["mask"].shape == (new_batch, new_length)
    assert new["mask"].any(1).all()
    assert torch.equal(new["positions"], torch.arange(new_length).expand(new_batch, -1))


@pytest.mark.parametrize(
    ("forward", "other"), [(lambda self, x: x.cumsum(2), (2, 7, 4)), (lambda self, x: x @ x, (2, 7, 7))]
)
def test_the_sides_of_a_square_example_are_tied_only_if_the_model_needs_that(forward, other):
    report = export_model(model := module_of(forward), "m.pt2", torch.randn(3, 5, 5), dynamic={"x": [0, 1, 2]})
    assert len(set(report.axes["x"].values())) == len(set(other))
    assert_matches("m.pt2", model, torch.randn(other))
