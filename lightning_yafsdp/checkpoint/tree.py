"""Paths into nested dictionaries and sequences."""

from collections.abc import Iterator
from typing import Any

Keys = tuple[str | int, ...]


def leaves(value: Any, keys: Keys = (), inside: tuple[int, ...] = ()) -> Iterator[tuple[Keys, Any]]:
    """Everything that strings and integers lead to, with those keys."""
    if not isinstance(value, dict | list | tuple):
        yield keys, value
    elif id(value) not in inside:  # A container may hold itself.
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int):
                yield from leaves(child, (*keys, key), (*inside, id(value)))


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))
