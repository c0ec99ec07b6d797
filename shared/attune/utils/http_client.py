"""HTTPS clients with explicit proxy selection.

httpx parses every proxy variable when a client is created, and raises `ImportError` or `InvalidURL` for
values that other programs accept, even if they do not apply to the request. Only those that apply are
read here.
"""

import ipaddress
import os
import re
import ssl
from contextlib import suppress
from typing import Literal

import httpx

from attune.errors import ConfigError

# In order of precedence, as in curl.
_PROXY_VARIABLES = ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")


def create_http_client(
    address: str,
    *,
    tls_context: ssl.SSLContext | Literal[False],
    proxy: str | None = None,
    timeout_seconds: float,
) -> httpx.Client:
    """Return a client whose base URL is `https://ADDRESS`. It follows no redirects.

    Args:
        address: The server as HOST:PORT.
        tls_context: The result of `create_tls_client_context`, or False to skip verification.
        proxy: The configured proxy URL. If None, the environment selects one.
        timeout_seconds: The timeout of each connect, read and write.

    Raises:
        ConfigError: The proxy for `address` is not an HTTP or HTTPS URL.
    """
    return httpx.Client(
        base_url=f"https://{address}",
        verify=tls_context,
        proxy=resolve_proxy(address, proxy),
        timeout=timeout_seconds,
        trust_env=False,
    )


def resolve_proxy(address: str, configured_proxy: str | None = None) -> str | None:
    """Return the URL of the proxy for `address` (HOST:PORT), or None for a direct connection.

    `configured_proxy` takes precedence over the environment, including `NO_PROXY`.

    Raises:
        ConfigError: The selected proxy is not an HTTP or HTTPS URL.
    """
    if configured_proxy:
        return _validate_proxy_url(configured_proxy, "`proxy`")
    host, _, port = address.lower().rpartition(":")
    exclusions = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if any(
        _matches_exclusion(host.strip("[]"), port, entry) for entry in re.findall(r"[^\s,;]+", exclusions)
    ):
        return None
    for variable in _PROXY_VARIABLES:
        if value := os.environ.get(variable, "").strip():
            return _validate_proxy_url(value, variable)
    return None


def _matches_exclusion(host: str, port: str, entry: str) -> bool:
    """Match one `NO_PROXY` entry: `*`, an IP address or range, or a domain, each with an optional port."""
    entry = entry.lower().rpartition("://")[2]
    if match := re.fullmatch(r"(\[.+\]|[^:]+):(\d+)", entry):
        if match[2] != port:
            return False
        entry = match[1]
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
    return entry == "*" or f".{host}".endswith(f".{entry.lstrip('*.')}")


def _validate_proxy_url(url: str, source: str) -> str:
    url = url if "://" in url else f"http://{url}"
    with suppress(httpx.InvalidURL, ValueError):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 65536:
            return url
    redacted_url = re.sub(r"://.*@", "://***@", url)
    raise ConfigError(
        f"{source} must be an http:// or https:// proxy URL, got {redacted_url!r}. SOCKS is not supported. "
        "Set `proxy` or HTTPS_PROXY to an HTTP proxy, or add the coordinator's host to NO_PROXY."
    )
