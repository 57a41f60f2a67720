"""`facenoise review`"""

import logging
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

from werkzeug.serving import make_server

from facenoise.cleaning.edits import read_stamp
from facenoise.cleaning.reviewing import Review
from facenoise.errors import UserError
from facenoise.files import StrPath, locked
from facenoise.progress import log
from facenoise.report.review_server import LOOPBACK, make_app


def review(
    audit: StrPath, *, data: StrPath | None = None, port: int = 0, on_ready: Callable[[str], object] | None = None
) -> None:
    """Serve a page on this machine, on which to look at an audit and overrule it. It returns at Ctrl+C.

    Each decision is saved at once, in the audit's decisions.json, which `pack` applies.

    Args:
        audit: The folder that `audit` wrote, or a run's.
        data: The audited data set. Default: where it was when it was audited.
        port: Default: any that is free.
        on_ready: Called with the page's address, which holds its secret token. Default: the address is logged.

    Raises:
        UserError: If the audit or its data cannot be opened, it is being reviewed already, or the port is taken.
    """
    folder = Path(audit)
    read_stamp(folder)  # Before the lock, which would make the folder.
    token = secrets.token_urlsafe(16)
    with locked(folder), _listen(port) as listener:
        app = make_app(Review(folder, Path(data) if data else None), token)
        logging.getLogger("werkzeug").setLevel(logging.WARNING)  # It would log every face, with the token.
        server = make_server(LOOPBACK, port, app, threaded=True, fd=listener.fileno())
        (on_ready or log.info)(f"http://{LOOPBACK}:{listener.getsockname()[1]}/{token}/")
        server.serve_forever()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port} ({error}). Choose another --port, or give none.") from None
