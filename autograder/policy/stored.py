"""An output folder remembers its policy, so that no later command loses it by leaving it out."""

import json
from collections.abc import Callable
from pathlib import Path

from autograder.errors import GradingError
from autograder.policy.file import DEFAULT_FILE, Policy, parse_policy, read_policy
from autograder.store.folder import Folder
from autograder.store.formats import FORMAT


def last_used(folder: Folder) -> Policy:
    """As the file was at the folder's last command."""
    try:
        stored = json.loads(_record(folder).read_bytes())
        return parse_policy(stored["text"], Path(stored["path"]))
    except (FileNotFoundError, NotADirectoryError):
        return Policy()
    except (ValueError, KeyError, TypeError) as error:
        advice = "Delete it, and name your course file with --course"
        raise GradingError(f"{_record(folder)} is damaged. {advice}") from error


def remember(folder: Folder, policy: Policy) -> None:
    if policy.path:
        stored = {"format": FORMAT, "path": str(policy.path), "text": policy.text}
        folder.write(_record(folder), json.dumps(stored))
    else:
        _record(folder).unlink(missing_ok=True)


def policy_for(folder: Folder, named: Policy | None, say: Callable[[str], None]) -> Policy:
    """The one that was named, or else the folder's own, or else that in the working folder."""
    policy = named or _of_the_term(folder, say)
    if policy.path:
        say(f"Rules: {policy.path}")
    return policy


def _of_the_term(folder: Folder, say: Callable[[str], None]) -> Policy:
    last, default = last_used(folder), DEFAULT_FILE.resolve()
    if last.path is None:
        return read_policy(DEFAULT_FILE) if default.exists() else Policy()
    if last.path != default and default.exists():
        say(f"{DEFAULT_FILE} is not this term's course file. To switch to it, pass --course.")
    if last.path.exists():
        return read_policy(last.path)
    if last.path == default:
        say(f"{last.path} has been removed, so its rules no longer apply.")
        return Policy()
    say(f"{last.path} is gone, so a copy is used. To end its rules, pass an empty --course.")
    return last


def _record(folder: Folder) -> Path:
    return folder.state / "policy.json"
