"""Pieces of HTML that suit light and dark pages alike."""

import re
from html import escape


def prose(text: str) -> str:
    """Escape `text`, and set what it has in backticks as code."""
    return re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(text))


def card(colour: str, body: str, style: str = "") -> str:
    """A box with a translucent tint, whose text keeps the page's colour."""
    tint = f"border-left:4px solid {colour};background:{colour}18;padding:.5em .8em"
    return f'<div class="dp-lessons" style="{tint};{style}">{body}</div>'
