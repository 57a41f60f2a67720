"""The command `facenoise review`."""

import logging
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

from werkzeug.serving import make_server

from facenoise.auditing.tables import read_stamp
from facenoise.cleaning.reviewing import Review
from facenoise.errors import UserError
from facenoise.files import StrPath, locked
from facenoise.progress import log
from facenoise.report.review_server import LOOPBACK, make_app


def review(
    audit: StrPath, *, data: StrPath | None = None, port: int = 0, on_ready: Callable[[str], object] | None = None
) -> None:
    """Serve a page on this machine, on which you can look through an audit and overrule it. Ctrl+C ends it.

    Each decision is saved at once in the audit's decisions.json, which `pack` applies.

    Args:
        audit: The folder that `audit` wrote, or the folder `audit/` of a run.
        data: The audited data set. By default, it is looked for where it was when it was audited.
        port: The port to listen on. By default, any free port is used.
        on_ready: A function that receives the page's address, which contains a secret token. By default, the address is
            logged.

    Raises:
        UserError: If the audit or its data cannot be opened, the audit is already being reviewed, or the port is taken.
    """
    folder = Path(audit)
    read_stamp(folder)  # Check the folder first, because the lock would create it.
    token = secrets.token_urlsafe(16)
    with locked(folder), _listen(port) as listener:
        app = make_app(Review(folder, Path(data) if data else None), token)
        logging.getLogger("werkzeug").setLevel(logging.WARNING)  # Otherwise it logs every request, with the token.
        server = make_server(LOOPBACK, port, app, threaded=True, fd=listener.fileno())
        (on_ready or log.info)(f"http://{LOOPBACK}:{listener.getsockname()[1]}/{token}/")
        server.serve_forever()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port} ({error}). Choose another --port, or give none.") from None
