"""Explains why a collective failed. gloo and NCCL raise a RuntimeError whatever the cause."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from facenoise.errors import UserError, is_out_of_memory

# These phrases mean that another process has ended. Three are gloo's, and the last two are NCCL's.
_PEER_IS_GONE = ("closed by peer", "reset by peer", "broken pipe", "remote process exited", "ncclremoteerror")
_QUOTED_CHARACTERS = 300


class PeerLost(Exception):
    """A collective failed, because another process has ended."""


@contextmanager
def explain_collective() -> Iterator[None]:
    """Turn a collective's failure into `PeerLost` or a `UserError`. Errors with other causes pass through."""
    try:
        yield
    except RuntimeError as error:
        text = str(error).lower()
        if is_out_of_memory(error):
            raise
        if any(words in text for words in _PEER_IS_GONE):
            raise PeerLost(str(error)) from error
        if "nccl" in text:
            raise UserError(
                f"NCCL failed: {_quote(error)} Run again with NCCL_DEBUG=INFO to see why. Common cures: a larger "
                "/dev/shm in a container, NCCL_SOCKET_IFNAME across machines, or NCCL_P2P_DISABLE=1 (docs/gpus.md)."
            ) from None
        if "gloo" in text:
            raise UserError(cannot_connect(error)) from None
        raise


def cannot_connect(error: Exception) -> str:
    """Return the message for processes that cannot reach each other through gloo."""
    interfaces = ", ".join(name for _, name in socket.if_nameindex())
    return (
        f"The processes cannot reach each other through gloo: {_quote(error)} By default, gloo listens at "
        f"the address of the host name ({socket.gethostname()}), which other machines often cannot reach. On each "
        f"machine, set GLOO_SOCKET_IFNAME to the network interface that joins them. This machine has: {interfaces}."
    )


def _quote(error: Exception) -> str:
    """Return the end of the error's text on one line. Both libraries put the cause last."""
    return " ".join(str(error).split())[-_QUOTED_CHARACTERS:].rstrip(".") + "."
