"""The SuperLink process.

`flower-superlink` serves its unauthenticated Control API on TCP. This module serves the same application
on a Unix socket in the daemon's private directory, which no other user can access.
"""

import logging
from pathlib import Path

from attune.federation.transport.flower.child_process import (
    bind_unix_socket,
    emit_event,
    read_parent_settings,
)


def main() -> None:
    settings = read_parent_settings()

    import uvicorn

    from attune.federation.transport.flower._compat import create_superlink_app

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    app = create_superlink_app(settings["upload_ttl_seconds"])
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_keep_alive=60)
    listener = bind_unix_socket(Path(settings["socket_path"]))
    emit_event("listening")
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
