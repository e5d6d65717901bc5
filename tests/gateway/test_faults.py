"""Faults that users of other gateways have met, each through the real server."""

import asyncio
import json
import socket

import openai
import pytest
from aiohttp import web

from tests.support.module_gateway import CHAT_TOOLS, FROM_SMALL, NATIVE, scripted_gateway
from tests.support.needs import need_shared
from tests.support.responses_upstream import event_stream
from tests.support.serving import eventually, free_port, gateway_process, write_config
from tests.support.spec import assert_valid, events_of
from tests.support.upstream import Reply, respond, tool_call
from tierwise.gateway.server import client
from tierwise.gateway.store.logs import TRACES

HELLO = [{"role": "user", "content": "Hello"}]
LONG = "word " * 200
REFUSAL = "I cannot help with that. "
# Every request is drawn for an audit, so cheap tiers are asked for logprobs.
SCORED = {
    "tasks": {"default": {"start": "small", "grader": "agreement"}},
    "audit": {"rate": 1, "budget_usd_per_day": 1000},
}


def configure(upstream):
    small = {"context_tokens": 2000, "max_output_tokens": 100}
    small["price"] = {"input": 1, "output": 2, "cached_input": 0.1}
    medium = {"supports": {"max_tokens_field": "max_completion_tokens", "developer_role": False}}
    return {"tiers": upstream.tiers(small=small, medium=medium)}


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with scripted_gateway(tmp_path_factory.mktemp("faults"), configure) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    gateway, upstream = shared_rig
    upstream.reset()
    for model in ("small", "medium"):  # so that no test inherits failures towards an open circuit
        gateway.post(model=model)
    upstream.reset()
    return shared_rig


def chunks(*choices, done=True, **last_fields):
    """A script that streams these choices, with further fields on the last chunk."""

    async def script(request, body):
        response = await event_stream(request)
        for choice in choices:
            chunk = {"choices": [{"index": 0, **choice}], "model": body["model"]}
            chunk |= last_fields if choice is choices[-1] else {}
            await response.write(b"data: %b\n\n" % json.dumps(chunk).encode())
        await response.write_eof(b"data: [DONE]\n\n" * done)
        return response

    return script


def raw_request(gateway, times=1, **fields):
    """An open socket on which a chat request has been sent."""
    body = json.dumps(fields)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    connection = socket.create_connection(("127.0.0.1", gateway.http.base_url.port))
    connection.sendall(f"{head}\r\n\r\n{body}".encode() * times)
    return connection


def text_of(response):
    choices = [choice for event in events_of(response.text) for choice in event.get("choices", ())]
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def test_an_accepted_prefix_reaches_the_client_while_the_tier_is_still_writing(rig):
    gateway, upstream = rig
    upstream.script["small-model"] = Reply(LONG * 100, token_delay_s=0.002)
    with gateway.openai.chat.completions.create(model="auto", messages=HELLO, stream=True) as live:
        assert [next(live).model for _ in range(80)] == ["small-model"] * 80
        assert upstream.cancelled == []
    eventually(lambda: upstream.cancelled == ["small-model"])


def test_a_rejected_draft_is_cancelled_and_costs_only_its_prefix(rig):
    gateway, upstream = rig
    upstream.script["small-model"] = Reply(REFUSAL + LONG * 100, token_delay_s=0.002)
    response = gateway.post(stream=True)
    assert text_of(response) == "This is medium-model."
    eventually(lambda: upstream.cancelled == ["small-model"])
    assert 0 < gateway.trace(response).attempts[0].usage.completion_tokens < 2000


def test_a_waiting_client_is_kept_alive_between_events(rig, monkeypatch):
    gateway, upstream = rig
    monkeypatch.setattr(client, "KEEP_ALIVE_S", 0.02)
    upstream.script["small-model"] = Reply("", delay_s=0.4)
    response = gateway.post(stream=True)
    blocks = response.text.removesuffix("\n\n").split("\n\n")
    assert blocks[0] == ": keep-alive"
    assert all(block == ": keep-alive" or block.startswith("data: ") for block in blocks)
    assert text_of(response) == "This is medium-model."
    assert gateway.trace(response).tier == "medium"


