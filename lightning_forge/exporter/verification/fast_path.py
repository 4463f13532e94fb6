"""Whether the test cases could show the difference that `nn.TransformerEncoder`'s fast path makes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_forge.common.methods import Interceptor
from lightning_forge.exporter import notes
from lightning_forge.exporter.model.interface import Interface
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.verification.cases import TestCase


def check(reference: ReferenceModel, interface: Interface, cases: Sequence[TestCase]) -> None:
    """Warn if an encoder gets a padding mask that hides nothing in any case, as when the model makes it from ids."""
    paths = [path for path, layer in reference.module.named_modules() if _has_fast_path(layer)]
    masks: list[Tensor] = []

    def around(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (mask := args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")) is not None:
            masks.append(mask)
        return method(*args, **kwargs)

    if not paths or not reference.fast_path:
        return
    for case in cases:
        replica = reference.replica()
        for path in paths:
            Interceptor(replica.module.get_submodule(path), "forward", around).install()
        reference.attempt(interface, case.tensors, replica)
        if not masks or any(map(_is_padded_on_the_right, masks)):
            return
    notes.warn(
        "No test case has padding, on which the file may differ from the model. Without gradients, "
        "nn.TransformerEncoder takes a fast path that writes zeros at padded positions, and the file computes them as "
        "training does. Give `check_inputs` with padding to see whether that reaches an output."
    )


def _has_fast_path(layer: nn.Module) -> bool:
    return isinstance(layer, nn.TransformerEncoder) and getattr(layer, "use_nested_tensor", False)


def _is_padded_on_the_right(mask: Tensor) -> bool:
    """The fast path is taken for no other padding."""
    hidden = (mask != 0).int()
    return bool(hidden.any()) and not hidden[..., 0].any() and bool((hidden.diff() >= 0).all())
