"""Daemon logging to stderr, as text or JSON lines."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum

from attune.utils.text import escape_control_characters


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogFormatter(logging.Formatter):
    def __init__(self, log_format: LogFormat) -> None:
        super().__init__()
        self._as_json = log_format is LogFormat.JSON

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        fields |= {key: value for key in ("site", "round") if (value := getattr(record, key, None))}
        text = super().format(record)
        if self._as_json:
            return json.dumps(fields | {"message": text})
        # Continuation lines are indented, so that a message cannot forge a log entry.
        return f"{time} {record.levelname:7} " + escape_control_characters(text).replace("\n", "\n    ")


def configure_logging(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter(log_format))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in ("attune", "attune_server", "attune_site"):
        logging.getLogger(package).setLevel(logging.INFO)
