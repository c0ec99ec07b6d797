"""Removes a participant from the outputs of `predict`, `watch` and `explain`."""

import csv
import html
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from attune.cohort.ids import format_participant_id, normalize_id
from attune.utils.atomic_io import create_file_atomically
from attune.utils.output_detection import FileKind, detect_file_kind
from attune.utils.staging import remove_stale_staging
from attune_site.inference.watch_state import STATE_FILE_NAME, WatchStateStore

_TABLE_HEADER = re.compile(r'\ufeff?"?participant_id"?([,;\t])')
_TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass
class OutputEraser:
    """Erases one participant from outputs, and counts what it removed.

    Attributes:
        participant_id: The participant, in any spelling.
        pseudonym: The participant's `Tombstones.hash_id`.
        row_count: The number of table rows removed.
        page_count: The number of pages deleted. A scan's page is deleted with its maps.
        remaining_files: The files and tables that still contain the id, in their name or text.
    """

    participant_id: str
    pseudonym: str
    row_count: int = 0
    page_count: int = 0
    remaining_files: list[Path] = field(default_factory=list)

    def erase_output(self, path: Path) -> None:
        """Erase from a table, or from a directory that Attune wrote results to."""
        remove_stale_staging(path if path.is_dir() else path.parent)
        if not path.is_dir():
            self._erase_from_table(path)
            return
        if is_watched := (path / STATE_FILE_NAME).exists():
            store = WatchStateStore(path, path)  # publishes a table that a crash left hidden
            store.remove_participant(self.pseudonym)
            store.save()
        for file in sorted(path.iterdir()):
            if file.suffix in _TABLE_SUFFIXES and file.is_file():
                # `watch` may share its directory with the operator's own tables.
                if not is_watched or detect_file_kind(file) is FileKind.PREDICTIONS:
                    self._erase_from_table(file)
            elif not is_watched:
                self._erase_page(file)

    def _mentions_participant(self, text: str) -> bool:
        participant_id = format_participant_id(self.participant_id)
        spellings = "|".join(map(re.escape, (participant_id, html.escape(participant_id))))
        return bool(re.search(rf"(?<![\w-])(?:{spellings})(?:_ses-|(?![\w-]|\.\d))", text, re.IGNORECASE))

    def _erase_page(self, path: Path) -> None:
        """Delete an index page, or the directory of a scan's page, if the page shows the participant."""
        page = path / f"{path.name}.html" if path.is_dir() else path
        if detect_file_kind(page) is FileKind.PAGE and self._mentions_participant(
            page.read_text("utf-8", "replace")
        ):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
            self.page_count += 1

    def _erase_from_table(self, path: Path) -> None:
        with path.open(newline="", encoding="utf-8", errors="surrogateescape") as stream:
            lines = stream.readlines()
        kept_lines, erased_id = lines, normalize_id(self.participant_id)
        if lines and (header := _TABLE_HEADER.match(lines[0])):
            # The other rows keep their exact text. A quoted cell can span lines.
            reader, kept_lines, start = csv.reader(lines, delimiter=header[1]), [], 0
            for row in reader:
                if start and row and normalize_id(row[0]) == erased_id:
                    self.row_count += 1
                else:
                    kept_lines += lines[start : reader.line_num]
                start = reader.line_num
        if kept_lines != lines:
            _replace_content(path, "".join(kept_lines).encode(errors="surrogateescape"))
        if self._mentions_participant("".join([f"{path.stem}\n", *kept_lines])):
            self.remaining_files.append(path)


def _replace_content(path: Path, content: bytes) -> None:
    """Replace a file's content atomically, and keep its mode and group."""
    status = path.stat()
    with create_file_atomically(path, private=True) as staged_path:
        staged_path.write_bytes(content)
    with suppress(PermissionError):
        os.chown(path, status.st_uid, status.st_gid)
    path.chmod(status.st_mode)
