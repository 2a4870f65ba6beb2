"""`Detector`: how to read a detector's output."""

from dataclasses import dataclass
from typing import Literal

Layout = Literal[
    "yolov5",
    "yolov7",
    "yolov7 table",
    "yolov8",
    "yolov10",
    "yolox",
    "yolo-nas",
    "yolo-nas table",
    "detr",
    "rtdetr",
    "rtdetr by class",
    "torchvision",
    "db",
]
"""The layouts of a detector's output, each named after the network that introduced it.

A name with a space is another form of that network's output. Settings don't name those, since the output shows them.
"""

MIN_TILE = 32
MAX_TILES = 1024
"""For one photo. 64 megapixels have about 1,000 tiles of 320 pixels."""
MAX_REGIONS = 4096
"""The most that one photo may send to a pipeline's second model. A dense page has a few hundred lines."""
MAX_TILED_BOXES = 4 * MAX_REGIONS
"""Bounds the work of merging the boxes of one photo's tiles."""


@dataclass(frozen=True)
class Detector:
    """How to read a detector's output, and the defaults of a request."""

    layout: Layout
    classes: int
    """0 if unknown, as for an output that already holds final detections and no per-class scores."""
    corners: bool = False
    """Whether a box is left, top, right and bottom, and not a centre and a size."""
    oriented: bool = False
    """Whether its boxes may be slanted. In a YOLO's output, an angle then follows the classes."""
    keypoints: tuple[int, int] | None = None
    """How many keypoints follow the classes, and the numbers in each: x, y in the input's pixels, and any score."""
    prototypes: str = ""
    """For instance masks, the output [batch, prototypes, height, width]. Their coefficients follow the classes."""
    every_class: bool = False
    """Whether an anchor may give a box for each class, and not only for its best."""
    objectness_alone: bool = False
    """Whether a box's score is its objectness alone. YOLOv7 never trains the class score of a one-class model."""
    across_classes: bool = False
    """Whether a box suppresses those of other classes too."""
    strides: tuple[int, ...] = ()
    """For YOLOX, whose boxes are relative to the cells of these grids."""
    boxes: str = ""
    """The output that has the boxes, if the main output has only the scores."""
    class_indices: str = ""
    """The output that has each box's class, if there is a separate one."""
    keypoints_output: str = ""
    """The output [batch, boxes, keypoints, 3], if the keypoints have a separate one."""
    threshold: float = 0.25
    iou: float | None = 0.7
    """The IoU threshold of non-maximum suppression, or None for a network that was trained to need none."""
    max_detections: int = 300
    max_tiled_detections: int = MAX_REGIONS
    """In place of `max_detections` with tiles, which find far more than the libraries' defaults allow for."""
    tile: int = 0
    """The side of the tiles that it looks at as well as the whole photo, in the photo's pixels. 0 for none."""
    pixel_threshold: float = 0.3
    """In a text detector's map, the probability that a pixel of text exceeds."""
    dilate: bool = True
    """Whether those pixels are dilated by 2×2, which joins the parts of a line that nearly touch."""
    unclip_ratio: float = 1.6
    """A line grows on every side by its area, times this, over its perimeter."""

    @property
    def finds_text(self) -> bool:
        """Whether its output is a map of where text is, from which the host finds the lines."""
        return self.layout == "db"

    @property
    def needs_fp32(self) -> bool:
        """Whether fp16's usual error, of about 1e-3, changes its answers. docs/accuracy.md has the measurements.

        A keypoint is an offset times a stride, and a mask's edge is where a long sum crosses zero. torchvision's
        detectors choose among many near ties, and an R-CNN then scores other regions than it would have.
        """
        return bool(self.keypoints or self.prototypes) or self.layout == "torchvision"
