"""Tiers that hang, trickle, reset or send rubbish, and parsers under arbitrary input."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.bad_replies import FAULTS
from tests.support.scraping import scrape
from tests.support.upstream import Reply
from tierwise.gateway.dialects.chat import CHAT
from tierwise.gateway.dialects.responses import RESPONSES
from tierwise.gateway.sse import EventParser
from tierwise.gateway.upstreams.breaker import FAILURES_TO_OPEN, OPEN_S, Breakers
from tierwise.policies.errors import RequestError, UpstreamError


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("endless", [False, True])
def test_each_fault_costs_one_attempt_and_the_next_tier_answers(
    start_gateway, upstream, stream, endless
):
    faults = {name: fault for name, fault in FAULTS.items() if (fault[1] == "timeout") == endless}
    tiers = upstream.tiers(small={"timeout_s": 0.2 if endless else 60})
    gateway = start_gateway(tiers=tiers, limits={"reply_mb": 0.1})
    responses = {}
    for name, (script, _) in faults.items():
        upstream.reset()
        upstream.script["small-model"] = script
        responses[name] = response = gateway.post(stream=stream)
        assert (name, response.status_code) == (name, 200)
        assert response.headers["x-tierwise-path"] == "small,medium", name
        assert upstream.models.count("small-model") <= 1, name
        upstream.reset()
        gateway.post()  # keeps the circuit closed
    for name, (_, code) in faults.items():
        error = gateway.trace(responses[name]).attempts[0].error
        assert error == code if code else error, name


def test_one_deadline_covers_all_attempts(start_gateway, upstream):
    upstream.script = dict.fromkeys(["small-model", "medium-model"], Reply(delay_s=600))
    tiers = upstream.tiers(small={"timeout_s": 0.1})
    response = start_gateway(tiers=tiers, limits={"deadline_s": 1}).post()
    assert (response.status_code, response.json()["error"]["code"]) == (504, "deadline")
    assert response.headers["x-tierwise-path"] == "small,medium"


def test_failing_tiers_are_skipped_but_the_top_is_always_tried(start_gateway, upstream, caplog):
    gateway = start_gateway()
    upstream.script = {tier["model"]: Reply(status=500) for tier in upstream.tiers()}
    assert gateway.post().headers["x-should-retry"] == "false"
    for _ in range(7):
        assert gateway.post().status_code == 500
    assert [upstream.models.count(model) for model in upstream.script] == [5, 5, 8]
    assert scrape(gateway)("circuit_open", tier="small") == 1
    assert caplog.text.count('The tier "small" keeps failing (http_500)') == 1


def test_an_open_circuit_lets_one_call_through_each_period_and_bad_requests_never_open_it():
    breakers = Breakers()
    for _ in range(FAILURES_TO_OPEN):
        breakers.record("down", UpstreamError("", status=503), 0)
        breakers.record("alive", UpstreamError("", status=400), 0)
    assert breakers.open_tiers() == ["down"]
    assert [breakers.admits("down", now) for now in (1, OPEN_S, OPEN_S + 1)] == [False, True, False]
    breakers.record("down", None, OPEN_S + 2)
    assert breakers.admits("down", OPEN_S + 2)


SSE_PARTS = [b"data", b":", b" ", b"\r", b"\n", b"\n", b"\ndata:", b"x", b"\xef\xbb\xbf", b"\xff"]


@given(st.lists(st.sampled_from(SSE_PARTS), min_size=8).map(b"".join), st.integers(1, 5))
def test_any_bytes_give_the_same_events_however_they_are_cut(stream, size):
    parser = EventParser()
    pieces = (stream[at : at + size] for at in range(0, len(stream), size))
    assert [event for piece in pieces for event in parser.feed(piece)] == EventParser().feed(stream)


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SOUND = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "max_tokens": 5,
        "stream": True,
        "stream_options": {"include_obfuscation": False},
    },
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {}}],
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "max_output_tokens": 5,
    },
}
ODD_VALUES = [None, True, -1, 10**30, float("nan"), float("inf"), "", "\ud800", [], [[]], [7], {}]


def each_with_one_odd_value(value):
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, item in value.items():
            yield {name: other for name, other in value.items() if name != key}
            yield from (value | {key: odd} for odd in each_with_one_odd_value(item))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], o, *value[at + 1 :]] for o in each_with_one_odd_value(item))


@pytest.mark.parametrize("dialect", SOUND, ids=lambda dialect: dialect.name)
def test_no_odd_value_anywhere_in_a_request_crashes_the_gateway(start_gateway, upstream, dialect):
    upstream.script["small-model"] = Reply("{}")
    gateway = start_gateway(floors=[{"match": {"user": "lawsuit"}, "tier": "large"}])
    crashes = []
    for body in map(json.dumps, each_with_one_odd_value({"model": "auto"} | SOUND[dialect])):
        reply = gateway.http.post(
            f"/v1{dialect.path}", content=body, headers={"connection": "close"}
        )
        if "internal_error" in reply.text:
            crashes.append(body)
    assert crashes == []


@given(st.sampled_from(list(SOUND)), st.integers(0, 500), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_request_is_read_or_refused(dialect, at, length, damage):
    body = json.dumps({"model": "auto"} | SOUND[dialect]).encode()
    with suppress(RequestError):
        assert dialect.read(body[:at] + damage + body[at + length :]).request.messages
