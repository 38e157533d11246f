"""Compares names, headings and numbers as people and spreadsheets write them."""

import re
import unicodedata


def plain(text: str) -> str:
    """Letters and digits only, without case or accents."""
    return "".join(c for c in unicodedata.normalize("NFKD", text).casefold() if c.isalnum())


def name_words(name: str) -> list[str]:
    return [word for word in map(plain, re.split(r"[\s,._]+", name)) if word]


def as_number(text: str) -> float | None:
    """A grade or a maximum, with a decimal point or comma, as in 87.5, 87,50 or 1,000.00."""
    found = re.fullmatch(r"(-?\d+(?:[,. ]\d{3}(?=[,. ]))*)(?:[.,](\d+))?", text.strip())
    if not found:
        return None
    return float(f"{re.sub(r'[,. ]', '', found[1])}.{found[2] or 0}")
