"""Authentication of the messages that a site posts to the gateway."""

from typing import TypeVar

from attune.errors import StateError
from attune.federation.protocol.envelope import SignedEnvelope, parse_unverified_message, verify_message
from attune.federation.protocol.site_messages import SiteMessage
from attune_server.context import CoordinatorContext
from attune_server.storage.entities import Site

SiteMessageT = TypeVar("SiteMessageT", bound=SiteMessage)


def verify_site_message(
    context: CoordinatorContext, message_class: type[SiteMessageT], envelope: SignedEnvelope
) -> tuple[SiteMessageT, Site]:
    """Return the verified message, and the enrolled site that signed it.

    Raises:
        JobError: The message is malformed, or not signed by the site.
        StateError: The site is not enrolled, or the message is for another federation.
    """
    site = context.repository.find_site(parse_unverified_message(message_class, envelope).site)
    if site is None or site.signing_key is None or not site.is_enrolled:
        raise StateError("The coordinator does not know this site. It may have been revoked or erased.")
    message = verify_message(message_class, envelope, site.signing_key)
    if message.federation != context.federation_id:
        raise StateError("This message belongs to another federation.")
    return message, site
