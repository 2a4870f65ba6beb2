"""Pictures of printed text, drawn with Pillow's own font."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WORDS = "the quick brown fox jumps over a lazy dog while five boxing wizards judge my vow 1024 3.75 Paris"


def sentence(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS.split(), words))


def line(text, size=28, margin=6):
    """A picture that just holds one line."""
    font = ImageFont.load_default(size)
    image = Image.new(
        "RGB", (round(font.getlength(text)) + 2 * margin, round(1.2 * size) + 2 * margin), "white"
    )
    ImageDraw.Draw(image).text((margin, margin), text, "black", font)
    return image


def page(width, height, size=22, columns=1, angle=0):
    """A page in columns, whose lines are of many lengths."""
    image, rng = Image.new("RGB", (width, height), "ivory"), np.random.default_rng(width)
    draw, font, room = ImageDraw.Draw(image), ImageFont.load_default(size), width // columns
    for top in range(size, height - 2 * size, 2 * size):
        for left in range(size, width - size, room):
            words = rng.integers(1, max(room // (3 * size), 2))
            draw.text((left, top), sentence(words, top + left), "navy", font)
    return image.rotate(angle, Image.Resampling.BICUBIC, fillcolor="ivory")
