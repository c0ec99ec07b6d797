"""One file per result, so that a long benchmark can resume and several processes can share it."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from attune.utils.atomic_io import write_atomically

Metrics = dict[str, float]


class ResultStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_path(self, *key: object) -> Path:
        return self._directory / f"{'_'.join(map(str, key))}.json"

    def load_metrics(self, *key: object) -> Metrics | None:
        return json.loads(self.get_path(*key).read_text()) if self.get_path(*key).exists() else None

    def compute_if_missing(self, key: Sequence[object], measure: Callable[[], Metrics]) -> None:
        if self.load_metrics(*key) is None:
            write_atomically(self.get_path(*key), json.dumps(measure()))


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()
