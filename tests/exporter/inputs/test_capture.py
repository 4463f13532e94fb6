import collections
import copy
import dataclasses
import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_forge.errors import ExportError
from lightning_forge.exporter import ExportRequest, ExportSettings, Run, notes
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture import Sample, Source, StepError
from lightning_forge.exporter.inputs.capture.recording import CallRecorder, MethodPath, methods_of
from lightning_forge.exporter.pipeline.request import subject_of

X = torch.linspace(-1, 1, 12).reshape(2, 6)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.heads, self.loss = nn.Linear(6, 4), nn.ModuleDict({"a": nn.Linear(4, 6)}), nn.MSELoss()


class Encoder(Parts):
    def forward(self, x):
        return self.encoder(x)


def observed_with(module, steps, samples, device=None, **settings):
    """The subject of an export, and the notes on it. `steps` are functions of the model and a batch, by name."""
    run = Run(samples, device, list(steps), lambda step, model, batch, index: steps[step](model, batch))
    request = ExportRequest.build(module, "m.pt", ExportSettings(**settings), run=run)
    with notes.collected() as found, subject_of(request) as subject:
        return subject, found


def captured(module, step, *batches, **settings):
    samples = [Sample("training_step", Call((batch,))) for batch in batches]
    return observed_with(module, {"training_step": step}, samples, **settings)[0]


def kept(step, batches, **options):
    """The numbers of the batches that are kept."""
    source = Source(step, **options)
    for number, batch in enumerate(batches):
        source.begin(batch, (number, 0))
        source.end()
    return sorted(sample.index[0] for sample in source.samples)


def first_call(*arguments, **settings):
    call = captured(*arguments, **settings).observed[""].calls[0]
    return call.args, dict(call.kwargs)


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=40))
@pytest.mark.heavy
def test_the_kept_batches_show_every_axis_that_varies(shapes):
    batches = [({"x": torch.empty(a, b)}, "text", [torch.empty(c)]) for a, b, c in shapes]
    trained, validated = ([shapes[number] for number in kept(step, batches)] for step in ("training_step", "other"))
    assert (len(trained) <= 6, len(validated) <= 9) == (True, True)
    for axis in range(3):
        sizes = {shape[axis] for shape in shapes}
        assert (len({shape[axis] for shape in trained}) > 1) == (len(sizes) > 1)
        assert {min(sizes), max(sizes)} <= {shape[axis] for shape in validated}


def test_batches_for_calibration_are_spread_over_the_run():
    numbers = kept("training_step", [X] * 5000, calibrates=True)
    assert [number + 1 for number in numbers] == [*range(1, 9), *(2**power for power in range(4, 12))]


def test_the_calls_are_what_the_target_receives():
    batches = [torch.ones(2, length, 6) for length in (3, 3, 5)]
    observed = captured(Encoder(), lambda model, batch: model.forward(x=batch * 2), *batches).observed[""]
    torch.testing.assert_close([call.kwargs["x"] for call in observed.calls], [batch * 2 for batch in batches])


def test_a_step_is_replayed_no_further_than_its_last_real_call():
    def step(model, batch):
        model(batch)
        try:
            model(batch + 1)
        except Exception:
            pytest.fail("the step caught what ends the replay")
        pytest.fail("the step went on")

    sample = Sample("validation_step", Call((X,)), counts=collections.Counter({MethodPath(""): 2}))
    subject, _ = observed_with(Encoder(), {"validation_step": step}, [sample])
    torch.testing.assert_close(subject.observed[""].calls[0].args, (X,))


def test_a_recording_is_invisible_to_signatures_and_copies():
    model = Encoder()
    calls = []
    recording = CallRecorder(methods_of(model, ()), lambda where, call: calls.append(where))
    recording.start()
    twin = copy.deepcopy(model)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    nn.init.zeros_(twin.encoder.weight)
    torch.testing.assert_close(twin(X), twin.encoder.bias.expand(2, 4))
    model(X)
    recording.stop()
    assert calls == [MethodPath("")]
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_one_child_with_weights_is_the_target():
    found = captured(Parts(), lambda model, batch: model.loss(model.heads["a"](batch[:, :4]), batch), X)
    assert found.request.settings.method == "heads.a"


def test_several_children_or_none_are_an_error():
    with pytest.raises(ExportError, match=r"submodules=\['encoder', 'heads.a'\]"):
        captured(Parts(), lambda model, batch: model.heads["a"](model.encoder(batch)), X)
    with pytest.raises(StepError, match=r"no step was seen.*KeyError"):
        captured(Parts(), lambda model, batch: {}[0], X)


