"""Writes a reply to its caller's socket."""

import contextlib
import fcntl
import termios
from array import array
from collections.abc import Iterable, Iterator

from aiohttp import HttpVersion11, web

from pdserve.contract.errors import CallerGone
from pdserve.runtime.time_slice import pace

_WRITE_BYTES = 1 << 18
# A reply of fewer pieces is quick to make, and does not wait behind large ones.
_QUICK_PIECES = 16


class CoalescedResponse(web.StreamResponse):
    """A streamed response whose headers share one write with the start of its body, as aiohttp's whole ones do."""

    _send_headers_immediately = False


@contextlib.contextmanager
def noticing_hang_up() -> Iterator[None]:
    """Wraps a use of the caller's socket, the only place where a `ConnectionError` means that the caller has left."""
    try:
        yield
    except ConnectionError:
        raise CallerGone from None


async def send(request: web.Request, response: web.StreamResponse, pieces: Iterable[bytes], last: bool) -> None:
    """Writes the pieces, and the headers if they are still unsent. A short, whole reply gets a Content-Length."""
    data = bytearray()
    for count, piece in enumerate(pieces):
        if len(data) >= _WRITE_BYTES:
            with noticing_hang_up():
                await _start(request, response, None)
                await response.write(data)
            data = bytearray()
        data += piece
        if count >= _QUICK_PIECES:
            await pace()
    with noticing_hang_up():
        await _start(request, response, len(data) if last else None)
        await (response.write_eof if last else response.write)(bytes(data))


async def _start(request: web.Request, response: web.StreamResponse, length: int | None) -> None:
    if response.prepared:
        return
    response.content_length = length
    if length is None and request.version < HttpVersion11:
        response.force_close()  # HTTP/1.0 has no chunks, so only the connection's end can end this reply.
    await response.prepare(request)


def unread_bytes(request: web.Request) -> int:
    """The bytes that were written and have not reached the caller. The kernel may hold megabytes of them."""
    transport, queued = request.transport, array("i", [0])
    if transport is None:
        return 0
    with contextlib.suppress(OSError, ValueError):  # The socket may have just closed.
        if sock := transport.get_extra_info("socket"):
            fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, queued)
    return transport.get_write_buffer_size() + queued[0]
