"""The PACS check of `attune-site doctor`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from cryptography import x509

from attune.errors import ConfigError
from attune.federation.protocol.enrollment import split_address
from attune.service.diagnostics import DiagnosticWarning, check_certificate_expiry
from attune_site.pacs_settings import PacsSettings


def make_pacs_checks(settings: PacsSettings) -> dict[str, Callable[[], str]]:
    """Return the checks for `run_checks`, which are none unless `pacs` is set."""
    checks: dict[str, Callable[[], str]] = {}
    if settings.pacs:
        checks["pacs"] = partial(_check_pacs, settings)
        if settings.pacs_certificate:
            checks["pacs certificate"] = partial(_check_certificate, settings.pacs_certificate)
    return checks


def _check_certificate(path: Path) -> str:
    try:
        certificate = x509.load_pem_x509_certificates(path.read_bytes())[0]
    except ValueError:
        raise ConfigError(f"pacs_certificate must be a PEM certificate, got {path}.") from None
    return check_certificate_expiry(certificate, "Replace pacs_certificate, and restart the daemon.")


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _check_pacs(settings: PacsSettings) -> str:
    from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

    from attune_site.pacs.network import PacsError, open_association

    with open_association(settings, [Verification]) as association:
        if association.send_c_echo().get("Status") != 0:
            raise PacsError(
                f"The PACS {settings.pacs} refused C-ECHO. Register {settings.pacs_ae_title} there."
            )
    if _is_loopback(split_address(settings.pacs_listen)[0]) and not _is_loopback(settings.get_archive().host):
        raise DiagnosticWarning(
            f"{settings.pacs} responds, but cannot reach pacs_listen = {settings.pacs_listen!r}. "
            "Set pacs_listen to an address on the hospital's network."
        )
    return f"{settings.pacs} responds to C-ECHO {'with' if settings.pacs_certificate else 'without'} TLS."
