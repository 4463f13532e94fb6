"""Telling kinds of module apart, without importing the libraries that define them."""

import sys
from typing import Any

from torch import nn

STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def is_lightning_module(module: nn.Module) -> bool:
    """Whether `module` has a LightningModule's steps and logging."""
    return all(hasattr(type(module), name) for name in (*STEPS, "log", "log_dict", "automatic_optimization"))


def is_metric(module: nn.Module) -> bool:
    """Whether `module` is a torchmetrics `Metric` or `MetricCollection`."""
    library: Any = sys.modules.get("torchmetrics")
    return library is not None and isinstance(module, library.Metric | library.MetricCollection)


def is_wrapper_with_hooks(module: nn.Module) -> bool:
    """Whether `module` is a wrapper whose `forward` gathers shards or checkpoints, and must stay out of graphs."""
    names = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return any(name in module._modules for name in names)
