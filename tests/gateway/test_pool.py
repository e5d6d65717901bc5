"""What a tier's server sees of a direct call, and the forms in which it may reply."""

import asyncio
import gzip
import socket
import ssl
from base64 import b64encode
from contextlib import asynccontextmanager, closing, suppress

import pytest
import uvloop
from aiohttp.http import StreamWriter
from yarl import URL

from tests.support.serving import gateway_process, serve_aiohttp, write_config
from tests.support.tls import self_signed
from tests.support.upstream import Upstream
from tierwise.gateway.upstreams.pool import FAILURES, Pool

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
STRAY = OK.replace(b"ok", b"no")
TOO_LARGE = OK.replace(b"200 OK", b"413 Too Large")
ZIPPED = gzip.compress(b"ok", mtime=0)  # it is in a test's name, which workers must agree on
LARGE = bytes(range(256)) * 100_000  # more than the sockets' buffers hold


class Server:
    """Gives every request the same bytes, and keeps what it was sent."""

    def __init__(self, reply=OK, *, reads_body=True, closes=False):
        self.reply, self.reads_body, self.closes = reply, reads_body, closes
        self.requests, self.writers = [], []

    async def serve(self, reader, writer):
        self.writers.append(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().splitlines()
                headers = sorted(tuple(line.split(": ", 1)) for line in lines)
                size = int(dict(headers).get("Content-Length", 0)) * self.reads_body
                self.requests.append((first, headers, await reader.readexactly(size)))
                writer.write(self.reply)
                if self.closes:
                    writer.close()
                if not self.reads_body:
                    return

    @asynccontextmanager
    async def pool(self):
        pool, listener = Pool(), await asyncio.start_server(self.serve, "127.0.0.1", 0)
        port = listener.sockets[0].getsockname()[1]
        self.url = URL(f"http://127.0.0.1:{port}/v1/path?a=b c")
        try:
            yield pool
        finally:
            await pool.close()
            listener.close()
            for writer in self.writers:
                writer.transport.abort()


def call(server, *bodies, method="POST", headers=(), user=None):
    """Each reply's status and body."""

    async def run():
        replies = []
        async with server.pool() as pool:
            for body in bodies:
                url = server.url.with_user(user)
                reply = await pool.send(method, url, headers, body)
                replies.append((reply.head.code, await reply.content.read()))
                reply.close()
        return replies

    return uvloop.run(run())


@pytest.mark.parametrize(
    "reply",
    [
        OK,
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n" + OK,
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: %d\r\n\r\n%b"
        % (len(ZIPPED), ZIPPED),
    ],
)
def test_one_connection_carries_bodies_of_every_size_whole(reply):
    server, bodies = Server(reply), [b"long enough", b"", LARGE, b"x"]
    assert call(server, *bodies) == [(200, b"ok")] * 4
    assert [body for _, _, body in server.requests] == bodies
    assert len(server.writers) == 1


@pytest.mark.parametrize(
    ("reply", "closes"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nok", True),
        (OK.replace(b"OK\r\n", b"OK\r\nconnection: close\r\n"), False),
        (OK + STRAY, False),
    ],
)
def test_a_connection_that_is_ended_or_holds_a_stray_reply_is_not_used_again(reply, closes):
    server = Server(reply, closes=closes)
    assert call(server, b"1", b"2") == [(200, b"ok")] * 2
    assert len(server.writers) == 2


@pytest.mark.parametrize("stray", [STRAY, STRAY[:-1], b"rubbish\r\n\r\n"])
def test_what_arrives_on_an_idle_connection_is_not_taken_for_the_next_reply(stray):
    async def run():
        async with (server := Server()).pool() as pool:
            for _ in range(3):
                reply = await pool.send("POST", server.url, (), b"{}")
                assert await asyncio.wait_for(reply.content.read(), 5) == b"ok"
                reply.close()
                server.writers[-1].write(stray)
                await asyncio.sleep(0.05)

    uvloop.run(run())


def test_the_reply_to_head_has_no_body_whatever_its_length_says():
    server = Server(OK.removesuffix(b"ok"))
    assert call(server, b"", b"", method="HEAD") == [(200, b"")] * 2


def test_only_a_call_that_is_safe_to_repeat_is_sent_again_when_a_connection_drops():
    for method, tries in (("GET", 2), ("DELETE", 2), ("POST", 1)):
        server = Server(b"", closes=True)
        with pytest.raises(FAILURES):
            call(server, b"", method=method)
        assert len(server.requests) == tries


def test_a_refusal_is_read_though_the_server_stops_reading_the_body():
    server = Server(TOO_LARGE, reads_body=False)
    assert call(server, LARGE, LARGE) == [(413, b"ok")] * 2
    assert len(server.writers) == 2


def test_a_refusal_is_read_though_the_server_hangs_up_on_the_body(monkeypatch):
    """The server acts between two writes, as one in another process may."""
    write, sent = StreamWriter.write, []

    async def run(listener):
        async def write_and_be_refused(writer, piece, **options):
            await write(writer, piece[:100], **options)  # little enough never to wait
            sent.append(piece)
            if len(sent) == 2:
                with listener.accept()[0] as accepted:
                    accepted.sendall(TOO_LARGE)

        monkeypatch.setattr(StreamWriter, "write", write_and_be_refused)
        url = URL.build(scheme="http", host="127.0.0.1", port=listener.getsockname()[1])
        pool = Pool()
        try:
            with closing(await pool.send("POST", url, (), LARGE)) as reply:
                return reply.head.code
        finally:
            await pool.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert uvloop.run(run(listener)) == 413


def test_the_later_of_two_headers_counts_and_a_user_in_the_url_is_basic_auth():
    server = Server(OK.replace(b"OK\r\n", b"OK\r\nset-cookie: a=b\r\n"))
    headers = (("User-Agent", "ours"), ("User-agent", "theirs"), ("Accept-Encoding", "gzip"))
    call(server, b"", b"", method="GET", headers=headers, user="me")
    expected = [
        ("Accept", "*/*"),
        ("Accept-Encoding", "gzip"),
        ("Authorization", f"Basic {b64encode(b'me:').decode()}"),
        ("Host", f"127.0.0.1:{server.url.port}"),
        ("User-agent", "theirs"),
    ]
    assert server.requests == [("GET /v1/path?a=b+c HTTP/1.1", expected, b"")] * 2


def test_a_header_cannot_start_another():
    server = Server()
    with pytest.raises(ValueError, match="injection"):
        call(server, b"{}", headers=(("X-Note", "a\r\nX-Other: b"),))
    assert server.requests == []


@pytest.mark.parametrize("trusted", [True, False])
def test_a_tier_is_called_over_tls_only_if_its_certificate_is_trusted(tmp_path, trusted):
    (certificate, key), upstream = self_signed(tmp_path), Upstream()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    env = {"SSL_CERT_FILE": str(certificate)} if trusted else {}
    prompts = ["Hello", "word " * 600_000]
    with (
        serve_aiohttp(upstream.app, tls=tls) as upstream.url,
        gateway_process(write_config(tmp_path, {"tiers": upstream.tiers()}), env=env) as gateway,
    ):
        statuses = [gateway.post(text, stream=text == "Hello").status_code for text in prompts]
    assert statuses == [200 if trusted else 502] * 2
    assert [body["messages"][0]["content"] for body in upstream.requests] == prompts * trusted
