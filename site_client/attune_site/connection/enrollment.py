"""Enrollment in a federation, key rotation, and tracking of the coordinator's certificate authority."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock

from attune.errors import StateError
from attune.federation.protocol.enrollment import (
    JOIN_PATH,
    ROTATE_PATH,
    HelloResponse,
    Invite,
    Membership,
    build_key_rotation_payload,
)
from attune.federation.security.keys import PrivateKeys, sign_bytes
from attune.schema.json_store import load_record, save_record
from attune.schema.record import Record
from attune.utils.hashing import compute_sha256
from attune.utils.output_paths import check_writable
from attune_site.config import SiteConfig, load_site_config
from attune_site.connection import gateway_client
from attune_site.state_directory import SiteDirectory


class JoinAttempt(Record):
    """The latest `join`. It is saved before the invite is used, so that the same request can be repeated."""

    version: Literal[1] = 1
    token_digest: str
    # None once they are in `keys.json`.
    private_keys: PrivateKeys | None


def load_membership(home: SiteDirectory) -> Membership:
    return load_record(Membership, home.membership_file)


def _build_config(home: SiteDirectory, overrides: Mapping[str, object]) -> SiteConfig:
    """Apply `overrides` to the saved config, if any. Their relative paths start at the working directory."""
    values = load_site_config(home).model_dump() if home.config_file.exists() else {}
    values |= {
        key: value.absolute() if isinstance(value, Path) else value for key, value in overrides.items()
    }
    # Otherwise `table` is relative to the data directory.
    if isinstance(table := overrides.get("table"), str) and Path(table).exists():
        values["table"] = str(Path(table).absolute())
    return SiteConfig(**values)


def join_federation(
    home: SiteDirectory, invite: Invite, config_overrides: Mapping[str, object]
) -> Membership:
    """Create the site's keys and enroll them. A site that joins again keeps its models, audit log and policy.

    It is idempotent: after a crash or a lost response, call it again with the same invite.

    Args:
        home: The site's state directory.
        invite: The coordinator's invite.
        config_overrides: Values of `SiteConfig` fields, which are validated.

    Returns:
        The saved membership.

    Raises:
        StateError: `home` belongs to another site, or the coordinator refused the invite.
        DataError: The configured data contains no scan, and `pacs` is not set.
        GatewayUnreachableError: The coordinator cannot be reached.
    """
    from attune.cohort.loader import load_scans

    existing = load_membership(home) if home.is_set_up() else None
    if existing and (existing.federation, existing.site) != (invite.federation, invite.site):
        raise StateError(
            f"{home.root} belongs to {existing.site} at {existing.address}. Give another --home."
        )
    if not existing and home.keys_file.exists() and not home.join_attempt_file.exists():
        raise StateError(f"{home.root} contains keys but no site membership. Give another --home.")
    config = _build_config(home, config_overrides)
    check_writable(home.membership_file)
    if not config.pacs:  # `pacs gather` needs an enrolled site, and can fill `data` afterwards.
        load_scans(config.data, config.data_options, labels=False)

    membership = Membership(**invite.model_dump(include=set(Membership.model_fields)))
    _, membership = gateway_client.fetch_hello(membership, config)
    token_digest = compute_sha256(invite.token.encode())
    keys = _register_join_keys(home, membership, config, invite.token, token_digest)
    config.save(home.config_file)
    if not (home.keys_file.exists() and home.load_keys() == keys):
        home.next_keys_file.unlink(missing_ok=True)
        keys.save(home.keys_file)
    audit_log = home.open_audit_log()
    if not existing and not audit_log.path.exists():
        audit_log.initialize()
    audit_log.append(
        "sent", joined=membership.address, federation=membership.federation, keys=keys.derive_public_keys()
    )
    save_record(membership, home.membership_file)
    save_record(JoinAttempt(token_digest=token_digest, private_keys=None), home.join_attempt_file)
    return membership


def _register_join_keys(
    home: SiteDirectory, membership: Membership, config: SiteConfig, token: str, token_digest: str
) -> PrivateKeys:
    """Register the keys of an earlier attempt with this invite, or else new keys."""
    attempt_file = home.join_attempt_file
    previous = load_record(JoinAttempt, attempt_file) if attempt_file.exists() else None
    if previous and previous.token_digest == token_digest:
        keys = previous.private_keys or home.load_keys()
    else:
        keys = PrivateKeys(audit=home.load_keys().audit) if home.keys_file.exists() else PrivateKeys()
    is_new_directory = not home.root.exists()
    home.create()
    save_record(JoinAttempt(token_digest=token_digest, private_keys=keys), attempt_file)
    try:
        gateway_client.register_keys(membership, config, JOIN_PATH, keys, token)
    except gateway_client.RequestRefusedError:
        if previous:
            save_record(previous, attempt_file)
        else:
            attempt_file.unlink()
        if is_new_directory:
            with suppress(OSError):
                home.root.rmdir()
        raise
    return keys


def refresh_membership(home: SiteDirectory, config: SiteConfig) -> tuple[HelloResponse, Membership]:
    """Contact the coordinator, and save its certificate authority if that has changed."""
    saved = load_membership(home)
    hello, membership = gateway_client.fetch_hello(saved, config)
    if membership != saved:
        home.open_audit_log().append("authority changed", authority=membership.authority)
        save_record(membership, home.membership_file)
    return hello, membership


def rotate_keys(home: SiteDirectory, config: SiteConfig, *, only_unfinished: bool = False) -> None:
    """Replace the site's keys. They are saved before they are sent, so an interrupted rotation can resume.

    Args:
        home: The site's state directory.
        config: The proxy settings.
        only_unfinished: Do nothing unless an earlier rotation was interrupted.
    """
    with FileLock(home.root / "keys.lock", mode=0o600):
        if only_unfinished and not home.next_keys_file.exists():
            return
        _, membership = refresh_membership(home, config)
        old_keys = home.load_keys()
        if not home.next_keys_file.exists():
            PrivateKeys(audit=old_keys.audit).save(home.next_keys_file)
        new_keys = PrivateKeys.load(home.next_keys_file)
        public_keys = new_keys.derive_public_keys()
        home.open_audit_log().append("sent", rotated=membership.address, keys=public_keys)
        payload = build_key_rotation_payload(membership.federation, membership.site, public_keys)
        proof = sign_bytes(old_keys.signing, payload).hex()
        gateway_client.register_keys(membership, config, ROTATE_PATH, new_keys, proof)
        home.next_keys_file.replace(home.keys_file)
