import subprocess
from contextlib import ExitStack, closing

import pytest

from attune.bundle.serialization import Bundle
from attune_site.config import load_site_config
from attune_site.pacs.receiver import Receiver
from tests.support.pacs_site import create_pacs_site, load_volumes
from tests.support.process_cluster import require_programs
from tests.support.simulated_study import get_tiny_study


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return get_tiny_study(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def model(study):
    return Bundle.load(study.model)


@pytest.fixture(scope="session")
def volumes(study):
    return load_volumes(study.source, 12)


@pytest.fixture
def start_receiver(tmp_path):
    """A function that creates a site with the given settings and starts its receiver in this process."""

    def start(**settings):
        home, port = create_pacs_site(tmp_path, **settings)
        stack.enter_context(closing(Receiver(home, load_site_config(home))))
        return home, port

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def tls_files(tmp_path_factory):
    """Self-signed certificates for 127.0.0.1, as (certificate, key) by name. Each is its own authority."""
    require_programs("openssl")
    directory, files = tmp_path_factory.mktemp("tls"), {}
    for name in ("site", "pacs", "untrusted"):
        certificate, key = files[name] = directory / f"{name}.crt", directory / f"{name}.key"
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "90",
            "-subj",
            f"/CN={name}",
        ]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
        subprocess.run(command, check=True, capture_output=True)
    return files


@pytest.fixture(scope="session")
def tls_settings(tls_files):
    certificate, key = tls_files["site"]
    return {"pacs_certificate": certificate, "pacs_key": key, "pacs_authority": tls_files["pacs"][0]}
