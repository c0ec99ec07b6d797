import json
import logging

from attune.service.logging_setup import LogFormat, LogFormatter


def test_message_cannot_forge_log_entry():
    record = logging.makeLogRecord({"msg": "one\n2027 INFO two\x1b[2J", "levelname": "INFO", "site": "north"})
    assert LogFormatter(LogFormat.TEXT).format(record).endswith("one\n    2027 INFO two\\x1b[2J")
    line = LogFormatter(LogFormat.JSON).format(record)
    assert "\n" not in line
    assert (json.loads(line)["message"], json.loads(line)["site"]) == (record.msg, "north")
