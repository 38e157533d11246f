"""HTML that suits light and dark pages alike, from the templates beside this file."""

import functools
import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape


def prose(text: str) -> Markup:
    """Escape `text`, and set what it has in backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


def render(template: str, **values: Any) -> str:
    """Every value is escaped, unless it is `Markup`."""
    return templates("dp_lessons.render").get_template(template).render(**values)


@functools.cache
def templates(package: str) -> Environment:
    """Those in a package's folder `templates`."""
    environment = Environment(
        loader=PackageLoader(package),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["prose"] = prose
    return environment
