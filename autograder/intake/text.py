"""Decodes text files whose encoding nobody stated."""

import codecs
import json


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32 with or without a byte-order mark, or else Windows-1252."""
    for encoding in (json.detect_encoding(data), "cp1252"):
        try:
            return data.decode(encoding).lstrip("\ufeff")
        except UnicodeDecodeError:
            data = data.removeprefix(codecs.BOM_UTF8)
    return data.decode("latin-1")