@dataclasses.dataclass
class Fields:
    y: torch.Tensor
    x: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "step"),
    [
        ((X.reshape(2, 2, 3), 0), lambda model, batch: model.heads["a"](model.encoder(batch[0].flatten(1)))),
        ({"y": -X, "x": X}, lambda model, batch: None),
        (Fields(-X, X), lambda model, batch: None),
        ([X, -X], lambda model, batch: model.heads["a"](batch[1][:, :4])),
        (X, lambda model, batch: None),
    ],
    ids=["child", "dict", "dataclass", "list", "tensor"],
)
def test_inputs_are_found_for_a_forward_that_the_steps_never_call(batch, step):
    torch.testing.assert_close([*captured(Encoder(), step, batch).observed[""].calls[0].tensors().values()], [X])


def test_a_forward_that_accepts_nothing_in_the_batch_asks_for_inputs():
    with pytest.raises(ExportError, match=r"(?s)never call Encoder\.forward.*`inputs=`"):
        captured(Encoder(), lambda model, batch: None, X[:, :5])


def test_forward_for_export_gets_as_much_of_the_call_of_forward_as_it_takes():
    class Model(Parts):
        def forward(self, x, scale):
            return self.encoder(x) * scale

        def forward_for_export(self, x):
            return self.encoder(x)

    torch.testing.assert_close(first_call(Model(), lambda model, batch: model(batch + 1, 2), X), ((X + 1,), {}))


@pytest.mark.parametrize(("use", "arguments"), [("loss", 1), ("condition", 2), ("needed", 2)])
def test_labels_are_left_out_only_where_they_serve_a_loss(use, arguments):
    class Model(Parts):
        def forward(self, x, targets=None):
            if targets is None and use != "needed":
                return self.encoder(x)
            return self.encoder(x + targets) if use == "condition" else (self.encoder(x), targets.sum())

    assert len(first_call(Model(), lambda model, batch: model(batch, batch), X)[0]) == arguments


@pytest.mark.parametrize(("use", "keys"), [("loss", ["x"]), ("none", ["x"]), ("condition", ["x", "labels"])])
@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_labels_are_left_out_of_a_batch_that_is_passed_whole(use, keys, kind):
    class Model(Parts):
        def forward(self, batch):
            hidden = self.encoder(batch["x"] + batch.get("labels", 0) * (use == "condition"))
            return (hidden, batch["labels"].sum()) if use == "loss" and "labels" in batch else hidden

    batch = kind(x=X, labels=X)
    assert list(first_call(Model(), lambda model, batch: model(batch), batch)[0][0]) == keys
    assert list(batch) == ["x", "labels"]


@pytest.mark.parametrize(
    ("without", "labelled", "is_input"),
    [
        (lambda hidden: hidden, lambda hidden, y: (hidden + y[:, None], y.sum()), True),
        (lambda hidden: hidden, lambda hidden, y: (hidden, hidden * y[:, None]), True),
        (lambda hidden: hidden.sum(), lambda hidden, y: (hidden + y[:, None]).sum(), True),
        (lambda hidden: (hidden[:, -1:], None), lambda hidden, y: (hidden, y.sum()), False),
        (lambda hidden: hidden.softmax(1), lambda hidden, y: (y.sum(), hidden), False),
        (lambda hidden: hidden, lambda hidden, y: (hidden + y[:, None]).sum(), False),
        (lambda hidden: hidden, lambda hidden, y: (hidden, hidden.sum(1) - y, y.sum()), False),
    ],
    ids=["condition", "second output", "always a loss", "last token", "softmax", "only a loss", "loss by row"],
)
@pytest.mark.parametrize("y", [torch.tensor([1, 2]), torch.tensor([0, 0]), torch.tensor([0.5, 0.5])], ids=str)
def test_a_label_that_changes_a_prediction_stays_an_input(without, labelled, is_input, y):
    class Model(Parts):
        def forward(self, x, y=None):
            hidden = self.encoder(x) + torch.rand(())
            return without(hidden) if y is None else labelled(hidden, y)

    steps = {"training_step": lambda model, batch: model(*batch)}
    subject, found = observed_with(Model(), steps, [Sample("training_step", Call(((X, y),)))])
    assert len(subject.observed[""].calls[0].args) == 1 + is_input
    assert [note.split()[0] for note in found.texts] == ([] if is_input else ["`y`"])


