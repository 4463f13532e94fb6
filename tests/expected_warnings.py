"""Warnings fail tests, except these, which other libraries issue about themselves or about tiny test runs."""

import importlib.util

IGNORED = [
    # Lightning's advice for real runs.
    "ignore:.*does not have many workers",
    "ignore:.*is smaller than the logging interval",
    "ignore:.*Checkpoint directory .* exists and is not empty",
    "ignore:GPU available but not used",
    "ignore:.*`tensorboardX` has been removed as a dependency",
    "ignore:.*defined a `validation_step` but have no `val_dataloader`",
    # Lightning uses a pytree class that torch has deprecated.
    "ignore:.*isinstance.treespec, LeafSpec",
    # Inductor and other libraries call TorchScript when they are imported.
    "ignore:`torch.jit.script(_method)?` is deprecated",
    # So that the tests can run on a newer torch. tests/test_startup.py covers this warning.
    "ignore:lightning_forge has been tested up to torch",
]

if importlib.util.find_spec("jsonargparse"):
    # LightningCLI calls what jsonargparse has deprecated.
    IGNORED.append("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
