"""Packed sequences for `torch.export`, which cannot trace them: their layout depends on the lengths' values.

While tracing, a sequence stays padded and carries its lengths, and recurrent layers give the padding no effect.

Workaround for torch>=2.11 (packed_sequence): https://github.com/pytorch/pytorch/issues/171978
"""

import contextlib
import functools
import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from lightning_forge.common import edits
from lightning_forge.exporter import _torch
from lightning_forge.exporter.tracing import workarounds

_SATURATED = 1e4  # an input at which a gate is exactly open or shut


class _Padded(NamedTuple):
    """In the place of a `PackedSequence`. The steps are time-major, and not called `data`, which has another layout."""

    steps: Tensor
    lengths: Tensor

    def present(self) -> Tensor:
        return (torch.arange(self.steps.shape[0])[:, None] < self.lengths).view(
            *self.steps.shape[:2], *[1] * (self.steps.ndim - 2)
        )


def is_involved(error: BaseException) -> bool:
    """Whether tracing raised `error` while torch packed, ran or padded a sequence."""
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)}
    return bool(files & {rnn.__file__, nn.modules.rnn.__file__})


def kept_padded(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Replace torch's packing functions, also where the model's own files have imported them by name."""
    layers = [layer for layer in module.modules() if type(layer).forward in (nn.LSTM.forward, nn.GRU.forward)]
    replacements = {id(rnn.pack_padded_sequence): _pack, id(rnn.pad_packed_sequence): _pad}
    functions = [
        (namespace, name, replacements[id(value)])
        for namespace in ([vars(rnn), *workarounds.model_namespaces(module)] if layers else [])
        for name, value in namespace.items()
        if id(value) in replacements
    ]
    forwards = [(vars(layer), "forward", functools.partial(_forward, layer, layer.forward)) for layer in layers]
    return edits.applied([*functions, *forwards])


def _pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> _Padded:
    return _Padded(input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths).long())


def _pad(
    sequence: _Padded, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    steps = torch.where(sequence.present(), sequence.steps, padding_value)
    if total_length is None:
        steps = steps.index_select(0, torch.arange(_torch.as_size(sequence.lengths.max(), steps.shape[0])))
    else:
        beyond = torch.cat([steps, torch.full_like(steps[:1], padding_value)])
        steps = beyond.index_select(0, torch.arange(total_length).clamp(max=steps.shape[0]))
    return steps.transpose(0, 1) if batch_first else steps, sequence.lengths


def _forward(layer: Any, stock: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, _Padded):
        return stock(input, hx)
    steps, lengths = input
    is_lstm, present = isinstance(layer, nn.LSTM), input.present()
    time = torch.arange(steps.shape[0])[:, None]
    mirror = torch.where(time < lengths, lengths - 1 - time, time)  # reverses each row within its length
    directions = 2 if layer.bidirectional else 1
    if hx is None:
        zeros = steps.new_zeros(layer.num_layers * directions, steps.shape[1], layer.hidden_size)
        hx = (zeros, zeros) if is_lstm else zeros
    steps, hidden, cells = torch.where(present, steps, 0), [], []
    for depth in range(layer.num_layers):
        outputs = []
        for backwards in range(directions):
            index = depth * directions + backwards
            weights, source = layer.all_weights[index], _at(steps, mirror) if backwards else steps
            options = (layer.bias, 1, 0.0, False, False, False)
            if is_lstm:
                # One more feature marks the padding, and there shuts the input gate and opens the forget gate.
                gates = weights[0].new_tensor([-_SATURATED, _SATURATED, 0, 0]).repeat_interleave(layer.hidden_size)
                weights = [torch.cat([weights[0], gates[:, None]], 1), *weights[1:]]
                source = torch.cat([source, (~present).to(source.dtype)], 2)
                output, _, cell = torch.lstm(source, [part[index : index + 1] for part in hx], weights, *options)
                cells.append(cell)
            else:
                output, _ = torch.gru(source, hx[index : index + 1], weights, *options)
            hidden.append(_at(output, lengths[None] - 1))
            outputs.append(_at(output, mirror) if backwards else output)
        steps = torch.cat(outputs, 2)
    return _Padded(steps, lengths), (torch.cat(hidden), torch.cat(cells)) if is_lstm else torch.cat(hidden)


def _at(steps: Tensor, times: Tensor) -> Tensor:
    return steps.gather(0, times[..., None].expand(-1, -1, steps.shape[2]))