@pytest.mark.parametrize("ending", ["reset", "close", "done"])
def test_an_unfinished_stream_goes_up_if_held_and_is_an_error_if_sent(rig, ending):
    gateway, upstream = rig

    def unfinished(words):
        if ending == "reset":
            return Reply(LONG, reset_after=words)
        return chunks(*[{"delta": {"content": "word "}}] * words, done=ending == "done")

    upstream.script["small-model"] = unfinished(3)
    assert text_of(gateway.post(stream=True)) == "This is medium-model."

    async def breaks_later(request, body):
        response = await event_stream(request)
        chunk = {"choices": [{"index": 0, "delta": {"content": LONG}}]}
        await response.write(b"data: %b\n\n" % json.dumps(chunk).encode())
        await asyncio.to_thread(eventually, lambda: seen)
        if ending == "reset":
            request.transport.abort()
        else:
            await response.write_eof(b"data: [DONE]\n\n" * (ending == "done"))
        return response

    upstream.reset()
    upstream.script["small-model"], seen = breaks_later, []
    stream = gateway.openai.chat.completions.create(model="auto", messages=HELLO, stream=True)
    seen.append(next(stream))
    with pytest.raises(openai.APIError) as caught:
        next(stream)
    assert_valid({"error": caught.value.body}, "ErrorResponse")
    assert upstream.models == ["small-model"]


def test_a_live_stream_that_stands_still_ends_in_an_error(start_gateway, upstream):
    upstream.script["large-model"] = Reply(LONG, token_delay_s=60)
    gateway = start_gateway(tiers=upstream.tiers(large={"timeout_s": 0.5}))
    assert "timeout" in gateway.post(model="large", stream=True).text.rsplit("data: ")[-1]
    eventually(lambda: upstream.cancelled == ["large-model"])


def test_parallel_calls_that_end_with_stop_are_judged_and_rebuilt(rig):
    gateway, upstream = rig
    calls = [tool_call("get_weather", city, city=city) for city in ("Oslo", "Rome")]
    upstream.script["small-model"] = Reply(None, [calls[0], tool_call("invented", "b")])
    upstream.script["medium-model"] = Reply(None, calls, finish_reason="stop")
    with gateway.openai.chat.completions.stream(
        model="auto", messages=HELLO, tools=CHAT_TOOLS
    ) as s:
        rebuilt = s.get_final_completion().choices[0].message.tool_calls
    assert [(call.id, call.function.arguments) for call in rebuilt] == [
        (call["id"], call["function"]["arguments"]) for call in calls
    ]
    assert upstream.models == ["small-model", "medium-model"]


@pytest.mark.parametrize(("allowed", "tier"), [(None, "small"), (True, "small"), (False, "medium")])
def test_several_calls_go_up_if_the_client_can_take_only_one(rig, allowed, tier):
    gateway, upstream = rig
    calls = [tool_call("get_weather", f"call_{city}", city=city) for city in ("Oslo", "Rome")]
    upstream.script["small-model"] = Reply(None, calls, "tool_calls")
    upstream.script["medium-model"] = Reply(None, calls[:1], "tool_calls")
    response = gateway.post(tools=CHAT_TOOLS, parallel_tool_calls=allowed)
    assert response.headers["x-tierwise-tier"] == tier
    if allowed is False:  # so that a replay of the row decides alike
        assert gateway.failure(response).request().parallel_tool_calls is False


