"""The errors and the warning that this package raises."""


class ForgeError(RuntimeError):
    """Base class of the errors raised by `lightning_forge`."""


class MaterializeError(ForgeError):
    """A deferred model could not be filled, or was used before it was."""


class CompileError(ForgeError):
    """A model could not be compiled, or its compiled form differs from eager."""


class StrategyError(ForgeError):
    """The Trainer's strategy does not support what was asked."""


class ExportError(ForgeError):
    """A model could not be exported, or the file differs from the model."""


class ForgeWarning(UserWarning):
    """Category of the warnings issued by `lightning_forge`."""
