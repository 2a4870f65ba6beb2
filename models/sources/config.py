"""Typed access to a JSON configuration, with errors that name the setting and its file."""

import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from convserve.engine.errors import ModelError

T = TypeVar("T")


def _is_number(value: object) -> bool:
    """Whether a value is zero, or a number of a size that float32 can multiply and divide by."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return value == 0 or 1e-30 < abs(value) < 1e30


def _is_count(value: Any) -> bool:
    """Whether a value is a positive whole number. 256.0 counts, since that is how Python writes 224 / 0.875."""
    return (type(value) is int or (type(value) is float and value.is_integer())) and value > 0


def _is_list(value: object, valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(valid, value))


class Config:
    """A JSON object. A setting that is absent or null takes its default."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values = values
        self.where = where
        self._asked: set[str] = set()

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path.name} is cut off or is not JSON ({error})") from None
        if not isinstance(values, dict):
            raise ModelError(f"{path.name} does not hold a JSON object")
        return cls(values, path.name)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, expected: str) -> NoReturn:
        raise ModelError(f"{key} in {self.where} is {reprlib.repr(self.values.get(key))}, not {expected}")

    def get(self, key: str, default: T, valid: Callable[[Any], bool], expected: str) -> T:
        self._asked.add(key)
        if key not in self:
            return default
        if not valid(self.values[key]):
            self.refuse(key, expected)
        value: T = self.values[key]
        return value

    def section(self, key: str) -> "Config":
        return Config(self.get(key, {}, lambda value: isinstance(value, dict), "an object"), key)

    def text(self, key: str, default: str = "") -> str:
        return self.get(key, default, lambda value: isinstance(value, str), "a string")

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, lambda value: isinstance(value, bool), "true or false")

    def choice(self, key: str, default: T, options: Collection[T]) -> T:
        listed = list(options)
        return self.get(key, default, listed.__contains__, f"one of {', '.join(map(repr, listed))}")

    def count(self, key: str, default: int) -> int:
        return int(self.get(key, default, _is_count, "a positive integer"))

    def positive(self, key: str, default: float) -> float:
        return self.get(key, default, lambda value: _is_number(value) and value > 0, "a positive number")

    def zero_to_one(self, key: str, default: T) -> float | T:
        return self.get(
            key, default, lambda value: _is_number(value) and 0 <= value <= 1, "a number from 0 to 1"
        )

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """These settings, with `defaults` for those that are absent."""
        return Config(
            {**defaults, **{key: self.values[key] for key in self.values if key in self}}, self.where
        )

    def fraction(self, key: str, default: float) -> float:
        """A positive fraction, which may be a little over 1 but not a percentage."""
        if (value := self.positive(key, default)) > 2:
            self.refuse(key, f"a fraction such as {default}")
        return value

    def counts(self, key: str, default: tuple[int, ...], any_length: bool = False) -> tuple[int, ...]:
        def valid(value: Any) -> bool:
            return _is_list(value, _is_count) and (any_length or len(value) == len(default))

        length = "" if any_length else f"{len(default)} "
        return tuple(map(int, self.get(key, default, valid, f"a list of {length}positive integers")))

    def sides(self, key: str) -> tuple[int, int]:
        """A height and a width, from a setting that is present. One number alone is a square's side."""
        sizes = self.counts(key, (1, 1)) if isinstance(self.values[key], list) else (self.count(key, 1),)
        return sizes[0], sizes[-1]

    def numbers(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        """A list of numbers, or one alone."""
        if _is_number(self.values.get(key)):
            return (self.get(key, 0.0, _is_number, "a number"),)
        return tuple(self.get(key, default, lambda value: _is_list(value, _is_number), "a list of numbers"))

    def ignore(self, *keys: str) -> None:
        self._asked.update(keys)

    @property
    def unread(self) -> list[str]:
        """The settings that nothing has asked for or ignored."""
        return [key for key in self.values if key in self and key not in self._asked]
