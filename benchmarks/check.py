"""Measure the CPU time of `attune check` on large cohorts, beside that of another checkout.

python -m benchmarks.check [--baseline CHECKOUT] [--file-count 20000] [--repeats 1]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from tests.support.scan_files import write_dicom_headers, write_files

_CHECKOUT = Path(__file__).resolve().parents[1]
_SLICES_PER_SERIES = 100


def _write_nifti_cohort(root: Path, file_count: int, template: str) -> int:
    image_bytes = nib.Nifti1Image(np.ones((8, 8, 8), np.uint8), np.eye(4)).to_bytes()
    participant_ids = [f"P{number:05}" for number in range(file_count)]
    write_files(root, dict.fromkeys(map(template.format, participant_ids), image_bytes))
    rows = "".join(f"{participant_id}\t70\tF\tCN\n" for participant_id in participant_ids)
    write_files(root, {"participants.tsv": f"participant_id\tage\tsex\tdiagnosis\n{rows}"})
    return file_count


def _write_cohort_with_sidecars(root: Path, file_count: int) -> int:
    stem, scan_count = "sub-{0}/anat/sub-{0}_T1w", file_count // 2
    sidecar = {"Manufacturer": "Siemens", "DeviceSerialNumber": "1"} | {f"Key{n}": n for n in range(60)}
    names = (f"{stem}.json".format(f"P{number:05}") for number in range(scan_count))
    write_files(root, dict.fromkeys(names, json.dumps(sidecar)))
    return _write_nifti_cohort(root, scan_count, f"{stem}.nii")


def _write_dicom_cohort(root: Path, file_count: int) -> int:
    study_count = file_count // (2 * _SLICES_PER_SERIES)
    for study in range(study_count):
        for number, description in ((2, "t1_mprage"), (3, "t2_space")):
            directory = root / f"P{study:05}" / str(number)
            write_dicom_headers(
                directory, number, description, count=_SLICES_PER_SERIES, PatientID=f"P{study:05}"
            )
    return study_count


# Each function writes about the given number of files, and returns the number of scans.
_COHORT_WRITERS: dict[str, Callable[[Path, int], int]] = {
    "NIfTI in BIDS": lambda root, count: _write_nifti_cohort(root, count, "sub-{0}/anat/sub-{0}_T1w.nii"),
    "NIfTI with sidecars": _write_cohort_with_sidecars,
    "NIfTI in one directory": lambda root, count: _write_nifti_cohort(root, count, "scans/{}_T1.nii"),
    "DICOM": _write_dicom_cohort,
}


def measure_check(checkout: Path, data: Path, expected_scan_count: int) -> float:
    """Return the user and system CPU seconds of `check --json` with the source code in `checkout`."""
    python_path = os.pathsep.join(str(checkout / name) for name in ("shared", "server", "site_client"))
    command = [
        sys.executable,
        "-c",
        "from attune_server.cli import main; main()",
        "check",
        str(data),
        "--json",
    ]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, env=os.environ | {"PYTHONPATH": python_path})
        _, process.returncode, usage = os.wait4(process.pid, 0)
        output.seek(0)
        scan_count = len(json.load(output)["rows"])
    if scan_count != expected_scan_count:
        raise RuntimeError(f"{checkout} must find {expected_scan_count} scans, got {scan_count}.")
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="The root of another checkout to compare with.")
    parser.add_argument("--file-count", type=int, default=20_000)
    parser.add_argument(
        "--repeats", type=int, default=1, help="The lowest time of this many runs is reported."
    )
    arguments = parser.parse_args()
    checkouts = {"this checkout": _CHECKOUT} | (
        {"baseline": arguments.baseline} if arguments.baseline else {}
    )
    for name, write_cohort in _COHORT_WRITERS.items():
        # The checkouts run at the same time, so that other load on the machine affects them equally.
        with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(checkouts)) as executor:
            scan_count = write_cohort(Path(directory), arguments.file_count)
            measure = partial(measure_check, data=Path(directory), expected_scan_count=scan_count)
            runs = [list(executor.map(measure, checkouts.values())) for _ in range(arguments.repeats)]
        times = (
            f"{label} {seconds:.1f} s" for label, seconds in zip(checkouts, np.min(runs, axis=0), strict=True)
        )
        print(f"{name}, {arguments.file_count} files: {', '.join(times)}", flush=True)


if __name__ == "__main__":
    main()
