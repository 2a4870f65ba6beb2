"""Converts a PyTorch model to a folder of ONNX and settings. This is the only package that imports torch.

There are two ways in, and each builds an `original.Original`:

- `sources`, for `convserve convert`, finds out which library a model is from, and that library's `from_*` module builds
  it. `training` reads a checkpoint, `weight_sets` and `fitting` match its weights to the network, `weightless` checks
  its other layers, and `timm_args` or `preprocess_flag` settles the preprocessing. `torchvision_weights` serves
  torchvision's three `from_*` modules. `from_ultralytics` leaves loading and exporting to that library.
- `api`, which is `convserve.export`, takes a live model to `from_module` and its transform to `transforms`, which
  may add a first layer from `grey`.

For transformers, `processors` reads and proves an image processor, and `zero_shot` makes a classifier of `tags`.
`preflight` comes before any of these, and refuses what it can without torch.

`export` writes the folder, and keeps it only if `comparison` finds that its outputs match the original's. `report`
describes the outcome for the user.
"""
