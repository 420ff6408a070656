"""A reply's way to its caller's socket."""

import asyncio
from unittest import mock

import pytest
from aiohttp.http_writer import StreamWriter
from aiohttp.test_utils import make_mocked_request

from pdserve.fronts.http.sending import CoalescedResponse, send


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("body", [b"first", b""])
async def test_the_headers_and_the_start_of_the_body_take_one_write(body, last):
    writes = []
    transport = mock.Mock(is_closing=lambda: False, write=writes.append)
    transport.writelines = lambda pieces: writes.append(b"".join(pieces))
    writer = StreamWriter(mock.Mock(transport=transport, _paused=False), asyncio.get_running_loop())
    await send(make_mocked_request("POST", "/", writer=writer), CoalescedResponse(), [body], last)
    (written,) = writes
    head, _, rest = written.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    assert rest == (b"5\r\nfirst\r\n" if body and not last else body)
