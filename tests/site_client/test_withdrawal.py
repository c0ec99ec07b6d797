import pytest

from attune.errors import StateError
from attune.federation.protocol.envelope import SignedEnvelope, sign_message, verify_message
from attune.federation.protocol.error_codes import JobError
from attune.federation.protocol.site_messages import WITHDRAWAL_PATH, ErasureReceipt
from attune.federation.security.keys import PrivateKeys
from attune_server.gateway.app import SIGNED_MESSAGE_HANDLERS
from attune_site.connection.enrollment import join_federation
from attune_site.erasure.withdrawal import get_receipt_file, has_left, leave_federation
from tests.support.in_process_site import connect_gateway, deliver_model, run_site_command


@pytest.fixture
def site(federation, monkeypatch):
    connect_gateway(monkeypatch, federation)
    return federation.add_site()


@pytest.mark.usefixtures("accept_all_models")
def test_leave_stores_receipt_and_rejoining_keeps_budget(federation, site):
    model_id = deliver_model(federation, site)
    spent = site.get_status().privacy.epsilon_spent
    outputs = [run_site_command(site.home, "leave").stdout for _ in range(2)]
    assert outputs[0] == outputs[1]
    assert "from 1 round." in outputs[0]
    envelope = SignedEnvelope(get_receipt_file(site.home).read_bytes())
    assert verify_message(ErasureReceipt, envelope, site.membership.federation).rounds == (1,)
    assert "Left the federation" in run_site_command(site.home, "audit", "show").stdout
    assert isinstance(run_site_command(site.home, "run").exception, StateError)

    join_federation(site.home, federation.create_invite(site.name), {})
    assert not has_left(site.home)
    assert (site.get_status().active_model, site.get_status().privacy.epsilon_spent) == (model_id, spent)
    assert deliver_model(federation, site) == site.get_status().active_model != model_id
    assert site.get_status().privacy.epsilon_spent > spent


@pytest.mark.parametrize("fault", ["signature", "site key"])
def test_invalid_receipt_is_not_stored(federation, site, monkeypatch, fault):
    def modify_receipt(context, envelope):
        receipt = verify_message(ErasureReceipt, withdraw(context, envelope), context.federation_id)
        if fault == "signature":
            return sign_message(receipt, PrivateKeys().signing)
        return sign_message(receipt.replace(signing_key="0" * 64), context.signing_key)

    withdraw = SIGNED_MESSAGE_HANDLERS[WITHDRAWAL_PATH]
    with monkeypatch.context() as patch:
        patch.setitem(SIGNED_MESSAGE_HANDLERS, WITHDRAWAL_PATH, modify_receipt)
        with pytest.raises(JobError):
            leave_federation(site.home)
    assert not has_left(site.home)
    assert leave_federation(site.home).site == site.name
