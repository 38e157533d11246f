"""Decodes text files whose encoding nobody stated."""

import json

from bs4 import UnicodeDammit


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32 with or without a byte-order mark, or else Windows-1252."""
    if not data:
        return ""
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"])
    return text.unicode_markup or ""
