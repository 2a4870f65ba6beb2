"""What can go wrong, by whose fault. Every message is one sentence that names the cause."""


class ModelError(Exception):
    """The model cannot be loaded."""


class InputError(ValueError):
    """An image, tensor or option does not suit the model. Other requests are unaffected."""


class DeviceError(RuntimeError):
    """The GPU has faulted. CUDA cannot recover from that, so only a new process can use it again."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ModelError(complaint)
