"""Reads `course.toml` into one typed object, and says what is wrong with it."""

import re
import tomllib
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError

from autograder.errors import GradingError

DEFAULT_FILE = Path("course.toml")

_Moment = Annotated[datetime, Strict()]
_STRICT = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
_PLAINER = {
    "datetime_type": "must be a date with a time and no quotes, like 2027-02-01T23:59:00",
    "bool_type": "must be true or false, with no quotes",
    "list_type": 'must be a list, like ["one", "another"]',
    "zoneinfo_str": 'must be a zone\'s name, like "Europe/Berlin"',
}


class LessonPolicy(BaseModel):
    model_config = _STRICT

    due: _Moment | None = None
    weight: float = Field(default=1, ge=0, strict=True)
    optional: list[str] = []
    extensions: dict[str, _Moment] = {}


class Policy(BaseModel):
    """The default is no policy. `path` and `text` are the file's, and are not keys."""

    model_config = _STRICT

    timezone: ZoneInfo = ZoneInfo("UTC")
    late_penalty_per_day: float = Field(default=0, ge=0, le=1, strict=True)
    partial_credit: bool = Field(default=False, strict=True)
    extra_lessons: list[Path] = []
    lessons: dict[str, LessonPolicy] = {}

    _path: Path | None = None
    _text: str = ""

    @property
    def path(self) -> Path | None:
        return self._path

    @property
    def text(self) -> str:
        return self._text

    @property
    def own_folders(self) -> list[Path]:
        home = self._path.parent if self._path else Path()
        return [home / folder.expanduser() for folder in self.extra_lessons]

    def refusal(self, key: str, problem: str) -> GradingError:
        return GradingError(f"{self._path or DEFAULT_FILE}: {key} {problem}")

    def in_utc(self, moment: datetime, key: str) -> datetime:
        """A time without an offset is on the clock of `timezone`."""
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=self.timezone)
            if moment.utcoffset() != moment.replace(fold=1).utcoffset():
                raise self.refusal(
                    key,
                    f"is in the hour that {self.timezone} skips or repeats as its clocks change. "
                    "Give another time, or add an offset such as +01:00",
                )
        return moment.astimezone(UTC)


def read_policy(path: Path) -> Policy:
    try:
        return parse_policy(path.read_text(encoding="utf-8-sig"), path.resolve())
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise GradingError(f"cannot read {path}: {cause}") from error


def parse_policy(text: str, path: Path) -> Policy:
    try:
        policy = Policy.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1 if at else -1].strip()
        lacks_seconds = re.search(r"\d[T ]\d\d:\d\d(?!:)", line)
        hint = ". A time needs seconds" if lacks_seconds else ""
        raise GradingError(f"{path} is not valid TOML: {error}: {line}{hint}") from error
    except ValidationError as error:
        raise GradingError(f"{path}: {'; '.join(map(_problem, error.errors()))}") from error
    policy._path, policy._text = path, text
    return policy


def _problem(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden" and error["loc"][-1] in Policy.model_fields:
        return f"{key} is for the whole course: move it above the first [lessons] table"
    if error["type"] == "extra_forbidden":
        known = LessonPolicy if len(error["loc"]) > 1 else Policy
        return f"{key} is not a key that I know; the keys here are {', '.join(known.model_fields)}"
    wanted = _PLAINER.get(error["type"]) or error["msg"].replace("Input should", "must")
    given = f'the text "{error["input"]}"' if isinstance(error["input"], str) else error["input"]
    return f"{key} {wanted}, not {given}"