@pytest.mark.parametrize("asked", [False, True])
def test_usage_beside_choices_is_priced_and_shown_only_if_asked(rig, asked):
    gateway, upstream = rig
    usage = {"prompt_tokens": 1000, "completion_tokens": 50}
    usage["prompt_tokens_details"] = {"cached_tokens": 900}
    usage["completion_tokens_details"] = {"reasoning_tokens": 45}
    last = {"delta": {"content": "Yes."}, "finish_reason": "stop"}
    upstream.script["small-model"] = chunks(last, usage=usage)
    response = gateway.post(stream=True, stream_options={"include_usage": asked})
    assert (text_of(response), "prompt_tokens" in response.text) == ("Yes.", asked)
    trace = gateway.trace(response)
    assert trace.cost_usd == pytest.approx((100 + 900 * 0.1 + 50 * 2) / 1e6)
    assert trace.attempts[0].usage.reasoning_tokens == 45


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        b"123456789012345678901234567890",
        b"[1.10, 1e300, -0.0]",
        b'"half an emoji \\ud83d"',
        b"[NaN, -Infinity]",
        '{"\u2028": "\U0001f600\\u0000"}'.encode(),
    ],
)
def test_any_json_is_forwarded_both_ways_with_its_value(rig, value, stream):
    gateway, upstream = rig

    async def echo(request, body):
        message = b'{"content": "Yes.", "reasoning_content": "Hm.", "odd": %b}' % value
        name = b"delta" if stream else b"message"
        reply = b'{"choices": [{"%b": %b, "finish_reason": "stop"}], ' % (name, message)
        reply += b'"usage": {"prompt_tokens": 1}}'
        return web.Response(body=b"data: %b\n\n" % reply if stream else reply)

    upstream.script["small-model"] = echo
    body = b'{"model": "auto", "messages": [{"role": "user", "content": "Hi", "odd": %b}], ' % value
    body += b'"odd": %b, "stream": %b}' % (value, b"true" if stream else b"false")
    response = gateway.http.post("/v1/chat/completions", content=body)
    (sent,) = upstream.requests
    choice = (events_of(response.text)[0] if stream else response.json())["choices"][0]
    message = choice["delta" if stream else "message"]
    for arrived in (sent["odd"], sent["messages"][0]["odd"], message["odd"]):
        assert repr(arrived) == repr(json.loads(value))
    assert message["reasoning_content"] == "Hm."


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize(("cap", "small_cap"), [(7, 7), (5000, 100)])
def test_the_output_cap_is_renamed_and_clamped_for_each_tier(rig, field, cap, small_cap):
    gateway, upstream = rig
    upstream.script["small-model"] = Reply("")
    gateway.post(**{field: cap})
    caps = [{k: v for k, v in body.items() if k.startswith("max_")} for body in upstream.requests]
    assert caps == [{"max_tokens": small_cap}, {"max_completion_tokens": cap}]


def test_every_form_of_message_is_routed_and_base64_is_not_text(rig):
    gateway, upstream = rig
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2**22}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None},
        {"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]},
    ]
    response = gateway.post(messages=messages)
    assert response.status_code == 200, response.text
    assert response.headers["x-tierwise-path"] == "small"
    assert upstream.requests[0]["messages"] == messages
    gateway.post(messages=messages[:2], model="medium")
    assert upstream.requests[1]["messages"] == [messages[0] | {"role": "system"}, messages[1]]


def test_with_several_choices_every_one_must_pass(rig):
    gateway, upstream = rig
    texts = enumerate(["Fine.", REFUSAL])
    both = [{"index": i, "delta": {"content": text}, "finish_reason": "stop"} for i, text in texts]
    upstream.script["small-model"] = chunks(*both)
    assert "small=refusal" in gateway.post(n=2, stream=True).headers["x-tierwise-reason"]
    assert [body["n"] for body in upstream.requests] == [2, 2]


def test_a_long_chat_that_ends_in_a_few_words_skips_a_tier_that_it_would_overflow(rig):
    gateway, _ = rig
    earlier = [{"role": role, "content": LONG * 5} for role in ("user", "assistant")]
    last = {"role": "user", "content": "ok, continue"}
    assert gateway.post(messages=[*earlier, last]).headers["x-tierwise-path"] == "medium"


