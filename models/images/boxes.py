"""Draws labelled boxes on a photo, in the colours that the web page uses."""

from PIL import Image, ImageColor, ImageDraw, ImageFont

_TEXT_COLOUR = "#0f0d17"
_LONGEST_LABEL = 40


class BoxPainter:
    """Draws on `photo` in place. Lines and text scale with the photo, so they look alike at any size."""

    def __init__(self, photo: Image.Image) -> None:
        self._photo_width = photo.width
        self._line = max(round(max(photo.size) / 300), 1)
        self._pen, self._font = ImageDraw.Draw(photo), ImageFont.load_default(max(6 * self._line, 11))

    def draw(
        self, box: tuple[float, float, float, float], class_index: int, label: str, score: float
    ) -> None:
        pen, font, line = self._pen, self._font, self._line
        colour = ImageColor.getrgb(f"hsl({int(45.5 + 137.5 * class_index) % 360}, 95%, 65%)")
        left, top, right, bottom = map(round, box)
        pen.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), outline=colour, width=line)
        label = " ".join(label.split())  # Pillow cannot measure text of several lines
        text = f" {label[:_LONGEST_LABEL]}{'...' * (len(label) > _LONGEST_LABEL)} {score:.1%} "
        width, height = pen.textlength(text, font), font.getbbox("Ag")[3] + line
        x, y = max(min(left, self._photo_width - width), 0), top - height if top >= height else top
        pen.rectangle((x, y, x + width, y + height), colour)
        pen.text((x, y), text, _TEXT_COLOUR, font)
