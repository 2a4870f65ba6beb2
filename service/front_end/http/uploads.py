"""The image files in a body: the body itself, multipart parts, or base64 in JSON.

The body's first bytes tell which. Content-Type is ignored, since clients so often send a wrong one.
"""

import base64
import json
import re

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from convserve.engine.errors import InputError
from convserve.service.front_end.decoders import Upload
from convserve.service.shared.errors import Refusal

_MULTIPART = re.compile(rb"[\r\n]{0,4}--([ -~]{1,200})\r\n")
_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,256}[{\[]")  # in UTF-8 or UTF-16
_DATA_URI = re.compile(r"\s*data:[^,]{0,200},", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_bare_image(body: bytes) -> bool:
    """Whether the body is a JPEG or a PNG itself, and so needs no parsing."""
    return body.startswith((b"\xff\xd8", b"\x89PNG"))


def read_uploads(body: bytes, max_images: int) -> list[Upload]:
    if not body:
        raise InputError("the body is empty: send an image, multipart file parts, or JSON with base64")
    if match := _MULTIPART.match(body):
        return _from_multipart(body, match[1], max_images)
    if _JSON.match(body):
        return _from_json(body, max_images)
    if is_bare_image(body) and b"\0" not in body:
        raise InputError("the image is cut off or has lost bytes, as with `curl -d`: use --data-binary")
    return [Upload(_label(0, 1), body)]


def _label(index: int, count: int, filename: bytes | None = None) -> str:
    label = f"image {index + 1} of {count}"
    return f"{label} ({filename.decode(errors='replace')[:100]!r})" if filename else label


def _check_count(count: int, limit: int) -> None:
    if count > limit:
        raise Refusal(413, f"the request has more images than the limit of {limit}")


def _from_json(body: bytes, max_images: int) -> list[Upload]:
    # Parsed, a body of tiny values is 25 times its size. An image brings one comma, or two as a data URI.
    if body.count(b",") // 2 > max_images:
        message = f'{{"images": [base64, ...]}} with the limit of {max_images} images; tensors go to /v2'
        raise Refusal(413, f"the JSON body has more values than {message}")
    try:
        document = json.loads(body, strict=False)  # "$(base64 photo.jpg)" puts bare line breaks in a string
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    texts = document.get("images") if isinstance(document, dict) else None
    if not isinstance(texts, list) or not texts:
        raise InputError('a JSON body must be {"images": [base64, ...]}, with at least one image')
    if others := sorted(document.keys() - {"images"}):
        raise InputError(f"the JSON key {others[0]!r} is unknown: options go in the query, as in ?top_k=3")
    _check_count(len(texts), max_images)
    return [from_base64(_label(index, len(texts)), text) for index, text in enumerate(texts)]


def from_base64(label: str, text: object) -> Upload:
    if not isinstance(text, str):
        raise InputError(f"{label}: it must be a base64 string")
    if "://" in text[:16]:
        raise InputError(f"{label}: the server fetches no URLs, so send the file itself in base64")
    if prefix := _DATA_URI.match(text):
        text = text[prefix.end() :]
    try:
        digits = text.encode("ascii").translate(_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
        return Upload(label, base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True))
    except ValueError:
        raise InputError(f"{label}: it is not valid base64") from None


def _filename(headers: bytearray) -> bytes | None:
    disposition = re.search(rb"(?im)^content-disposition:(.*)$", headers)
    _, options = parse_options_header(bytes(disposition[1]) if disposition else None)
    field = options.get(b"name", b"").decode(errors="replace")
    if field != "file" and b"filename" not in options:
        raise InputError(f"the form field {field!r} is not a file: options go in the query, as in ?top_k=3")
    return options.get(b"filename")


def _from_multipart(body: bytes, boundary: bytes, max_images: int) -> list[Upload]:
    """The file parts, read with the bare parser: the form parsers above it would spool large files to disk."""
    headers: list[bytearray] = []
    parts: list[list[bytes]] = []
    ended: list[bool] = []

    def begin() -> None:
        headers.append(bytearray())
        parts.append([])
        _check_count(len(parts), max_images)

    try:
        MultipartParser(
            boundary,
            {
                "on_part_begin": begin,
                "on_header_field": lambda data, start, end: headers[-1].extend(data[start:end] + b":"),
                "on_header_value": lambda data, start, end: headers[-1].extend(data[start:end]),
                "on_header_end": lambda: headers[-1].extend(b"\n"),
                "on_part_data": lambda data, start, end: parts[-1].append(data[start:end]),
                "on_end": lambda: ended.append(True),
            },
        ).write(body)
    except FormParserError as error:
        raise InputError(f"the multipart body is malformed: {error}") from None
    if not ended or not parts:
        raise InputError("the multipart body has no file part, or is cut off before its closing boundary")
    return [
        Upload(_label(index, len(parts), _filename(headers[index])), b"".join(part))
        for index, part in enumerate(parts)
    ]
