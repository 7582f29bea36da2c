from collections.abc import Callable
from typing import Any

def bind(binding: bytes, /) -> Callable[..., int]:
    """Takes a function's address, followed by its signature."""

def pack(descs: list[Any], fields: int, /) -> bytes:
    """Makes an array of ferry_desc from the first three fields of each tuple."""
