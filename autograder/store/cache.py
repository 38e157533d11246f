"""Results that can be worked out again. Those of another version of the checks are dropped."""

import json
from pathlib import Path
from typing import Any

from autograder.store.facts import digest
from autograder.store.folder import Folder, remove


class Cache:
    def __init__(self, folder: Folder, fingerprint: str, fresh: bool = False) -> None:
        self._folder = folder
        self._home = folder.state / "cache" / fingerprint[:16]
        for old in folder.state.glob("cache/*"):
            if fresh or old != self._home:
                remove(old)

    def get(self, key: str) -> Any:
        try:
            return json.loads(self._path(key).read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, key: str, value: Any) -> None:
        self._folder.write(self._path(key), json.dumps(value))

    def _path(self, key: str) -> Path:
        return self._home / f"{digest(key)[:32]}.json"
