"""Real Redis servers on free ports: alone, under TLS, behind a Sentinel, or as a Cluster."""

import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import redis

from tests.support.needs import need_program
from tests.support.serving import eventually, free_port
from tests.support.tls import self_signed


class RedisServer:
    def __init__(self, folder, *arguments, port=None, config=None):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.process = None
        self._command = [need_program("redis-server"), *([str(config)] if config else [])]
        self._command += ["--bind", "127.0.0.1", *([] if config else ["--save", ""])]
        self._command += ["--port", str(self.port), "--dir", str(folder), *map(str, arguments)]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        eventually(self._listens)
        return self

    def stop(self):
        if self.process:
            self.thaw()
            self.process.terminate()
            self.process.wait()
            self.process = None

    def freeze(self):
        """Connections are still accepted, but nothing is answered."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def command(self, *words):
        with redis.Redis("127.0.0.1", self.port) as client:
            return client.execute_command(*words)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def _listens(self):
        assert self.process.poll() is None, f"{self._command} failed"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def redis_with_tls(folder):
    """Yields a URL with a password and the certificate to trust."""
    (certificate, key), port = self_signed(folder), free_port()
    tls = ["--port", 0, "--tls-port", port, "--tls-auth-clients", "no"]
    tls += ["--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisServer(folder, *tls, "--requirepass", "pass/word", port=port):
        yield f"rediss://:pass%2Fword@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"


@contextmanager
def redis_with_sentinel(folder, primary):
    """Yields the URL of a Sentinel that watches `primary`. The URL's first host is dead."""
    config = folder / "sentinel.conf"
    config.write_text(
        f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds main 1000\n"
        "sentinel failover-timeout main 2000\n"
    )
    with RedisServer(folder, "--sentinel", config=config) as sentinel, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        hosts = f"127.0.0.1:{dead.getsockname()[1]},127.0.0.1:{sentinel.port}"
        yield f"redis+sentinel://{hosts}/main/1"


@contextmanager
def redis_cluster(folder):
    """Yields the URL of one of two nodes. It has a single slot, and the other has the rest."""
    with ExitStack() as stack:
        nodes, buses = [], [free_port(), free_port()]
        for bus, slots in zip(buses, [(0, 0), (1, 16383)], strict=True):
            settings = ["--cluster-enabled", "yes", "--cluster-port", bus]
            settings += ["--cluster-config-file", f"{bus}.conf"]
            nodes.append(node := stack.enter_context(RedisServer(folder, *settings)))
            node.command("CLUSTER", "ADDSLOTSRANGE", *slots)
        nodes[0].command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        eventually(lambda: all(b"state:ok" in node.command("CLUSTER", "INFO") for node in nodes))
        yield f"redis+cluster://127.0.0.1:{nodes[0].port}"
