"""The server's options. Each field is a flag, `--max-queue`, and a variable, `CONVSERVE_MAX_QUEUE`."""

import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
MEGABYTE = 2**20


class SettingsError(ValueError):
    """An option has a value that the server cannot start with."""


def _number(kind: type[int | float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most or value == math.inf:
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"a {'whole ' if kind is int else ''}number {bounds}")
        return value

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def switch(text: str) -> bool:
    return _one_of("1", "true", "yes", "on", "0", "false", "no", "off")(text) in ("1", "true", "yes", "on")


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", text):
        raise ValueError("auto, cpu, cuda or cuda:N")
    return text


def _input_size(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*(, *[1-9][0-9]*){2}", text):
        raise ValueError("channels, height and width, such as 3,224,224")
    return tuple(map(int, text.split(",")))


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise ValueError("a folder that exists")
    return Path(text)


def _text(text: str) -> str:
    if not text.strip():  # an unset shell variable must not switch the key off, or listen everywhere
        raise ValueError("some text")
    return text.strip()


_count, _seconds = _number(int, 1), _number(float, 0.001)


def _option(default: Any, parse: Callable[[str], object], metavar: str | None, help: str) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


@dataclass(frozen=True)
class Settings:
    models: Sequence[str] = ()
    """Each `MODEL` or `NAME=MODEL`."""

    host: str = _option("127.0.0.1", _text, "HOST", "the address to listen on; 0.0.0.0 for all")
    port: int = _option(8000, _number(int, 0, 65535), "PORT", "0 takes a free one")

    device: str = _option("auto", _device, "DEVICE", "auto, cpu, cuda or cuda:N")
    input_size: tuple[int, int, int] | None = _option(
        None, _input_size, "C,H,W", "in place of the checkpoints' own"
    )
    max_batch_size: int = _option(32, _count, "N", "the most images in one run")
    no_tune: bool = _option(False, switch, None, "choose kernels without timing them on this GPU")
    no_check: bool = _option(False, switch, None, "do not compare the GPU's answer with the CPU's")
    decode_threads: int | None = _option(None, _count, "N", "for each model (default: one for each core)")

    max_queue: int = _option(128, _count, "N", "requests waiting for each model; more get 503")
    timeout: float = _option(30, _seconds, "SECONDS", "a request's deadline; later it gets 504")
    max_body_mb: float = _option(32, _number(float, 0.001), "MB", "a body, as sent and decompressed")
    max_images: int = _option(128, _count, "N", "images in one request")
    max_rows: int = _option(1024, _count, "N", "the batch size of one request's tensors")
    max_pixels: int = _option(64_000_000, _count, "N", "an image's pixels, before and after resizing")
    max_inflight_mb: float = _option(512, _number(float, 0.001), "MB", "all bodies held; more get 503")
    max_inflight_pixels: int = _option(128_000_000, _count, "N", "pixels being decoded; more wait")

    grace: float = _option(2, _number(float, 0), "SECONDS", "how long to go on accepting after SIGTERM")
    hang_timeout: float = _option(120, _seconds, "SECONDS", "one batch or image that fails liveness")

    api_key: str | None = _option(None, _text, "KEY", "require `Authorization: Bearer KEY`")
    allow_load: bool = _option(False, switch, None, "let clients load, reload and unload models")
    model_dir: Path | None = _option(None, _folder, "FOLDER", "where clients may load models from")  # noqa: RUF009

    log_format: str = _option("text", _one_of("text", "json"), "FORMAT", "text or json")
    log_level: str = _option(
        "info", _one_of("debug", "info", "warning", "error"), "LEVEL", "warning omits the line per request"
    )

    def __post_init__(self) -> None:
        if self.model_dir and not self.allow_load:
            raise SettingsError("--model-dir needs --allow-load: its models load when a client asks")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * MEGABYTE)

    @classmethod
    def read(cls, flags: Mapping[str, Any], environment: Mapping[str, str]) -> "Settings":
        """Flags win over variables, and an empty variable counts as unset."""
        values: dict[str, Any] = {}
        for option in OPTIONS:
            origin, text = flag(option.name), flags.get(option.name)
            if text is None:
                origin = variable(option.name)
                text = environment.get(origin, "").strip()
                # Kubernetes sets CONVSERVE_PORT=tcp://10.0.0.1:80 in every pod near a Service of our name.
                if not text or (option.name == "port" and "://" in text):
                    continue
            try:
                values[option.name] = option.metadata["parse"](text)
            except ValueError as expected:
                raise SettingsError(f"{origin} must be {expected}, not {text!r}") from None
        models = flags.get("models") or _words(environment.get(variable("models"), ""))
        return cls(models or ([] if "model_dir" in values else [DEFAULT_MODEL]), **values)


OPTIONS = [option for option in fields(Settings) if option.metadata]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "CONVSERVE_" + name.upper()


def _words(text: str) -> list[str]:
    """Separated by spaces or commas, unless quoted."""
    words = shlex.shlex(text, posix=True)
    words.whitespace += ","
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        return list(words)
    except ValueError:
        raise SettingsError(f"{variable('models')} has an unclosed quotation mark") from None
