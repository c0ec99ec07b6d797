"""The Flower transport. No other package imports Flower, so an upgrade changes only this one.

Flower transports signed, opaque payloads. Its state is in memory, its run is disposable, its APIs listen
on private Unix sockets only, and no app bundle is ever executed.
"""

import os
from importlib.metadata import version

# Flower reads these on import. Without them it sends telemetry and checks for updates.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")


def get_transport_version() -> str:
    return f"Flower {version('flwr')}"
