"""Real DICOM peers for tests and benchmarks: Orthanc, DCMTK's tools and dciodvfy."""

import ctypes
import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from attune.utils.sockets import find_free_port
from tests.support.process_cluster import require_programs, wait_until

_CLONE_NEWNET = 0x40000000


@contextmanager
def isolate_network():
    """Put this thread, and the threads and processes that it starts, in a network with only a loopback interface.

    Debian's Orthanc has no setting for the address that it listens on.
    """
    require_programs("ip")
    libc = ctypes.CDLL(None, use_errno=True)
    original = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        if libc.unshare(_CLONE_NEWNET):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("Needs root, or `unshare -rn pytest`.")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(original, _CLONE_NEWNET) == 0
    finally:
        os.close(original)


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


class Orthanc:
    """A PACS with the AE title ORTHANC, which knows ATTUNE at `site_port`. `settings` extend its configuration."""

    def __init__(self, directory, site_port, *, use_tls=False, **settings):
        require_programs("Orthanc")
        self.directory, self.port, self._process = directory, find_free_port(), None
        self.address, http_port = f"ORTHANC@127.0.0.1:{self.port}", find_free_port()
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{http_port}", trust_env=False, timeout=300)
        site = {"AET": "ATTUNE", "Host": "127.0.0.1", "Port": site_port, "UseDicomTls": use_tls}
        configuration = {
            "StorageDirectory": str(directory / "storage"),
            "HttpPort": http_port,
            "DicomPort": self.port,
            "DicomModalities": {"attune": site},
            "DicomTlsEnabled": use_tls,
            "SyncStorageArea": False,
            "HttpThreadsCount": 4,
        }
        directory.mkdir()
        (directory / "orthanc.json").write_text(json.dumps(configuration | settings))

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.http.close()

    def start(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Use isolate_network()."
        with (self.directory / "orthanc.log").open("a") as log:
            command, environment = (
                ["Orthanc", self.directory / "orthanc.json"],
                os.environ | {"TCP_NODELAY": "1"},
            )
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        wait_until(lambda: is_listening(self.http.base_url.port) or self._process.poll() is not None)
        assert self._process.poll() is None, (self.directory / "orthanc.log").read_text()
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    def upload_files(self, files):
        """Return Orthanc's id of the last file's study."""
        responses = [self.http.post("/instances", content=file.read_bytes()) for file in files]
        return [response.raise_for_status().json()["ParentStudy"] for response in responses][-1]

    def push_study(self, study_id):
        self.http.post("/modalities/attune/store", json=[study_id]).raise_for_status()

    def find_instances(self, **query):
        return self.http.post("/tools/find", json={"Level": "Instance", "Query": query}).json()

    def download_instances(self, directory, **query):
        directory.mkdir(parents=True, exist_ok=True)
        files = [directory / f"{instance_id}.dcm" for instance_id in self.find_instances(**query)]
        for file in files:
            file.write_bytes(self.http.get(f"/instances/{file.stem}/file").content)
        return files


def run_storescu(port, paths, *options, calling_title="ORTHANC", called_title="ATTUNE"):
    """Send files or directories to a port on loopback. The result's `stdout` has the whole log."""
    require_programs("dcmdump")
    # pynetdicom installs another program named storescu.
    program = Path(shutil.which("dcmdump")).with_name("storescu")
    command = [program, "--required", "+sd", "+r", "-aet", calling_title, "-aec", called_title, *options]
    return subprocess.run(
        [*map(str, command), "127.0.0.1", str(port), *paths],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=os.environ | {"TCP_NODELAY": "1"},
        timeout=600,
    )


def list_iod_errors(file):
    require_programs("dciodvfy")
    result = subprocess.run(["dciodvfy", file], capture_output=True, errors="replace")
    errors = [line for line in result.stderr.splitlines() if line.startswith(("Error", "Abort"))]
    return errors or ([f"exit code {result.returncode}"] if result.returncode else [])