@pytest.mark.parametrize(("shift", "arguments"), [(0, 1), (1, 2)], ids=["unused", "condition"])
def test_a_model_that_rejects_other_labels_is_judged_by_its_outputs(shift, arguments):
    class Model(Parts):
        def forward(self, x, targets=None):
            if targets is None:
                return self.encoder(x)
            assert (targets[:, 0] < targets[:, 1]).all()
            return (self.encoder(x) + targets[:, 1:], targets.sum()) if shift else self.encoder(x)

    boxes = torch.tensor([[0.0, 1.0], [0.0, 1.0]])
    assert len(first_call(Model(), lambda model, batch: model(batch, boxes), X)[0]) == arguments


def test_labels_that_the_model_needs_stay_and_its_error_is_quoted():
    class Model(Parts):
        def forward(self, x, labels=None):
            return self.encoder(x), labels.sum()

    steps = {"training_step": lambda model, batch: model(batch, batch)}
    (note,) = observed_with(Model(), steps, [Sample("training_step", Call((X,)))])[1].texts
    assert "`labels` stays an input" in note
    assert "'NoneType' object has no attribute 'sum'" in note


@pytest.mark.gpu
def test_replays_run_where_the_model_trained_and_on_the_cpu_if_that_is_full():
    seen = []

    class Model(Parts):
        def forward(self, x, labels=None):
            seen.append(x.device.type)
            if x.is_cuda and self.is_too_large:
                raise torch.OutOfMemoryError("CUDA out of memory")
            hidden = self.encoder(x * self.scale)
            return hidden if labels is None else (hidden, labels.sum())

    model, samples = Model(), [Sample("training_step", Call((X,)))]
    steps = {"training_step": lambda model, batch: model(batch, batch)}
    model.scale = torch.ones(6, device="cuda")  # as Lightning leaves it when it moves the weights to the CPU
    for model.is_too_large, last in ((False, "cuda"), (True, "cpu")):
        seen.clear()
        observed = observed_with(model, steps, samples, model.scale.device)[0].observed[""]
        assert (seen[0], seen[-1], len(observed.calls[0].args)) == ("cuda", last, 1)
    assert (model.scale.is_cuda, model.encoder.weight.is_cuda) == (True, False)


def remarks(train, validate=None, predict=None):
    """The notes and the warnings."""
    batch = Call(([X + 5, torch.tensor([[0, 1, 2], [2, 3, 1]])],))
    steps = {"training_step": train, "validation_step": validate, "predict_step": predict}
    samples = [Sample(name, batch) for name in list(steps)[:2] if steps[name]]
    model = Encoder()
    model.encoder.register_forward_pre_hook(lambda layer, args: args[0].float().flatten()[None, :6])
    texts = observed_with(model, {name: step for name, step in steps.items() if step}, samples)[1].texts
    return tuple(" ".join(text for text in texts if texts[text] is kind) for kind in (False, True))


def plain_step(model, batch):
    return model(batch[0])


def scaling_step(model, batch):
    return model(batch[0] / batch[0].std())


def test_preprocessing_is_a_warning_in_evaluation_and_a_note_in_training_alone():
    def rearranging_step(model, batch):
        return model(nn.functional.pad(batch[0].double().flip(0)[:, 1:], (0, 1)).float())

    assert remarks(rearranging_step) == ("", "")
    assert remarks(scaling_step, plain_step) == ("", "")
    assert "`training_step` computes `x`" in remarks(scaling_step)[0]
    assert "`validation_step` computes `x`" in remarks(scaling_step, scaling_step)[1]
    assert "`predict_step` computes `x`" in remarks(plain_step, predict=scaling_step)[1]


def test_postprocessing_in_predict_step_is_noted_and_the_step_goes_no_further():
    def saving(model, x):
        model(x).detach().cpu().numpy()
        pytest.fail("the step could have written its predictions")

    assert remarks(plain_step, predict=saving) == ("", "")
    assert remarks(plain_step, predict=lambda model, batch: model(batch[0])[:, 0].cpu()) == ("", "")
    assert "apply `mul` to the result" in remarks(plain_step, predict=lambda model, x: model(x)[:, 0] * 3)[0]


@pytest.mark.parametrize(
    ("make", "is_computed"),
    [
        (lambda ids: ids + 1, True),
        (lambda ids: ids.clamp(max=2), True),
        (lambda ids: ids != 0, True),
        (lambda ids: ids.T.int(), False),
        (lambda ids: nn.functional.pad(ids[:, :-1], (0, 2)), False),
    ],
)
def test_work_on_integers_is_reported_too(make, is_computed):
    warning = remarks(plain_step, lambda model, batch: model(make(batch[1])))[1]
    assert ("`validation_step` computes `x`" in warning) == is_computed
