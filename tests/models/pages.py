"""Pictures of printed text, drawn with Pillow's own font."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tests.models.tasks.tiny import turned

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


def photographed(image, size=(3000, 4000), seed=0):
    """A phone's JPEG of the page on a desk: in perspective, unevenly lit, grainy, and stored on its side."""
    (width, height), (right, bottom), rng = size, image.size, np.random.default_rng(seed)
    corners = np.array([(0.07, 0.05), (0.95, 0.07), (0.97, 0.96), (0.03, 0.94)]) + rng.uniform(
        -0.02, 0.02, (4, 2)
    )
    pairs = list(zip(corners * size, [(0, 0), (right, 0), (right, bottom), (0, bottom)], strict=True))
    rows = [[x, y, 1, 0, 0, 0, -u * x, -u * y] for (x, y), (u, _) in pairs]
    rows += [[0, 0, 0, x, y, 1, -v * x, -v * y] for (x, y), (_, v) in pairs]
    coefficients = np.linalg.solve(rows, [corner[axis] for axis in (0, 1) for _, corner in pairs]).tolist()
    photo = image.transform(
        size, Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR, fillcolor="sienna"
    )
    light = np.linspace(0.95, 0.7, width, dtype=np.float32)[:, None]
    pixels = np.asarray(photo) * light + 4 * rng.standard_normal((height, width, 1), np.float32)
    return turned(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "JPEG")


def scattered_letters(size, seed=0):
    """A picture with a capital of 20 pixels somewhere in each square of 140, and the letters' boxes."""
    image, rng, boxes = Image.new("RGB", size, "white"), np.random.default_rng(seed), []
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(28)
    squares = np.mgrid[20 : size[0] - 100 : 140, 20 : size[1] - 100 : 140].reshape(2, -1).T
    for corner in squares + rng.integers(0, 70, squares.shape):
        draw.text(tuple(corner), letter := rng.choice(list("ABCDEFGHKMNPRSTUVWXYZ")), "navy", font)
        boxes.append(draw.textbbox(tuple(corner), letter, font))
    return image, np.array(boxes)
