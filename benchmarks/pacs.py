"""The site daemon with Orthanc as its PACS. It needs root, and the programs of .ci/tools.

python -m benchmarks.pacs latency  a real 0.7 mm series: last instance to result, against preparing the scan
python -m benchmarks.pacs soak     200 small studies over four associations, with two kills and a PACS outage
"""

import argparse
import os
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import Any

from pydicom import dcmread

from attune.bundle.serialization import Bundle
from attune.imaging.dataset.builder import open_cohort
from attune.simulate.cohort_generator import Hospital
from attune.simulate.diseases import DISEASES
from attune.utils.parallel import get_core_count
from attune.workflows.train import train
from benchmarks import cohorts
from benchmarks.result_store import print_markdown
from tests.support import pacs_site
from tests.support.in_process_site import activate_model, update_site_config
from tests.support.pacs_peers import Orthanc, isolate_network, list_iod_errors, run_storescu
from tests.support.simulated_study import get_tiny_study

SERIES_ARCHIVE = cohorts.BRAINS_DIRECTORY.parent / "heads/studyforrest_T1w_dicom.tar.xz"
RESULTS_DIRECTORY = cohorts.OUTPUT_DIRECTORY / "pacs"


@contextmanager
def run_site(
    directory: Path, model: Bundle, *, preprocessed: bool, quiet_seconds: float
) -> Iterator[tuple[Any, int, Orthanc]]:
    directory.mkdir(exist_ok=True)
    home, port = pacs_site.create_pacs_site(directory, pacs_quiet_seconds=quiet_seconds)
    activate_model(home, model, preprocessed=preprocessed)
    with Orthanc(directory / "orthanc", port) as orthanc:
        update_site_config(home, pacs=orthanc.address)
        daemon = pacs_site.start_site_daemon(home, port)
        try:
            yield daemon, port, orthanc
        finally:
            daemon.stop()


def time_study(daemon: Any, port: int, files: Sequence[Path], study_uid: str) -> tuple[float, float]:
    """Send `files` as a new study. Return the seconds that this took, and those until the result was delivered."""
    for file in files:
        instance = dcmread(file)
        instance.StudyInstanceUID = study_uid
        instance.save_as(file)
    start = time.perf_counter()
    assert run_storescu(port, files).returncode == 0
    received = time.perf_counter()
    pacs_site.wait_for_empty_queues(daemon.home)
    return received - start, time.perf_counter() - received


def train_permissive_model() -> Bundle:
    """Return a default model that accepts any scanner, so that the real scan gets an overlay."""
    model = train(cohorts.load_simulated_cohort(Hospital("source", 80), DISEASES["alzheimer"], 0, 0))
    profile = model.manifest.profile
    assert profile
    return model.with_manifest(preparation=None, profile=profile.replace(spread=(1e6,) * len(profile.spread)))


def report_latency(directory: Path, repeats: int = 3) -> None:
    os.environ["OMP_NUM_THREADS"] = str(get_core_count())  # for the daemon
    model, series = train_permissive_model(), directory / "series"
    with tarfile.open(SERIES_ARCHIVE) as archive:
        archive.extractall(series, filter="data")
    files, study_numbers, preparations, rows = sorted(series.rglob("*.dcm")), count(), [], []
    for index in range(repeats + 1):
        start = time.perf_counter()
        open_cohort(
            series, model.manifest.recipe, labels=False, cache=directory / f"cache{index}", device="cpu"
        )
        preparations.append(time.perf_counter() - start)
    preparation = median(preparations[1:])
    # A short quiet period leaves no time to preprocess the study in advance.
    for quiet_seconds in (5, 1):
        with run_site(
            directory / str(quiet_seconds), model, preprocessed=False, quiet_seconds=quiet_seconds
        ) as site:
            (daemon, port, orthanc), timings = site, []
            for number in islice(study_numbers, repeats + 1):
                study_uid = f"1.2.999.{number}"
                timings.append(time_study(daemon, port, files, study_uid))
            results = orthanc.download_instances(RESULTS_DIRECTORY, StudyInstanceUID=study_uid)
        reception, latency = map(median, zip(*timings[1:], strict=True))
        latency -= quiet_seconds
        rows.append(
            [quiet_seconds, *(f"{value:.2f}" for value in (reception, latency, latency / preparation))]
        )
    print(f"Preparing the scan of {len(files)} instances takes {preparation:.2f} s.\n")
    print_markdown(["Quiet period (s)", "Receiving (s)", "From its end to the PACS (s)", "× preparing"], rows)
    error_count = sum(len(list_iod_errors(file)) for file in results)
    print(f"{len(results)} result instances with {error_count} dciodvfy errors are in {RESULTS_DIRECTORY}.")


def report_soak(directory: Path, study_count: int = 200) -> None:
    study = get_tiny_study(directory)
    volumes = pacs_site.load_volumes(study.source, study_count)
    directories = [directory / "studies" / str(number) for number in range(study_count)]
    for number, study_directory in enumerate(directories):
        pacs_site.write_study(volumes[number % len(volumes)], study_directory, number)
    with run_site(directory, Bundle.load(study.model), preprocessed=True, quiet_seconds=2) as (
        daemon,
        port,
        orthanc,
    ):
        start = time.perf_counter()
        reports, overlays = pacs_site.run_soak_test(daemon, port, orthanc, directories)
        print(f"{study_count} studies in {time.perf_counter() - start:.0f} s")
    rows = pacs_site.list_rows(daemon.home)
    print(f"Worklist: {dict(Counter(f'{row.status}, {row.delivery}' for row in rows))}")
    print(f"Studies by number of reports: {dict(Counter(reports.values()))}")
    print(f"Studies by number of overlay series: {dict(Counter(overlays.values()))}")
    assert len(rows) == len(reports) == reports.total() == study_count
    assert sorted(overlays.elements()) == sorted(row.study_uid for row in rows if row.prediction)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["latency", "soak"])
    report = {"latency": report_latency, "soak": report_soak}[parser.parse_args().benchmark]
    with isolate_network(), tempfile.TemporaryDirectory() as temporary_directory:
        report(Path(temporary_directory))
