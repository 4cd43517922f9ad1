"""Turns Python keywords into the text of settings. The library validates them."""

from collections.abc import Mapping
from datetime import timedelta


def encode(settings: Mapping[str, object]) -> list[tuple[str, str]]:
    """None leaves a setting to its variable or its default."""
    return [(key, _text(value)) for key, value in settings.items() if value is not None]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, list | tuple | range | set):
        return ",".join(map(_text, value))
    return str(value)
