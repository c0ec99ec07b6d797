"""The result files and directories that the site has written outside its home, so that an erasure finds them."""

import json
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from attune.errors import StorageError
from attune.utils.atomic_io import write_atomically
from attune_site.state_directory import SiteDirectory


class OutputIndex:
    def __init__(self, home: SiteDirectory) -> None:
        self._path = home.root / "outputs.json"
        self._lock = FileLock(home.root / "outputs.lock", mode=0o600)

    def list_paths(self) -> list[Path]:
        try:
            return list(map(Path, json.loads(self._path.read_bytes())["paths"]))
        except FileNotFoundError:
            return []
        except (ValueError, LookupError, TypeError):
            raise StorageError(
                f"{self._path} is damaged. Restore it, or delete it and give `erase` earlier outputs with --results."
            ) from None

    def add_path(self, path: Path) -> None:
        """Call this before writing to `path`."""
        with self._lock:
            if (path := path.resolve()) not in (paths := self.list_paths()):
                self._save_paths([*paths, path])

    def remove_paths(self, removed_paths: Iterable[Path]) -> None:
        with self._lock:
            removed_paths = set(removed_paths)
            self._save_paths([path for path in self.list_paths() if path not in removed_paths])

    def _save_paths(self, paths: Iterable[Path]) -> None:
        # Not a `Record`: pydantic rejects the surrogates in file names that are not UTF-8.
        write_atomically(self._path, json.dumps({"version": 1, "paths": list(map(str, paths))}), private=True)
