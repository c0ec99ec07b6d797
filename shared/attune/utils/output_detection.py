"""Recognize Attune's own outputs: files by their content, directories by a marker file."""

import re
from enum import Enum
from pathlib import Path

from attune.utils.permissions import set_permissions

OUTPUT_MARKER_NAME = ".attune-output"
_HEADER_BYTES = 4096


class FileKind(Enum):
    """A kind of file that Attune writes. The value is its name in error messages."""

    MODEL = "a model"
    PREDICTIONS = "a predictions table"
    WORKLIST = "a worklist"
    PAGE = "a report page"
    BACKUP = "a backup"
    INVITE = "an invite"


# Each pattern matches at the start of a file, as written by any version.
_SIGNATURES = {
    # safetensors: an 8-byte header length, then JSON with the metadata first.
    FileKind.MODEL: re.compile(rb'.{8}\{"__metadata__":\{.*?"attune(?:[._]\w+)?":', re.DOTALL),
    # A spreadsheet program may add a byte order mark and quotes, or change the delimiter.
    FileKind.PREDICTIONS: re.compile(
        rb'(?:\xef\xbb\xbf)?"?participant_id"?[,;\t]"?session_id"?[,;\t]"?(?:prediction|estimate)"?[,;\t]'
        rb"[^\r\n]*\bunusual\b"
    ),
    FileKind.WORKLIST: re.compile(rb'(?:\xef\xbb\xbf)?"?accession_number"?[,;\t]"?study_uid'),
    FileKind.PAGE: re.compile(r"<!doctype html>.*? · Attune</title>".encode(), re.DOTALL),
    # The name of a zip file's first member starts at byte 30.
    FileKind.BACKUP: re.compile(rb"PK\x03\x04.{26}attune\.db", re.DOTALL),
    FileKind.INVITE: re.compile(
        rb'\s*\{\s*"version":\s*\d+,\s*"site":[^{}]*"federation":[^{}]*"token":', re.DOTALL
    ),
}


def detect_file_kind(path: Path) -> FileKind | None:
    """Return the kind of Attune output at `path`, or None for any other or unreadable file."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            header = stream.read(_HEADER_BYTES)
    except OSError:
        return None
    return next((kind for kind, pattern in _SIGNATURES.items() if pattern.match(header)), None)


def mark_output_directory(directory: Path) -> None:
    """Exclude `directory` from cohort discovery in its ancestors. It can still be named as an input."""
    marker = directory / OUTPUT_MARKER_NAME
    if not marker.exists():
        marker.write_text("Attune wrote this directory and skips it when searching a parent for scans.\n")
        set_permissions(marker)


def is_attune_output(path: Path) -> bool:
    """Return whether `path` is a marked directory or a file of a `FileKind`."""
    try:
        return (path / OUTPUT_MARKER_NAME).exists() or detect_file_kind(path) is not None
    except OSError:
        return False
