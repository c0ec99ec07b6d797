"""A site that is connected to a PACS, and DICOM studies to send to it."""

import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import nibabel as nib
import numpy as np
from pydicom import dcmread, uid

from attune.imaging.volume import Volume
from attune.utils.sockets import find_free_port
from attune_site.pacs.study_store import StudyStore
from attune_site.pacs.worklist import build_worklist
from tests.support.in_process_federation import InProcessFederation
from tests.support.pacs_peers import is_listening, run_storescu
from tests.support.process_cluster import DaemonProcess, wait_until
from tests.support.scan_files import write_dicom


def create_pacs_site(directory, **settings):
    """Return the home directory of an enrolled site, and its DICOM port."""
    port = find_free_port()
    defaults = {
        "pacs": f"ORTHANC@127.0.0.1:{find_free_port()}",
        "pacs_listen": f"127.0.0.1:{port}",
        "pacs_quiet_seconds": 1,
        "pacs_min_free_bytes": 0,
        "device": "cpu",
    }
    federation = InProcessFederation(directory, SimpleNamespace(north=directory / "data"))
    return federation.add_site(**defaults | settings).home, port


def load_volumes(directory, count):
    """Return simulated scans with the intensity range of a scanner."""
    images = map(nib.load, sorted(directory.rglob("*_T1w.nii*"))[:count])
    return [Volume(np.rint(1000 * i.get_fdata() / i.get_fdata().max()), i.affine) for i in images]


def write_study(volume, directory, number=1, **tags):
    """Write a T1 series of patient `MRN{number}`, and return its files in slice order."""
    defaults = {
        "PatientID": f"MRN{number:04}",
        "PatientName": f"Canary^Patient{number}",
        "PatientSex": "F",
        "PatientAge": "071Y",
        "AccessionNumber": f"ACC{number:04}",
        "StudyInstanceUID": f"1.2.999.7777.{number}",
        "StudyID": "1",
        "StudyDate": "20260314",
        "StudyTime": "093000",
        "FrameOfReferenceUID": uid.generate_uid(),
    }
    return write_dicom(volume, directory, **defaults | tags)


def list_rows(home):
    return build_worklist(StudyStore(home))


def start_site_daemon(home, port):
    daemon = DaemonProcess("attune_site", home, gated=False).start()
    wait_until(lambda: is_listening(port))
    return daemon


def wait_for_empty_queues(home, timeout_seconds=300):
    store = StudyStore(home)
    wait_until(lambda: not (store.list_queue("scoring") or store.list_queue("delivery")), timeout_seconds)


def run_soak_test(daemon, port, orthanc, study_directories):
    """Send over four associations, with two kills of the daemon and a PACS outage.

    The first kill interrupts the senders, and the second one the scoring. The PACS is killed once it has its
    first result. Returns the number of reports and of overlay series in the PACS for each study UID.
    """
    store, study_count = StudyStore(daemon.home), len(study_directories)
    initial_count = len(store.list_keys())
    initial_reports = len(orthanc.find_instances(Modality="SR"))

    def send_until_acknowledged(directories):
        for start in range(0, len(directories), 10):
            wait_until(lambda: run_storescu(port, directories[start : start + 10]).returncode == 0, 600)  # noqa: B023

    def count_results():
        return sum(row.delivery is not None for row in list_rows(daemon.home))

    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(send_until_acknowledged, study_directories[index::4]) for index in range(4)]
        wait_until(lambda: len(store.list_keys()) - initial_count >= study_count // 3, 600)
        daemon.stop(signal.SIGKILL)
        daemon.start()
        wait_until(lambda: len(orthanc.find_instances(Modality="SR")) > initial_reports, 600)
        orthanc.kill()
        while count_results() - initial_count < 2 * study_count // 3:
            assert daemon.process.poll() is None
            time.sleep(0.1 + study_count / 100)
        daemon.stop(signal.SIGKILL)
        daemon.start()
        wait_until(lambda: is_listening(port))
        orthanc.start()
        for sender in senders:
            sender.result()
    wait_for_empty_queues(daemon.home, 900)
    counts = {"SR": Counter(), "OT": Counter()}
    for study in orthanc.http.get("/studies?expand").json():
        for series in orthanc.http.get(f"/studies/{study['ID']}/series").json():
            if (modality := series["MainDicomTags"]["Modality"]) in counts:
                count = len(series["Instances"]) if modality == "SR" else 1
                counts[modality][study["MainDicomTags"]["StudyInstanceUID"]] += count
    return counts["SR"], counts["OT"]


def read_report(file):
    """Return the values of a structured report by their meaning. A probability's key is its class."""
    values = {}
    for item in dcmread(file).ContentSequence:
        name = item.ConceptNameCodeSequence[0].CodeMeaning
        name = item.ContentSequence[0].TextValue if name == "Probability" else name
        values[name] = item.get("TextValue") or float(item.MeasuredValueSequence[0].NumericValue)
    return values
