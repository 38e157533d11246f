"""Reads the rows of a CSV file or a workbook, within limits."""

import csv
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path

from autograder.errors import GradingError
from autograder.intake.files import MEGABYTE
from autograder.intake.text import decode

Rows = dict[int, list[str]]  # those that are not empty, by their line

MAX_FILE = 8 * MEGABYTE
MAX_UNPACKED = 32 * MEGABYTE
MAX_ROWS = 20_000
_MAX_COLUMNS = 2_000
_LAST_ROW = 1_048_576  # of any workbook


def read_tables(path: Path) -> list[Rows]:
    """Each sheet of a workbook, or a text file split at each usual delimiter."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE + 1)
    except OSError as error:
        raise GradingError(f"cannot read the roster {path}: {error.strerror}") from error
    if len(data) > MAX_FILE:
        raise _too_large(path, f"{MAX_FILE // MEGABYTE} MB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _sheets(data, path)
    text = decode(data).replace("\x1a", "").replace("\0", "")
    try:
        return [_split(text, delimiter, path) for delimiter in ",;\t|"]
    except csv.Error as error:
        raise GradingError(f"the roster {path} is not valid CSV: {error}") from error


def _split(text: str, delimiter: str, path: Path) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return _rows(((reader.line_num, row) for row in reader), path)


def _sheets(data: bytes, path: Path) -> list[Rows]:
    import openpyxl  # slow to load

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as package:
            if sum(entry.file_size for entry in package.infolist()) > MAX_UNPACKED:
                raise _too_large(path, f"{MAX_UNPACKED // MEGABYTE} MB when unpacked")
        tables = []
        with warnings.catch_warnings(action="ignore"):  # about styles and other things unused
            for sheet in openpyxl.load_workbook(io.BytesIO(data), True, data_only=True).worksheets:
                sheet.reset_dimensions()  # one formatted cell can stretch them to a million rows
                values = itertools.islice(sheet.iter_rows(values_only=True), _LAST_ROW)
                cells = ((line, _texts(row)) for line, row in enumerate(values, 1) if row)
                tables.append(_padded(_rows(cells, path)))
        return tables
    except GradingError:
        raise
    except Exception as error:
        raise GradingError(
            f"the roster {path} is not a workbook that I can read; save it as CSV or .xlsx"
        ) from error


def _texts(row: tuple[object, ...]) -> list[str]:
    return ["" if value is None else str(value) for value in row[:_MAX_COLUMNS]]


def _padded(rows: Rows) -> Rows:
    width = max(map(len, rows.values()), default=0)
    return {line: row + [""] * (width - len(row)) for line, row in rows.items()}


def _rows(numbered: Iterable[tuple[int, list[str]]], path: Path) -> Rows:
    rows = {}
    for line, row in numbered:
        if "".join(row).strip():
            rows[line] = row
        if len(rows) > MAX_ROWS:
            raise _too_large(path, f"{MAX_ROWS:,} rows")
    return rows


def _too_large(path: Path, limit: str) -> GradingError:
    return GradingError(f"the roster {path} is over the limit of {limit}. Is it the right file?")
