"""Replay protection for `JobRequest` by sequence number, independent of clocks.

The coordinator numbers its requests to each site. A site accepts only a number above the last one that it
accepted, and reports that number in every response. A coordinator that was restored from a backup
therefore learns from one rejected request where to continue.
"""

from typing import Annotated

from pydantic import Field

# Exceeds the number of requests that may have been signed but not delivered before a restore.
RESYNCHRONIZATION_GAP = 2**20

# Both fit a JSON number exactly. The second is lower, so that no reported value can overflow the first.
SequenceNumber = Annotated[int, Field(ge=1, lt=2**53)]
AcceptedSequenceNumber = Annotated[int, Field(ge=0, lt=2**52)]


def synchronize_sequence(last_sent: int, last_accepted: int) -> int:
    """Return the coordinator's counter for a site after a verified response.

    Args:
        last_sent: The coordinator's counter: the sequence number of its latest request to the site.
        last_accepted: The response's `last_sequence`.
    """
    return last_accepted + RESYNCHRONIZATION_GAP if last_accepted > last_sent else last_sent
