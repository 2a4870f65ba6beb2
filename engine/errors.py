"""The exception classes, by what is at fault: the model, the input or the GPU."""


class ModelError(Exception):
    """The model cannot be loaded."""


class TooLarge(ModelError):
    """The model needs more memory for a tensor than any real model does. No other runtime is tried on it."""


class InputError(ValueError):
    """An image, tensor or option does not suit the model. Other requests are unaffected."""


class DeviceError(RuntimeError):
    """The GPU has faulted. CUDA cannot recover from that, so only a new process can use it again."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ModelError(message)
