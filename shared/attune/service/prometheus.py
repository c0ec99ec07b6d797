"""The Prometheus endpoint and the metrics of both daemons. No metric describes an individual."""

import collections
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
from prometheus_client import REGISTRY, Counter, Gauge, disable_created_metrics, start_http_server
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from attune.errors import ConfigError
from attune.federation.protocol.enrollment import get_software_version, split_address
from attune.progress import ProgressEvent
from attune.service.lifecycle import start_retry_thread
from attune.service.worker_process import get_gpu_memory_bytes

LabelValues = TypeVar("LabelValues", bound=tuple[str, ...])

disable_created_metrics()  # type: ignore[no-untyped-call]

_PROGRESS = Gauge("attune_progress_ratio", "Completed fraction of a computation stage.", ["stage"])
_TRAINING_GAUGES = {
    "loss": Gauge("attune_training_loss", "Mean loss of the latest epoch.", ["stage"]),
    "scans_per_second": Gauge(
        "attune_training_scans_per_second", "Throughput of the latest epoch.", ["stage"]
    ),
}
_USABLE_SCANS = Gauge("attune_usable_scans", "Scans that passed quality control in the latest cohort.")
_REJECTED_SCANS = Gauge(
    "attune_qc_rejected_scans", "Scans that failed quality control in the latest cohort.", ["reason"]
)


def create_counter(name: str, description: str, label: str, values: Iterable[str]) -> Counter:
    """Register a counter with a zero series for each label value, so that `increase()` detects the first event."""
    counter = Counter(name, description, [label])
    for value in values:
        counter.labels(value)
    return counter


def make_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(name, description, value)


def make_labeled_gauge(
    name: str, description: str, labels: Sequence[str], values: Mapping[LabelValues, float]
) -> Metric:
    family = GaugeMetricFamily(name, description, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def record_progress(event: ProgressEvent) -> None:
    _PROGRESS.labels(event.stage).set(event.done / (event.total or 1))
    for name in _TRAINING_GAUGES.keys() & event.metrics.keys():
        _TRAINING_GAUGES[name].labels(event.stage).set(event.metrics[name])


def record_cohort(usable_count: int, rejection_codes: Iterable[str | None]) -> None:
    _USABLE_SCANS.set(usable_count)
    _REJECTED_SCANS.clear()
    for reason, count in collections.Counter(reason or "unreadable" for reason in rejection_codes).items():
        _REJECTED_SCANS.labels(reason).set(count)


def _measure_child_memory() -> int:
    total_bytes = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total_bytes += child.memory_info().rss
    return total_bytes


class _StateCollector(Collector):
    """Gauges that are read at each scrape from the daemon's durable state, and so survive a restart."""

    def __init__(self, home: Path, collect_state: Callable[[], Iterable[Metric]]) -> None:
        self._home, self._collect_state, self._version = home, collect_state, get_software_version()

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        yield make_labeled_gauge(
            "attune_build_info", "The version of Attune.", ["version"], {(self._version,): 1}
        )
        yield make_gauge(
            "attune_disk_free_bytes", "Free space in the state directory.", shutil.disk_usage(self._home).free
        )
        yield make_gauge(
            "attune_child_processes_memory_bytes",
            "Resident memory of the worker, transport and preprocessing processes.",
            _measure_child_memory(),
        )
        if (gpu_bytes := get_gpu_memory_bytes()) is not None:
            yield make_gauge(
                "attune_gpu_memory_bytes", "GPU memory reserved by the worker process.", gpu_bytes
            )
        yield from self._collect_state()


def serve_metrics(
    address: str, home: Path, collect_state: Callable[[], Iterable[Metric]], stop: threading.Event
) -> None:
    """Serve `/metrics` in a background thread. A port in use is logged and retried, and does not stop the daemon.

    Args:
        address: HOST:PORT, or "off".
        home: The state directory, whose free space is reported.
        collect_state: Returns the daemon's own gauges. It is called on each scrape.
        stop: Ends the retries when set.
    """

    def start_server() -> None:
        host, port = split_address(address)
        try:
            start_http_server(port, host)
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {address} ({error.strerror}). Change `metrics` in config.toml"
            ) from None
        stop.wait()

    if address != "off":
        REGISTRY.register(_StateCollector(home, collect_state))
        start_retry_thread("Metrics", start_server, stop, interval_seconds=1)
