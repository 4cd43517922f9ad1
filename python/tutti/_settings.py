"""Turns Python keywords into the text of settings. The library validates them."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta


def encode(settings: Mapping[str, object]) -> list[tuple[str, str]]:
    """None leaves a setting to its variable or its default."""
    return [(key, _text(value)) for key, value in settings.items() if value is not None]


def is_on(key: str, given: Sequence[tuple[str, str]]) -> bool:
    """A flag that is off by default, read as the library reads it: from `given` or its variable."""
    texts = [text for name, text in given if name.strip().lower() == key]
    text = texts[-1] if texts else os.environ.get(f"TUTTI_{key.upper()}", "")
    return text.strip().lower() in ("1", "true", "yes", "on")


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, list | tuple | range | set):
        return ",".join(map(_text, value))
    return str(value)
