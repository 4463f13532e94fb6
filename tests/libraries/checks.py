"""What every stock model must do: train as it does eagerly, and leave a file that plain ONNX Runtime serves."""

import copy
import dataclasses
import inspect
import os
import warnings
from collections.abc import Mapping

import lightning.pytorch as pl
import onnxruntime
import pytest
import torch

from lightning_forge import Compile, Export, ForgeWarning, MetaInit

# These libraries issue many warnings of their own. Ours are collected by `train`.
MARKS = [pytest.mark.slow, pytest.mark.inductor, pytest.mark.filterwarnings("ignore")]
BACKEND = os.environ.get("TEST_BACKEND", "inductor")
PATH = "model.onnx"
TRAINER = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Run(pl.Callback):
    """Keeps the losses of a fit, and the module and the callbacks that took part in it, which may be copies."""

    def __init__(self):
        self.losses, self.warnings = [], []

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return Run, ()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def on_fit_end(self, trainer, pl_module):
        self.module = pl_module
        self.callbacks = {type(callback): callback for callback in trainer.callbacks}


def train(fit, **export_settings):
    """Call `fit(callbacks)` without our callbacks and with all three, compare the losses, and return the second run."""
    eager, run = Run(), Run()
    pl.seed_everything(0, verbose=False)
    fit([eager])

    pl.seed_everything(0, verbose=False)
    torch.compiler.reset()
    export = Export(PATH, on_failure="warn", **export_settings)
    # Inductor's own random numbers match eager's only in distribution.
    with torch._inductor.config.patch(fallback_random=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ForgeWarning)
        fit([MetaInit(), Compile(backend=BACKEND), export, run])
    run.warnings = [str(warning.message) for warning in caught if issubclass(warning.category, ForgeWarning)]

    compiled = run.callbacks[Compile].report
    print(eager.losses, run.losses, compiled, *run.callbacks[Export].reports, *run.warnings, sep="\n")
    assert len(eager.losses) >= 2
    assert run.losses == pytest.approx(eager.losses, rel=1e-3)
    assert compiled.graphs > 0
    return run


def assert_serves(run, *arguments, method=None):
    """The file gives what the trained module gives for these arguments."""
    assert os.path.exists(PATH), run.warnings[-1]
    method = method or run.module.forward
    tensors = dict(named_tensors(inspect.signature(method).bind(*arguments).arguments))
    session = onnxruntime.InferenceSession(PATH, providers=["CPUExecutionProvider"])
    actual = session.run(None, {spec.name: tensors[spec.name].numpy() for spec in session.get_inputs()})

    run.module.eval()
    with torch.no_grad():
        expected = [tensor for _, tensor in named_tensors(method(*arguments))]
    assert any(tensor.numel() for tensor in expected)
    torch.testing.assert_close([torch.from_numpy(array) for array in actual], expected, rtol=1e-3, atol=1e-4)


def assert_refused(run, reason):
    """No file was written, and the user was told this reason."""
    assert not os.path.exists(PATH)
    assert reason in run.warnings[-1]


def stock_exporter_serves(module, example, fresh, *, dynamo):
    """Whether `torch.onnx.export`, given the tensors `example`, writes a file that is right for the tensors `fresh`."""
    names = [f"input_{index}" for index in range(len(example))]
    axes = [range(tensor.ndim) for tensor in example]
    if dynamo:
        options = {"dynamic_shapes": [dict.fromkeys(indices, torch.export.Dim.AUTO) for indices in axes]}
    else:
        options = {"dynamic_axes": dict(zip(names, map(list, axes), strict=True))}
    expected = module.eval()(*fresh).detach()
    try:
        torch.onnx.export(module, example, "stock.onnx", input_names=names, dynamo=dynamo, verbose=False, **options)
        session = onnxruntime.InferenceSession("stock.onnx", providers=["CPUExecutionProvider"])
        (actual,) = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, fresh, strict=True)})
        torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=1e-3, atol=1e-4)
    except Exception as error:
        print(f"torch.onnx.export(dynamo={dynamo}): {error}")
        return False
    return True


def arguments_of_forward(module, predict):
    """Return what a library passes to `module` when `predict()` is called."""
    calls = []
    with module.register_forward_pre_hook(lambda _, arguments: calls.append(copy.deepcopy(arguments))):
        predict()
    return calls[0]


def named_tensors(value, name=""):
    """Yield each tensor in `value` under the name that the manual gives it: `batch["image"]` is `batch_image`."""
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    if hasattr(value, "_asdict"):
        children = value._asdict()
    elif isinstance(value, list | tuple):
        children = dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "to_dict"):
        children = value.to_dict()
    else:
        children = value if isinstance(value, Mapping) else {}
    for key, child in children.items():
        yield from named_tensors(child, f"{name}_{key}" if name else str(key))
