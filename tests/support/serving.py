"""Real servers on loopback: upstreams in a thread, and the gateway in a thread or a process."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import yaml
from aiohttp import web

from tierwise.gateway.config.loading import load_config
from tierwise.gateway.server.process import build_server, listen
from tierwise.gateway.store.logs import FAILURES, TRACES
from tierwise.gateway.store.opening import open_store

TIERWISE = [sys.executable, "-m", "tierwise.gateway"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(probe, timeout_s=30):
    """The first truthy result of `probe`. The limit is generous: it guards against a hang only."""
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def write_config(folder, config):
    path = Path(folder) / "config.yaml"
    path.write_text(config if isinstance(config, str) else yaml.safe_dump(config, sort_keys=False))
    return path


def cli(*arguments, cwd=None, env=None, stdin=None):
    """Run the real command, and return its CompletedProcess."""
    return subprocess.run(
        [*TIERWISE, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=stdin,
        capture_output=True,
        text=True,
        check=False,
    )


@contextmanager
def serve_aiohttp(app, port=0, tls=None):
    """Yields the base URL, ending in /v1. A handler is cancelled when its caller leaves."""
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    listener = listen("127.0.0.1", port)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def start():
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096, ssl_context=tls).start()

    asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}/v1"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@dataclass
class Gateway:
    url: str  # without /v1
    config_path: Path
    http: httpx.Client
    openai: openai.OpenAI
    process: subprocess.Popen | None = None

    def post(self, content="Hello", *, headers=None, **fields):
        """One chat completion, as a raw response."""
        body = {"model": "auto", "messages": [{"role": "user", "content": content}], **fields}
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    @contextmanager
    def store(self):
        with closing(open_store(load_config(self.config_path, need_keys=False))) as store:
            yield store

    def records(self, log):
        with self.store() as store:
            return list(log.records(store))

    def trace(self, response):
        """The trace of a response, once it has been written."""
        with self.store() as store:
            return eventually(lambda: TRACES.find(store, response.headers["x-tierwise-trace"]))

    def failure(self, response):
        with self.store() as store:
            return eventually(lambda: FAILURES.find(store, response.headers["x-tierwise-trace"]))

    def log_text(self):
        """What a gateway process has written to standard error."""
        return (self.config_path.parent / f"gateway-{self.url.rpartition(':')[2]}.log").read_text()


@contextmanager
def _clients(port, config_path, key, process=None):
    url = f"http://127.0.0.1:{port}"
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with (
        httpx.Client(base_url=url, headers=headers, timeout=60, verify=False) as http,
        openai.OpenAI(base_url=f"{url}/v1", api_key=key or "unused", max_retries=0) as client,
    ):
        yield Gateway(url, config_path, http, client, process)


@contextmanager
def gateway_thread(config_path, key=None):
    """The real application under uvicorn, in this process: quick to start."""
    server = build_server(load_config(config_path), "127.0.0.1")
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive())
            assert server.started
            with _clients(port, config_path, key) as gateway:
                yield gateway
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def gateway_process(config_path, *arguments, key=None, env=None, **popen):
    """`tierwise serve` as users run it."""
    port = free_port()
    command = [*TIERWISE, "serve", "--config", str(config_path), "--port", str(port), *arguments]
    log_path = config_path.parent / f"gateway-{port}.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stderr=log, env={**os.environ, **(env or {})}, **popen)
    try:
        eventually(lambda: process.poll() is not None or is_up(f"http://127.0.0.1:{port}"), 60)
        assert process.poll() is None, log_path.read_text()
        with _clients(port, config_path, key, process) as gateway:
            yield gateway
    finally:
        process.terminate()
        process.wait()


def is_up(url, path="/healthz"):
    try:
        with urllib.request.urlopen(url + path, timeout=30):
            return True
    except OSError:
        return False
