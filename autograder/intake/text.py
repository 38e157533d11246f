"""Decodes text files whose encoding nobody stated."""

import json

from bs4 import UnicodeDammit


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32 with or without a byte-order mark, or else Windows-1252."""
    likely = [json.detect_encoding(data), "cp1252", "latin-1"]
    return (data and UnicodeDammit(data, user_encodings=likely).unicode_markup) or ""
