"""Without `generate=True`, a cache that is passed in comes out again."""

import inspect

import pytest
import torch

from lightning_forge import ExportError, export_model
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.model.huggingface_cache import with_cache
from tests.exporter.generation import models


def example(model):
    """The fifth token, with the cache of the first four."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    ids = models.prompts(5, [0, 0])[0]
    with torch.no_grad():
        return ids, {"input_ids": ids[:, 4:], name: model(ids[:, :4], use_cache=True)[name]}


@pytest.mark.heavy
@pytest.mark.parametrize("has_mask", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_updated_cache_can_be_fed_back(has_mask):
    model = models.decoder("gpt2")
    ids, call = example(model)
    report = export_model(model, "m.onnx", call | ({"attention_mask": torch.ones_like(ids)} if has_mask else {}))
    assert [spec.name for spec in report.outputs] == ["logits", "present.0.key", "present.0.value"]
    (cache,) = (value for name, value in call.items() if name != "input_ids")
    assert cache.get_seq_length() == 4
    file, state = models.session("m.onnx"), (cache.layers[0].keys, cache.layers[0].values)
    for _ in range(3):
        values = (ids[:, -1:], *state, *[torch.ones_like(ids)] * has_mask)
        feed = dict(zip([spec.name for spec in report.inputs], values, strict=True))
        logits, *state = models.run(file, feed).values()
        torch.testing.assert_close(torch.tensor(logits), model(ids).logits[:, -1:], atol=1e-4, rtol=0)
        ids = torch.hstack([ids, torch.tensor(logits).argmax(2)])


def test_it_also_comes_out_when_the_method_does_not_return_it():
    call = Call((), example(models.decoder("gpt2"))[1])
    for result in (torch.ones(1), (torch.ones(1), torch.ones(2))):
        outputs = with_cache(lambda _, result=result: result, call)
        assert list(outputs) == ["output", "present.0.key", "present.0.value"]
        torch.testing.assert_close(outputs["output"], result)


def test_a_cache_that_counts_in_python_is_refused():
    model = models.decoder("mistral", sliding_window=3)
    with pytest.raises(ExportError, match="DynamicSlidingWindowLayer"):
        export_model(model, "m.onnx", example(model)[1])
