"""Scripts for an upstream that misbehaves, each with the error code that it must earn, if one."""

import asyncio

from aiohttp import web

from tests.support.upstream import Reply


def sends(piece, times=1, gap_s=0.0):
    async def reply(request, _body):
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(times):
            await response.write(piece)
            await asyncio.sleep(gap_s)
        return response

    return reply


def writes_raw(data, later=b""):
    async def reply(request, _body):
        request.transport.write(data)
        if later:
            await asyncio.sleep(0.05)
            request.transport.write(later)
        request.transport.close()
        raise asyncio.CancelledError

    return reply


CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\n \r\n"
FAULTS = {
    "hang": (Reply(delay_s=600), "timeout"),
    "trickle": (sends(b"\n", 10_000, 0.02), "timeout"),
    "flood": (sends(b"x" * 65536, 10**6), "reply_too_large"),
    "close": (writes_raw(b""), None),
    "not http": (writes_raw(b"\x00\xff rubbish\r\n\r\n"), None),
    "cut short": (writes_raw(b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{"), None),
    "bad gzip": (writes_raw(b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\nrubbish"), None),
    "bad chunk size": (writes_raw(CHUNKED, later=b"rubbish\r\n"), "reset"),
    "overlong chunk": (writes_raw(CHUNKED, later=b"1\r\nrubbish\r\n"), "reset"),
    "split chunk": (writes_raw(CHUNKED[:-2], later=b"\r\nrubbish\r\n"), "reset"),
    "html": (sends(b"<html>\xff</html>\n\n"), None),
    "bad event": (sends(b"data: {]\n\n"), None),
    "deep": (sends(b'data: {"choices": ' + b"[" * 9000 + b"\n\n"), None),
    "wrong shape": (sends(b'{"choices": 7}'), None),
}
