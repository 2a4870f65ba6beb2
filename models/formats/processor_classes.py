"""What transformers' image processor classes leave out of their files: their defaults, and rules that have no field.

A folder that loads without transformers needs a row here. A conversion doesn't, as it asks the real processor.
"""

from typing import Any

Fields = dict[str, Any]

_BILINEAR: Fields = {"resample": 2}
_IMAGENET: Fields = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI: Fields = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_SHORTER: Fields = {"default_to_square": False}
_CROPPED = _SHORTER | {"size": 224, "do_center_crop": True}
_MOBILENET = _CROPPED | _BILINEAR | {"size": 256}
_DETR = _SHORTER | _BILINEAR | _IMAGENET | {"size": 800, "max_size": 1333, "do_pad": True}

USUAL: Fields = {
    "do_resize": True,
    "size": {"height": 224, "width": 224},
    "default_to_square": True,
    "resample": 3,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pad": False,
    "pad_size": None,
}
"""The fields that every class has, with their usual defaults."""

DEFAULTS: dict[str, Fields] = {
    "Beit": {},
    "Bit": _CROPPED | _OPENAI,
    "CLIP": _CROPPED | _OPENAI,
    "ConditionalDetr": _DETR,
    "ConvNext": _SHORTER | {"size": 384, "crop_pct": 0.875},
    "DINOv3ViT": _BILINEAR | _IMAGENET,
    "DPT": {"size": 384, "keep_aspect_ratio": False, "ensure_multiple_of": 1, "size_divisor": None},
    "DeformableDetr": _DETR,
    "DeiT": {"size": 256, "do_center_crop": True},
    "Detr": _DETR,
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True, "rescale_offset": False},
    "GLPN": _BILINEAR | {"size_divisor": 32, "do_normalize": False},
    "Levit": _CROPPED | _IMAGENET,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "RTDetr": _SHORTER | _BILINEAR | _IMAGENET | {"size": [640, 640], "do_normalize": False},
    "Segformer": _BILINEAR | _IMAGENET | {"size": 512},
    "Siglip": _SHORTER,
    "Swin2SR": {"do_pad": True, "size_divisor": None},
    "ViT": _BILINEAR,
    "Yolos": _DETR,
}
"""Each class's own fields, and its defaults where they aren't the usual ones. It ignores a file's other fields."""

IN_CODE: dict[str, Fields] = {
    "ConvNext": {"stretches_from": 384},
    "DPT": {"do_center_crop": False, "pad_size": None},
    "GLPN": {"size": None, "do_center_crop": False, "do_pad": False},
    "Levit": {"enlarges_shortest_edge": 256 / 224},
    "MobileViT": {"do_normalize": False},
    "Segformer": {"do_center_crop": False},
    "Swin2SR": {"do_resize": False, "do_center_crop": False, "do_normalize": False, "pads_by_mirror": True},
    "Yolos": {"rounds_as_yolos": True},
}
"""What a class does whatever its file says, written as more fields."""

BY_MODEL_TYPE = {name.lower(): name for name in DEFAULTS} | {"resnet": "ConvNext", "swin": "ViT"}
"""The class that goes with a `model_type` without its underscores, for a file that names none."""
