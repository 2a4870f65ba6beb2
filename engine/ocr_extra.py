"""The `ocr` extra: OpenCV and pyclipper. They are imported where they are used, so the package works without them."""

from importlib import import_module

from convserve.engine.errors import ModelError


def require_ocr_extra(subject: str, refusal: type[Exception] = ModelError) -> None:
    """Raises `refusal`, whose message starts with `subject`, unless `cv2` and `pyclipper` can be imported."""
    try:
        for module in ("cv2", "pyclipper"):
            import_module(module)
    except ImportError as error:
        raise refusal(
            f"{subject} needs OpenCV and pyclipper ({error}): pip install 'convserve[ocr]'"
        ) from None
