"""Reads PaddlePaddle's inference models, in both of their formats, without the `paddle` package."""
