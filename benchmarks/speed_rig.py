"""Starts each gateway on one core, and loads it from the other."""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import aiohttp
import httpx
import psutil
import uvloop
import yaml
from httptools import HttpResponseParser

from benchmarks import speed_traffic
from tests.support.needs import ROOT
from tests.support.serving import TIERWISE, cli, eventually, free_port, write_config

KEY = "sk-benchmark-0123456789"
HEADERS = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
CHAT = "/v1/chat/completions"
PRICES = {"small": 0.1, "medium": 2, "large": 10}


@dataclass
class Load:
    requests: int
    errors: int
    median_us: float
    cpu_us: float  # the server's, per request
    peak_mb: float


@dataclass
class Server:
    url: str
    process: psutil.Process
    start_s: float = 0.0

    def cpu_s(self):
        # Linux's id for a process's CPU clock. What /proc gives is in steps of 10 ms.
        return sum(time.clock_gettime(~p.pid << 3 | 2) for p in self._tree())

    def memory_mb(self):
        return sum(p.memory_info().rss for p in self._tree()) / 1e6

    def ask(self, body, path=CHAT):
        return httpx.post(self.url + path, json=body, headers=HEADERS, timeout=60, verify=False)

    def load(self, bodies, connections, seconds, path=CHAT):
        """Each connection sends one request after another, and the last ones are waited for."""
        before = self.cpu_s()
        encoded = cycle([json.dumps(body).encode() for body in bodies])
        times, errors, peak_mb = uvloop.run(self._drive(encoded, connections, seconds, path))
        time.sleep(0.3)  # the last traces are written after the last reply
        cpu_us = (self.cpu_s() - before) * 1e6 / len(times)
        return Load(len(times), errors, median(times) * 1e6, cpu_us, peak_mb)

    def bare_median_us(self, bodies, seconds):
        """At one connection, from a client that does next to nothing itself."""
        requests, times, ended = cycle(list(map(_on_the_wire, bodies))), [], []
        parser = HttpResponseParser(SimpleNamespace(on_message_complete=lambda: ended.append(1)))
        with socket.create_connection(("127.0.0.1", httpx.URL(self.url).port)) as connection:
            end = time.perf_counter() + seconds
            while (began := time.perf_counter()) < end:
                connection.sendall(next(requests))
                while len(ended) == len(times):
                    piece = connection.recv(65536)
                    assert piece, "the server hung up"
                    parser.feed_data(piece)
                times.append(time.perf_counter() - began)
                assert parser.get_status_code() == 200
        return median(times) * 1e6

    async def _drive(self, bodies, connections, seconds, path):
        times, errors, peak_mb, end = [], 0, 0, time.perf_counter() + seconds

        async def keep_asking(session):
            nonlocal errors
            while (began := time.perf_counter()) < end:
                try:
                    async with session.post(self.url + path, data=next(bodies)) as response:
                        body = await response.read()
                    errors += response.status != 200 or b'"error":{' in body
                except aiohttp.ClientError:
                    errors += 1
                times.append(time.perf_counter() - began)

        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=HEADERS) as session:
            asking = asyncio.gather(*(keep_asking(session) for _ in range(connections)))
            while not (await asyncio.wait([asking], timeout=1))[0]:
                peak_mb = max(peak_mb, self.memory_mb())
            await asking
        return times, errors, peak_mb

    def _tree(self):
        return [self.process, *self.process.children(recursive=True)]


def _on_the_wire(body):
    data = json.dumps(body)
    headers = HEADERS | {"host": "127.0.0.1", "accept": "*/*", "content-length": len(data)}
    lines = [f"POST {CHAT} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", data]).encode()


def split_cores():
    """Keep this process and its helpers to the last core; return the first, for the gateway."""
    first, *_, last = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {last})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return first


@contextmanager
def running(command, port, folder, *, core=None, env=None):
    """The server, timed from its launch to its first answer."""
    pinned = ["taskset", "-c", str(core)] if core is not None else []
    began = time.monotonic()
    with (
        (folder / f"{port}.log").open("w") as log,
        subprocess.Popen(
            [*pinned, *map(str, command)], stdout=log, stderr=log, env=os.environ | (env or {})
        ) as process,
    ):
        server = Server(f"http://127.0.0.1:{port}", psutil.Process(process.pid))
        first = speed_traffic.bodies(1000)[0]

        def answers():
            assert process.poll() is None, Path(log.name).read_text()
            try:
                return server.ask(first).raise_for_status()
            except httpx.TransportError:
                return None

        try:
            eventually(answers, 120)
            server.start_s = time.monotonic() - began
            yield server
        finally:
            process.terminate()


def upstream(folder):
    port = free_port()
    return running([sys.executable, "-m", "benchmarks.speed_upstream", port], port, folder)


def certified_config(folder, upstream_url, store_url):
    """The shipped floors, a key, Redis, and a plan certified on generated rows."""
    tiers = [
        {"name": name, "model": name, "base_url": f"{upstream_url}/v1", "api_key": "sk-upstream"}
        | {"price": {"input": price, "output": price * 5}}
        for name, price in PRICES.items()
    ]
    floors = yaml.safe_load((ROOT / "config.yaml").read_text())["floors"]
    config = {"tiers": tiers, "floors": floors, "store": store_url, "keys": [KEY]}
    path = write_config(folder, config)
    rows = folder / "rows.jsonl"
    rows.write_text("\n".join(map(json.dumps, speed_traffic.outcome_rows(3000))))
    fitted = cli("fit", rows, "--config", path, "--json")
    assert json.loads(fitted.stdout)[0]["summary"]["certificate"], fitted.stderr
    return path


def tierwise(config_path, core):
    port = free_port()
    command = [*TIERWISE, "serve", "--config", config_path, "--port", port]
    return running(command, port, config_path.parent, core=core)


def litellm(folder, upstream_url, core):
    reach = {"api_base": f"{upstream_url}/v1", "api_key": "sk-upstream"}
    models = [
        {"model_name": name, "litellm_params": {"model": f"openai/{name}", **reach}}
        for name in PRICES
    ]
    tiers = {"SIMPLE": "small", "MEDIUM": "medium", "COMPLEX": "large", "REASONING": "large"}
    router = {
        "model": "auto_router/complexity_router",
        "complexity_router_config": {"tiers": tiers},
    }
    models.append({"model_name": "auto", "litellm_params": router})
    path = folder / "litellm.yaml"
    path.write_text(yaml.safe_dump({"model_list": models, "general_settings": {"master_key": KEY}}))
    port = free_port()
    command = [ROOT / ".tools/litellm/bin/litellm", "--config", path, "--host", "127.0.0.1"]
    command += ["--port", port, "--telemetry", "False"]
    return running(command, port, folder, core=core, env={"LITELLM_LOCAL_MODEL_COST_MAP": "True"})
