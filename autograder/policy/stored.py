"""An output folder remembers its policy, so that no later command loses it by leaving it out."""

import json
from collections.abc import Callable
from pathlib import Path

from autograder.errors import GradingError
from autograder.policy.file import DEFAULT_FILE, Policy, parse_policy, read_policy
from autograder.store.folder import Folder
from autograder.store.formats import FORMAT


def _record(folder: Folder) -> Path:
    return folder.state / "policy.json"


def last_used(folder: Folder) -> tuple[str, str]:
    """The file's path and its text at that time. Both are empty if there was none."""
    try:
        stored = json.loads(_record(folder).read_bytes())
        return stored["path"], stored["text"]
    except (FileNotFoundError, NotADirectoryError):
        return "", ""
    except (ValueError, KeyError, TypeError) as error:
        advice = "Delete it, and name your course file with --course"
        raise GradingError(f"{_record(folder)} is damaged. {advice}") from error


def remember(folder: Folder, policy: Policy) -> None:
    if policy.path:
        stored = {"format": FORMAT, "path": str(policy.path), "text": policy.text}
        folder.write(_record(folder), json.dumps(stored))
    else:
        _record(folder).unlink(missing_ok=True)


def policy_for(folder: Folder, given: Policy | None, say: Callable[[str], None]) -> Policy:
    """The given one, or else that of the folder's last command."""
    name, text = last_used(folder)
    if given is None and name:
        if (path := Path(name)).exists():
            given = read_policy(path)
        elif path == DEFAULT_FILE.resolve():
            say(f"{path} has been removed, so its rules no longer apply.")
        else:
            say(f"{path} is gone, so a copy is used. To end its rules, pass an empty --course.")
            given = parse_policy(text, path)
    if given and given.path:
        say(f"Rules: {given.path}")
    return given or Policy()
