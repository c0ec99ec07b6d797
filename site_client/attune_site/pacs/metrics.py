"""Prometheus metrics of the PACS connection. Every label value is a constant, never a DICOM value."""

import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import Metric

from attune.schema.results import PredictionStatus
from attune.service.prometheus import create_counter, make_gauge, make_labeled_gauge
from attune_site.pacs.study_store import Queue, StudyStore
from attune_site.state_directory import SiteDirectory

_PREFIX = "attune_site_pacs_"

INSTANCES = create_counter(
    _PREFIX + "instances",
    "Received DICOM instances.",
    "outcome",
    ("stored", "ignored", "too_large", "disk_full", "invalid_uid", "unreadable", "erased", "failed"),
)
REJECTED_ASSOCIATIONS = create_counter(
    _PREFIX + "rejected_associations",
    "Rejected incoming DICOM associations.",
    "reason",
    ("unlisted_caller", "wrong_ae_title", "too_many_associations", "tls"),
)
RESULTS = create_counter(
    _PREFIX + "results", "Results of studies.", "status", (status.value for status in PredictionStatus)
)


# None unless `pacs` is set.
_is_listening: bool | None = None


def record_listening(is_listening: bool | None) -> None:
    global _is_listening
    _is_listening = is_listening


def collect_pacs_metrics(home: SiteDirectory) -> Iterator[Metric]:
    """Yield the gauges of the DICOM port and the queues, or nothing unless `pacs` is set."""
    store, now = StudyStore(home), time.time()
    if _is_listening is None:
        return
    yield make_gauge(_PREFIX + "listening", "1 if the DICOM port is open.", _is_listening)
    change_times = {(queue,): store.list_queue(queue).values() for queue in get_args(Queue)}
    yield make_labeled_gauge(
        _PREFIX + "queued_studies",
        "Studies that wait for scoring or delivery.",
        ["queue"],
        {labels: len(times) for labels, times in change_times.items()},
    )
    yield make_labeled_gauge(
        _PREFIX + "oldest_queued_seconds",
        "Longest wait of a queued study.",
        ["queue"],
        {labels: now - min(times, default=now) for labels, times in change_times.items()},
    )