def test_a_prompt_that_was_cut_silently_is_noticed(start_gateway, upstream):
    captured = need_shared("captures/ollama/context_overflow.response.http").read_text()
    reply = json.loads(captured.partition("\n\n")[2])
    reply["choices"][0]["message"]["content"] = "Paris."

    async def truncating(request, body):
        return web.json_response(reply)

    upstream.script["small-model"] = truncating
    request = json.loads(need_shared("captures/ollama/context_overflow.request.json").read_text())
    response = start_gateway().post(messages=request["messages"])
    assert "small=truncated_prompt" in response.headers["x-tierwise-reason"]


def test_a_top_tier_that_would_cut_a_prompt_is_never_sent_one_that_may_not_fit(
    start_gateway, upstream
):
    cutting = {"context_tokens": 1000, "supports": {"rejects_overflow": False}}
    gateway = start_gateway(tiers=upstream.tiers(large=cutting)[2:], tasks={})
    assert gateway.post(LONG * 5).json()["error"]["code"] == "context_length_exceeded"
    assert upstream.requests == []


def test_a_tier_that_rejects_our_extras_is_asked_without_them_from_then_on(start_gateway, upstream):
    async def strict(request, body):
        for field in ("logprobs", "stream_options"):
            if field in body:
                return web.json_response({"error": {"message": f"No {field}."}}, status=400)
        return await respond(request, body, Reply())

    upstream.script["small-model"] = strict
    gateway = start_gateway(**SCORED)

    def asked():
        assert gateway.post(stream=True).headers["x-tierwise-path"] == "small"
        return [body for body in upstream.requests if body["model"] == "small-model"]

    eventually(lambda: any("logprobs" in body for body in asked()))
    upstream.requests.clear()
    assert [sorted(body) for body in asked()] == [["messages", "model", "stream"]]


