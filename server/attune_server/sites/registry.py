"""Invites, enrollment, key rotation and revocation."""

import hmac
import re
import secrets
from datetime import timedelta
from pathlib import Path

from attune.errors import ArgumentError, AttuneError, StateError
from attune.federation.protocol.enrollment import (
    SITE_NAME_PATTERN,
    Invite,
    KeyRegistrationRequest,
    build_key_rotation_payload,
)
from attune.federation.protocol.envelope import SignedEnvelope, parse_unverified_message, verify_message
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.version import PROTOCOL_VERSION
from attune.federation.security.keys import PublicKeys, verify_signature
from attune.schema.json_store import save_record
from attune.utils.clock import get_utc_now
from attune.utils.hashing import compute_sha256
from attune.utils.output_paths import check_writable
from attune_server.certificates import load_or_renew_credentials
from attune_server.context import CoordinatorContext
from attune_server.erasure.service import complete_erasures
from attune_server.rounds.job_updates import add_site_to_open_rounds, apply_event
from attune_server.rounds.state_machine import Event
from attune_server.storage.entities import Site

_NEW_INVITE_HINT = "Ask the coordinator for a new one."


def create_invite(context: CoordinatorContext, name: str, output_file: Path, lifetime: timedelta) -> Invite:
    """Write a single-use invite, which invalidates any earlier invite for `name`.

    Raises:
        ArgumentError: `name` is invalid, or `output_file` exists and is not an invite for `name`.
        StateError: The site is already enrolled.
    """
    if not re.fullmatch(SITE_NAME_PATTERN, name):
        raise ArgumentError(
            "A site name must have up to 63 letters, digits, dots, `-` and `_`, and start with a letter or "
            f"digit, got {name!r}."
        )
    check_writable(output_file)
    config, repository = context.load_config(), context.repository
    complete_erasures(context)  # An unfinished one would remove the files of a new site with this name.
    authority = load_or_renew_credentials(context.directory, config).authority
    with repository.transaction():
        existing = repository.find_site(name)
        if existing and existing.is_enrolled:
            raise StateError(
                f"{existing.name} has already joined. If its keys are lost, run "
                f"`attune site revoke {existing.name}` first."
            )
        if output_file.exists() and not _is_invite_for(output_file, name):
            raise ArgumentError(f"{output_file} already exists. Choose another --out.")
        invite = Invite(
            site=existing.name if existing else name,
            address=config.address,
            federation=context.federation_id,
            authority=authority,
            token=secrets.token_hex(32),
            expires=get_utc_now() + lifetime,
        )
        site = Site(
            name=invite.site,
            enrollment_status="invited",
            token_digest=compute_sha256(invite.token.encode()),
            invite_expires=invite.expires,
            last_sequence=existing.last_sequence if existing else 0,
            latest_round=existing.latest_round if existing else 0,
        )
        repository.save(site)
        context.audit_log.append("site invited", site=invite.site, expires=invite.expires)
        save_record(invite, output_file)
    return invite


def _is_invite_for(path: Path, name: str) -> bool:
    try:
        return Invite.read(path).site.lower() == name.lower()
    except AttuneError:
        return False


def enroll_site(context: CoordinatorContext, envelope: SignedEnvelope) -> None:
    """Bind an invited site to its keys. Repeating the request with the same keys succeeds.

    Raises:
        JobError: The message is malformed, or not signed by the key that it registers.
        StateError: The invite is unknown, used, revoked or expired, or a key was registered before.
    """
    with context.repository.transaction():
        request, site = _verify_registration(context, envelope)
        token_digest = compute_sha256(request.proof.encode())
        if site is None or not hmac.compare_digest(token_digest, site.token_digest):
            raise StateError(f"This invite is unknown, or a newer one has replaced it. {_NEW_INVITE_HINT}")
        if site.is_enrolled and site.public_keys == request.keys:
            return  # The site did not receive the first response.
        if site.enrollment_status != "invited":
            problem = "has been used, and works only once" if site.is_enrolled else "was revoked"
            raise StateError(f"This invite {problem}. {_NEW_INVITE_HINT}")
        if site.invite_expires < get_utc_now():
            raise StateError(
                f"This invite expired on {site.invite_expires:%Y-%m-%d %H:%M} UTC. {_NEW_INVITE_HINT}"
            )
        _bind_keys(context, site, request.keys, "site joined")
        add_site_to_open_rounds(context, site.name)


def rotate_keys(context: CoordinatorContext, envelope: SignedEnvelope) -> None:
    """Replace an enrolled site's keys. Repeating the request succeeds.

    Raises:
        JobError: The message is malformed, or not signed by the key that it registers.
        StateError: The site's current key did not sign the new keys, or a key was registered before.
    """
    with context.repository.transaction():
        request, site = _verify_registration(context, envelope)
        keys = site.public_keys if site and site.is_enrolled else None
        if keys == request.keys:
            return
        payload = build_key_rotation_payload(context.federation_id, request.site, request.keys)
        signature = bytes.fromhex(request.proof) if len(request.proof) % 2 == 0 else b""
        if not (site and keys and verify_signature(keys.signing, signature, payload)):
            raise StateError("The coordinator does not know this site's key. The site may have been revoked.")
        _bind_keys(context, site, request.keys, "site rotated its keys")


def revoke_site(context: CoordinatorContext, name: str) -> None:
    """Revoke a site or its invite, and fail its open jobs. The gateway rejects its next call."""
    repository = context.repository
    with repository.transaction():
        site = repository.find_site(name)
        if site is None:
            raise ArgumentError(f"There is no site {name!r}. See `attune site list`.")
        if site.is_erased:
            return
        repository.save(site.replace(enrollment_status="revoked"))
        context.audit_log.append("site revoked", site=site.name)
        for job in repository.list_open_jobs(site.name):
            apply_event(context, job, Event.JOB_FAILED, code=ErrorCode.REVOKED)


def _verify_registration(
    context: CoordinatorContext, envelope: SignedEnvelope
) -> tuple[KeyRegistrationRequest, Site | None]:
    signing_key = parse_unverified_message(KeyRegistrationRequest, envelope).keys.signing
    request = verify_message(KeyRegistrationRequest, envelope, signing_key)
    if request.federation != context.federation_id:
        raise StateError(f"This invite belongs to another federation. {_NEW_INVITE_HINT}")
    return request, context.repository.find_site(request.site)


def _bind_keys(context: CoordinatorContext, site: Site, keys: PublicKeys, audit_event: str) -> None:
    if not all(map(context.repository.mark_key_used, (keys.signing, keys.node))):
        raise StateError("These keys have been used before.")
    context.repository.save(
        site.replace(
            enrollment_status="enrolled",
            signing_key=keys.signing,
            node_key=keys.node,
            protocol_version=PROTOCOL_VERSION,
        )
    )
    context.audit_log.append(audit_event, site=site.name, signing_key=keys.signing)
