"""Warnings that torch issues when the tests call its exporters and loaders directly."""

IGNORED = [
    # TorchScript is deprecated, and still works.
    r"ignore:`torch\.jit\.\w+` is (deprecated|not supported)",
    # `torch.export.load` maps the archive's read-only bytes.
    "ignore:The given buffer is not writable",
]
