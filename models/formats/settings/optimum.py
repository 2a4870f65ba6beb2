"""Reads the transformers configuration that Optimum's exporter leaves beside an ONNX file."""

from pathlib import Path

from convserve.models.formats import image_processor
from convserve.models.formats.transformers_classes import class_name_in, head_of, output_settings
from convserve.models.sources.config import Config


def saved_settings(folder: Path) -> dict[str, object]:
    """What a folder's image processor and config.json say, in the terms of our own settings file."""
    path = folder / "config.json"
    config = Config.read(path) if path.exists() else Config({}, path.name)
    processor = Config.read(folder / image_processor.FILE)
    settings = dict(image_processor.read_image_processor(processor, config.text("model_type")).values)
    name, labels = class_name_in(config), config.section("id2label").values
    head = head_of(name)
    if labels and not (head and head.task == "image"):
        settings["labels"] = labels
    if head and head.task != "embedding":  # Optimum chooses its own outputs for a model without a head
        settings |= output_settings(config, len(labels))
    if settings.get("task") != "detection" and settings.get("scores") != "sigmoid":
        settings.pop("scores", None)  # the graph shows whether it ends in its own softmax
    return settings
