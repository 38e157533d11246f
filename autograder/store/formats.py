"""The stored form of the records: each one's fields as JSON, with the format's version.

To change a field, raise `FORMAT`, add a step to `upgrade`, and freeze a folder of the old format
under tests/released.
"""

import json
from dataclasses import asdict
from typing import Any, TypeVar

from pydantic import TypeAdapter

from autograder.store.facts import Student, Term
from autograder.store.published import Published

FORMAT = 3

Document = dict[str, Any]
Record = TypeVar("Record", Student, Term, Published)

_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (Student, Term, Published)
}


def as_json(record: Student | Term | Published) -> str:
    return json.dumps({"format": FORMAT, **asdict(record)})


def from_document(kind: type[Record], document: Document) -> Record:
    """Raises ValueError unless the document has the record's fields and their types."""
    return _ADAPTERS[kind].validate_python(document)