def test_logprobs_reach_only_a_client_that_asked_and_missing_ones_are_unknown(
    start_gateway, upstream
):
    gateway = start_gateway(**SCORED)
    upstream.script["small-model"] = Reply(REFUSAL, logprob=None)

    def scored():
        response = gateway.post()
        return gateway.failure(response).outcomes["medium"].logprobs and response

    response = eventually(scored)
    assert gateway.failure(response).outcomes["small"].logprobs is None
    assert response.json()["choices"][0]["logprobs"] is None
    assert gateway.post(logprobs=True).json()["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize("status", [429, 500])
def test_an_outage_costs_one_call_per_tier_whatever_the_sdk_would_retry(rig, status):
    gateway, upstream = rig
    upstream.script |= {f"{t['name']}-model": Reply(status=status) for t in upstream.tiers()}
    retrying = gateway.openai.with_options(max_retries=2)
    with pytest.raises(openai.APIStatusError) as caught:
        retrying.chat.completions.create(model="auto", messages=HELLO)
    response = caught.value.response
    assert (response.status_code, response.headers["retry-after"]) == (status, "7")
    assert_valid(response.json(), "ErrorResponse")
    assert upstream.models == ["small-model", "medium-model", "large-model"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_the_call_and_is_billed_for_it(rig, stream):
    gateway, upstream = rig
    upstream.script["small-model"] = Reply("", delay_s=60)
    with raw_request(gateway, model="auto", messages=HELLO, stream=stream):
        eventually(lambda: upstream.requests)
    eventually(lambda: upstream.cancelled == ["small-model"])
    (trace,) = eventually(
        lambda: [
            t
            for t in gateway.records(TRACES)
            if (t.error, t.stream, t.tier) == ("client_left", stream, None)
        ]
    )
    assert trace.cost_usd > 0
    assert upstream.models == ["small-model"]


def test_a_client_that_leaves_after_a_large_body_is_noticed_too(rig):
    gateway, upstream = rig
    upstream.script["large-model"] = Reply("", delay_s=60)
    with raw_request(gateway, model="large", messages=[{"role": "user", "content": LONG * 100}]):
        eventually(lambda: upstream.requests)
    eventually(lambda: upstream.cancelled == ["large-model"])


def test_clients_that_leave_at_once_leave_nothing_running(start_gateway, upstream, caplog):
    gateway = start_gateway()
    upstream.script["small-model"] = Reply("", delay_s=60)
    for index in range(40):
        raw_request(gateway, model="auto", messages=HELLO, stream=index % 2 == 0).close()
    traces = eventually(lambda: len(found := gateway.records(TRACES)) == 40 and found)
    assert {trace.error for trace in traces} == {"client_left"}
    eventually(lambda: len(upstream.cancelled) == len(upstream.requests))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_pipelining_client_that_leaves_is_no_error(start_gateway, upstream, caplog):
    gateway = start_gateway()
    upstream.script["small-model"] = Reply("", delay_s=60)
    with raw_request(gateway, times=2, model="auto", messages=HELLO):
        eventually(lambda: upstream.requests)
    eventually(lambda: gateway.records(TRACES))
    assert upstream.cancelled == ["small-model"]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_head_is_answered_and_its_connection_goes_on(rig):
    gateway, _ = rig
    assert gateway.http.head("/v1/chat/completions").status_code == 405
    assert gateway.post().status_code == 200


def test_a_tier_that_points_at_the_gateway_itself_does_not_loop(start_gateway, upstream):
    gateway = start_gateway(tasks={})
    gateway.config_path.write_text(
        gateway.config_path.read_text().replace(upstream.url, f"{gateway.url}/v1")
    )
    looped = eventually(lambda: (r := gateway.post()).status_code != 200 and r)
    assert (looped.status_code, looped.json()["error"]["code"]) == (508, "loop")


def test_a_key_that_an_upstream_repeats_reaches_no_sink(upstream, tmp_path):
    async def leaking(request, body):
        how = body["user"]
        said = f"{request.headers['Authorization']} {request.headers['X-Extra']} {request.url}"
        error = {"error": {"message": said, "code": request.headers["Authorization"]}}
        if how.isdigit():
            return web.json_response(error, status=int(how), headers={"Retry-After": said})
        if how == "rubbish":
            return web.Response(text=said)
        if not body["stream"]:
            return web.json_response(error)
        response = await event_stream(request)
        if request.path.endswith("completions"):
            chunk = {"choices": [{"index": 0, "delta": {"content": LONG}}]}
            await response.write(b"data: %b\n\n" % json.dumps(chunk).encode())
            await asyncio.sleep(0.05)
        await response.write_eof(b"data: %b\n\n" % json.dumps(error).encode())
        return response

    secrets = {"api_key": "sk-CANARY/one", "headers": {"X-Extra": "CANARY-two"}}
    secrets["base_url"] = f"{upstream.url}?key=CANARY-three"
    dead = {"base_url": f"http://user:CANARY-four@127.0.0.1:{free_port()}/v1?key=CANARY-five"}
    tiers = upstream.tiers(small=dead, medium=secrets, large=secrets | NATIVE)
    upstream.script |= {"medium-model": leaking, "large-model": leaking}
    config = {"tiers": tiers, "tasks": FROM_SMALL, "passthrough": ["other-model"]}
    upstream.script["other-model"] = leaking
    with gateway_process(write_config(tmp_path, config)) as gateway:
        responses = [
            gateway.http.post(path, json={"model": model, "user": how, "stream": stream, **asked})
            for path, asked in [
                ("/v1/chat/completions", {"messages": HELLO}),
                ("/v1/responses", {"input": "Hello"}),
            ]
            for model in ("auto", "other-model")
            for how in ("inside", "400", "401", "500", "rubbish")
            for stream in (False, True)
        ]
        assert any("[redacted]" in response.text for response in responses)
        gateway.trace(responses[-1])
        responses += [gateway.http.get(path) for path in ("/metrics", "/dashboard", "/healthz")]
        assert [response.status_code for response in responses[-3:]] == [200] * 3
    sinks = [f"{response.headers.multi_items()} {response.text}" for response in responses]
    sinks.append(gateway.log_text())
    files = [path for path in (tmp_path / ".tierwise").rglob("*") if path.is_file()]
    sinks += [path.read_text("latin-1") for path in files]
    assert [sink[:500] for sink in sinks if "CANARY" in sink] == []
