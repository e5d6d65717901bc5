"""However a request ends, it is freed at once: the collector counts objects, not their bytes."""

import gc
from contextlib import suppress
from types import FrameType

import httpx
import psutil
import pytest

from tests.support.bad_replies import FAULTS
from tests.support.module_gateway import scripted_gateway
from tests.support.serving import eventually, free_port, gateway_process, write_config
from tests.support.upstream import Reply, Upstream
from tierwise.gateway.dialects.base import Inbound
from tierwise.gateway.server.client import Client
from tierwise.gateway.store.logs import AUDITS
from tierwise.gateway.upstreams.call import Call
from tierwise.gateway.upstreams.direct import HttpSource

LARGE = ("x" * 999 + " ") * 3000
SCRIPTS = {name: script for name, (script, _) in FAULTS.items()} | {
    "answer": Reply("Fine."),
    "refusal": Reply(status=400),
    "outage": Reply(status=500),
    "reset": Reply("word " * 200, reset_after=100),
}


def holds_a_request(thing):
    if type(thing) is FrameType:
        return thing.f_globals.get("__package__") == "tierwise.gateway.upstreams"
    return type(thing) in (Client, Inbound, Call, HttpSource)


@pytest.fixture
def kept():
    """With the collector off, gives the kinds of requests' objects that are newly alive."""

    def alive():
        return list(filter(holds_a_request, gc.get_objects()))

    gc.collect()
    earlier = alive()
    gc.disable()
    yield lambda: {type(o).__name__ for o in alive() if not any(o is e for e in earlier)}
    gc.enable()


def ask_in_every_way(gateway):
    hello = [{"role": "user", "content": "Hello"}]
    for path, fields in (
        ("chat/completions", {"messages": hello}),
        ("chat/completions", {"messages": [7]}),
        ("responses", {"input": hello}),
        ("embeddings", {}),
    ):
        for stream in (False, True):
            with suppress(httpx.TransportError):
                gateway.http.post(f"/v1/{path}", json={"model": "auto", "stream": stream} | fields)


@pytest.mark.parametrize("ends_by", ["reply", "timeout", "deadline", "leaving"])
def test_no_ending_leaves_a_request_to_the_collector(tmp_path, monkeypatch, kept, ends_by):
    def limit_s(of):
        return 0.05 if of == ends_by else 60 if ends_by == "reply" else 0.3

    def configure(upstream):
        tier = {"timeout_s": limit_s("timeout")}
        return {
            "tiers": upstream.tiers(small=tier | {"samples": 2}, medium=tier, large=tier),
            "limits": {"reply_mb": 0.1, "deadline_s": limit_s("deadline")},
            "passthrough": ["embeddings"],
        }

    monkeypatch.setattr("tierwise.gateway.upstreams.breaker.FAILURES_TO_OPEN", 1000)
    upstream = Upstream()
    upstream.app.router.add_post("/v1/embeddings", upstream.handle)
    with scripted_gateway(tmp_path, configure, upstream) as (gateway, _):
        gateway.http.timeout = limit_s("leaving")
        for name, script in SCRIPTS.items():
            if (name in ("hang", "trickle")) != (ends_by == "reply"):
                models = ["auto", *(tier["model"] for tier in upstream.tiers())]
                upstream.script = dict.fromkeys(models, script)
                ask_in_every_way(gateway)
                with suppress(AssertionError):
                    eventually(lambda: not kept(), 10)
                assert (name, kept()) == (name, set())


def test_nor_does_a_tier_that_is_not_listening(start_gateway, upstream, kept):
    dead = {"base_url": f"http://127.0.0.1:{free_port()}/v1"}
    assert start_gateway(tiers=upstream.tiers(small=dead)).post().status_code == 200
    eventually(lambda: not kept())


def test_nor_does_an_audit(start_gateway, kept):
    gateway = start_gateway(
        tasks={"default": {"grader": "agreement"}}, audit={"rate": 1, "budget_usd_per_day": 1000}
    )
    eventually(lambda: gateway.post() and gateway.records(AUDITS))
    eventually(lambda: not kept())


@pytest.mark.parametrize(("prompt", "reply"), [(LARGE, "Hi"), ("Hi", LARGE)], ids=["ask", "reply"])
def test_what_litellm_leaves_of_large_texts_does_not_pile_up(upstream, tmp_path, prompt, reply):
    config = {"tiers": [upstream.litellm_tier()]}
    with gateway_process(write_config(tmp_path, config)) as gateway:
        process, sizes_mb = psutil.Process(gateway.process.pid), []
        for _ in range(30):
            upstream.script["m"] = Reply(reply)
            gateway.post(prompt).raise_for_status()
            sizes_mb.append(process.memory_info().rss / 1e6)
            upstream.reset()
    assert max(sizes_mb) - sizes_mb[0] < 70  # left alone, 3 to 6 stay for each request
