import pytest

from attune.errors import ArgumentError, StateError
from attune.federation.protocol.enrollment import Invite, KeyRegistrationRequest, build_key_rotation_payload
from attune.federation.protocol.envelope import sign_message
from attune.federation.protocol.error_codes import JobError
from attune.federation.security.keys import PrivateKeys, sign_bytes
from attune_server.sites.registry import enroll_site, revoke_site, rotate_keys
from tests.support.in_process_federation import sign_registration


def sign_rotation(site, old_keys, new_keys):
    membership, public_keys = site.membership, new_keys.derive_public_keys()
    payload = build_key_rotation_payload(membership.federation, membership.site, public_keys)
    proof = sign_bytes(old_keys.signing, payload).hex()
    request = KeyRegistrationRequest(
        federation=membership.federation, site=membership.site, keys=public_keys, proof=proof
    )
    return sign_message(request, new_keys.signing)


def find_site_by_keys(federation, keys):
    return federation.repository.find_site_by_node_key(keys.derive_public_keys().node)


def test_invite_enrolls_only_one_set_of_keys(federation):
    invite, keys = federation.create_invite("north"), PrivateKeys()
    enroll_site(federation.context, sign_registration(invite, keys))
    with pytest.raises(StateError, match="only once"):
        enroll_site(federation.context, sign_registration(invite, PrivateKeys()))
    assert federation.repository.find_site("north").public_keys == keys.derive_public_keys()


def test_repeated_enrollment_succeeds_even_after_invite_expiry(federation):
    invite, keys = federation.create_invite("north"), PrivateKeys()
    enroll_site(federation.context, sign_registration(invite, keys))
    site = federation.repository.find_site("north")
    federation.repository.save(
        site := site.replace(invite_expires=site.invite_expires.replace(year=2000, day=1))
    )
    enroll_site(federation.context, sign_registration(invite, keys))
    assert find_site_by_keys(federation, keys) == site


def test_invite_is_private_and_its_token_is_not_stored(federation):
    invite, path = federation.create_invite("north"), federation.directory / "north.invite"
    assert path.stat().st_mode & 0o777 == 0o600
    assert Invite.read(path) == invite
    assert not any(
        invite.token.encode() in file.read_bytes() for file in federation.context.directory.root.iterdir()
    )


@pytest.mark.parametrize("problem", ["expired", "replaced", "revoked", "unknown", "another federation"])
def test_enroll_rejects_invalid_invite(federation, problem):
    invite = federation.create_invite("north", hours=0 if problem == "expired" else 1)
    changes = {"unknown": {"proof": "0" * 64}, "another federation": {"federation": "0" * 64}}.get(
        problem, {}
    )
    if problem == "replaced":
        federation.create_invite("north")
    if problem == "revoked":
        revoke_site(federation.context, "north")
    with pytest.raises(StateError, match=problem):
        enroll_site(federation.context, sign_registration(invite, PrivateKeys(), **changes))
    assert federation.repository.find_site("north").public_keys is None


def test_enroll_rejects_key_that_is_not_held_or_already_used(federation):
    north, invite, keys = federation.add_site("north"), federation.create_invite("south"), PrivateKeys()
    with pytest.raises(JobError, match="signed"):
        enroll_site(
            federation.context, sign_registration(invite, keys, keys=PrivateKeys().derive_public_keys())
        )
    north_keys = north.home.load_keys()
    reused_keys = keys.derive_public_keys().replace(node=north_keys.derive_public_keys().node)
    with pytest.raises(StateError, match="used before"):
        enroll_site(federation.context, sign_registration(invite, keys, keys=reused_keys))
    assert find_site_by_keys(federation, north_keys).name == "north"


@pytest.mark.parametrize("name", ["", "../x", "a b", "<b>", "north\n", "x" * 64, ".hidden"])
def test_create_invite_rejects_name_unsafe_in_paths_or_labels(federation, name):
    with pytest.raises(ArgumentError, match="A site name must"):
        federation.create_invite(name)


def test_create_invite_overwrites_neither_enrolled_site_nor_file(federation):
    federation.add_site("north")
    with pytest.raises(StateError, match="already joined"):
        federation.create_invite("NORTH")
    (federation.directory / "south.invite").write_text("notes")
    with pytest.raises(ArgumentError, match="already exists"):
        federation.create_invite("south")
    assert federation.repository.find_site("south") is None


def test_rotation_requires_signature_of_current_key(federation):
    site = federation.add_site()
    old_keys, new_keys = site.home.load_keys(), PrivateKeys()
    with pytest.raises(StateError, match="does not know"):
        rotate_keys(federation.context, sign_rotation(site, PrivateKeys(), new_keys))
    for _ in range(2):
        rotate_keys(federation.context, sign_rotation(site, old_keys, new_keys))
    assert find_site_by_keys(federation, old_keys) is None
    assert find_site_by_keys(federation, new_keys).name == "north"
    with pytest.raises(StateError, match="does not know"):
        rotate_keys(federation.context, sign_rotation(site, old_keys, PrivateKeys()))


def test_revocation_fails_only_that_sites_job_and_disables_its_keys(federation):
    north, south = federation.add_site("north"), federation.add_site("south")
    federation.start_round()
    revoke_site(federation.context, "north")
    assert (federation.get_job(north).code, federation.get_job(south).state) == ("revoked", "waiting")
    assert find_site_by_keys(federation, north.home.load_keys()) is None
    with pytest.raises(StateError, match="revoked"):
        rotate_keys(federation.context, sign_rotation(north, north.home.load_keys(), PrivateKeys()))
