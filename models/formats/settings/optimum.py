"""Reads the transformers configuration that Optimum's exporter leaves beside an ONNX file."""

from pathlib import Path

from convserve.models.formats import image_processor
from convserve.models.formats.labels import read_task
from convserve.models.sources.config import Config


def saved_settings(folder: Path) -> dict[str, object]:
    """What a folder's image processor and config.json say, in the terms of our own settings file."""
    path = folder / "config.json"
    config = Config.read(path) if path.exists() else Config({}, path.name)
    processor = Config.read(folder / image_processor.FILE)
    settings = dict(image_processor.read_image_processor(processor, config.text("model_type")).values)
    classes = str(config.values.get("architectures"))
    if labels := config.section("id2label").values:
        settings["labels"] = labels
    if "ForImageClassification" in classes:
        settings["task"] = read_task(config)
        if config.text("problem_type") == "multi_label_classification":
            settings["scores"] = "sigmoid"
    elif "ForSemanticSegmentation" in classes:
        settings["task"] = "segmentation"
    return settings
