"""The LiteLLM path. Most tests share one gateway process: importing LiteLLM takes seconds."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait

import openai
import pytest

from tests.support.bad_replies import CHUNKED, FAULTS, writes_raw
from tests.support.module_gateway import CHAT_TOOLS, WEATHER
from tests.support.providers import SIGNATURE, THOUGHT, Providers
from tests.support.serving import eventually, gateway_process, serve_aiohttp, write_config
from tests.support.spec import assert_valid, events_of
from tests.support.upstream import Reply, respond, tool_call
from tierwise.gateway.dialects.chat import CHAT
from tierwise.gateway.upstreams.via_litellm import arguments_for
from tierwise.policies.errors import UpstreamError
from tierwise.policies.tier import Tier

QUESTION = {"role": "user", "content": "A-private-prompt"}
CALLS = [tool_call("get_weather", f"toolu_{city}", city=city) for city in ("Oslo", "Rome")]
LONG = "word " * 200
each_provider = pytest.mark.parametrize("provider", ["anthropic", "gemini"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    upstream = Providers()
    with serve_aiohttp(upstream.app) as upstream.url:
        origin = upstream.url.removesuffix("/v1")
        tiers = [
            {"name": name, "model": model, "litellm": {"api_base": base}}
            | {"api_key": "the-CANARY-key", "price": {"input": 1, "output": 2}}
            for name, model, base in [
                ("anthropic", "anthropic/claude-test", origin),
                ("gemini", "gemini/gemini-3-test", upstream.url),
            ]
        ]
        config = {"tiers": tiers + upstream.tiers()[2:]}
        config["tasks"] = {name: {"start": name} for name in ("anthropic", "gemini")}
        path = write_config(tmp_path_factory.mktemp("litellm"), config)
        # Any attempt to reach another host arrives at the scripted server as a stray request.
        proxies = {f"{scheme}_proxy": origin for scheme in ("http", "https")}
        proxies["no_proxy"] = "127.0.0.1"
        environment = proxies | {name.upper(): value for name, value in proxies.items()}
        with gateway_process(path, env=environment) as gateway:
            yield gateway, upstream


@pytest.fixture
def rig(shared_rig):
    gateway, upstream = shared_rig
    upstream.reset()
    yield shared_rig
    assert upstream.strays == []
    assert "CANARY" not in gateway.log_text()
    assert QUESTION["content"] not in gateway.log_text()


def test_other_requests_are_served_while_litellm_is_imported(rig):
    gateway, _ = rig
    with ThreadPoolExecutor(1) as pool:
        first, served = pool.submit(gateway.post, model="anthropic"), 0
        while wait([first], timeout=0.1).not_done:
            served += gateway.post(model="large").is_success
    assert first.result().is_success
    assert served > 3


@each_provider
@streamed_or_not
def test_answers_fit_the_spec_and_are_priced(rig, provider, stream):
    gateway, upstream = rig
    upstream.script[provider] = Reply("Looking now.", CALLS)
    response = gateway.post(model=f"auto/{provider}", stream=stream, tools=CHAT_TOOLS)
    assert response.headers["x-tierwise-path"] == provider
    schema = "CreateChatCompletionStreamResponse" if stream else "CreateChatCompletionResponse"
    for document in events_of(response.text) if stream else [response.json()]:
        assert_valid(document, schema)
    usage = gateway.trace(response).attempts[0].usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) == (100, 40, 20)


@each_provider
@streamed_or_not
def test_a_signed_tool_loop_through_responses_stays_with_its_author(rig, provider, stream):
    gateway, upstream = rig

    def ask(given):
        tools = [{"type": "function", **WEATHER}]
        body = {"model": f"auto/{provider}", "input": given, "tools": tools, "stream": stream}
        response = gateway.http.post("/v1/responses", json=body | {"reasoning": {"effort": "low"}})
        assert response.headers["x-tierwise-path"] == provider
        for event in events_of(response.text):
            assert_valid(event, "ResponseStreamEvent")
        return (events_of(response.text)[-1]["response"] if stream else response.json())["output"]

    upstream.script[provider] = Reply(None, CALLS)
    output = ask([QUESTION])
    calls = [item for item in output if item["type"] == "function_call"]
    assert [json.loads(call["arguments"])["city"] for call in calls] == ["Oslo", "Rome"]
    upstream.script[provider] = Reply("I cannot help with that.")  # or it would be escalated
    result = {"type": "function_call_output", "output": "Sunny"}
    ask([QUESTION, *output, *(result | {"call_id": call["call_id"]} for call in calls)])
    sent = upstream.requests[-1]
    if provider == "anthropic":
        thinking, *uses = sent["messages"][1]["content"]
        assert thinking == {
            "type": "thinking",
            "thinking": "".join(THOUGHT),
            "signature": SIGNATURE,
        }
        assert [use["input"]["city"] for use in uses] == ["Oslo", "Rome"]
    else:
        assert sent["contents"][1]["parts"][0]["thoughtSignature"] == SIGNATURE
    assert json.dumps(sent).count("Sunny") == 2


@each_provider
def test_the_sdk_rebuilds_streamed_parallel_calls(rig, provider):
    gateway, upstream = rig
    upstream.script[provider] = Reply(None, CALLS)
    asked = {"model": f"auto/{provider}", "messages": [QUESTION], "tools": CHAT_TOOLS}
    with gateway.openai.chat.completions.stream(**asked) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Rome"]


@each_provider
def test_a_stream_that_just_closes_never_gets_a_stop(rig, provider):
    gateway, upstream = rig
    upstream.script[provider] = Reply(LONG, reset_after=5)
    reason = gateway.post(model=f"auto/{provider}", stream=True).headers["x-tierwise-reason"]
    assert f"{provider}=upstream_error" in reason
    upstream.script[provider] = Reply(LONG, reset_after=150)
    *chunks, last = events_of(gateway.post(model=f"auto/{provider}", stream=True).text)
    assert "error" in last
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}


@each_provider
def test_a_rejected_draft_and_a_departed_client_cancel_the_provider(rig, provider):
    gateway, upstream = rig
    upstream.script[provider] = Reply("I cannot help with that. " + LONG * 50, token_delay_s=0.005)
    response = gateway.post(model=f"auto/{provider}", stream=True)
    assert f"{provider}=refusal" in response.headers["x-tierwise-reason"]
    eventually(lambda: upstream.cancelled == [provider])
    upstream.script[provider] = Reply(delay_s=60)
    with pytest.raises(openai.APITimeoutError):
        gateway.openai.chat.completions.create(model=provider, messages=[QUESTION], timeout=1)
    eventually(lambda: upstream.cancelled == [provider] * 2)


@each_provider
@streamed_or_not
def test_an_error_is_passed_on_once_and_without_the_key(rig, provider, stream):
    gateway, upstream = rig
    upstream.script[provider] = Reply(status=429)
    response = gateway.post(messages=[QUESTION], model=provider, stream=stream)
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert "Refused" in response.text
    assert "CANARY" not in response.text
    assert len(upstream.requests) == 1


@each_provider
def test_a_client_cannot_steer_litellm(rig, provider):
    gateway, upstream = rig
    elsewhere = f"{upstream.url}/elsewhere"
    settings = {"api_base": elsewhere, "base_url": elsewhere, "mock_response": "Mocked."}
    settings |= {"api_key": "theirs", "extra_headers": {"X-Theirs": "1"}, "fallbacks": ["x"]}
    assert f"This is {provider}." in gateway.post(model=provider, **settings).text
    assert "theirs" not in str(upstream.raw).lower()
    mcp = {"type": "mcp", "server_url": "litellm_proxy", "server_label": "a"}
    assert (
        gateway.post(model=provider, tools=[mcp]).json()["error"]["code"] == "unsupported_request"
    )
    for part in (
        {"type": "image_url", "image_url": {"url": f"{elsewhere}/picture"}},
        {"type": "file", "file": {"file_id": f"{elsewhere}/paper"}},
    ):
        gateway.post([part], model=provider, stream=True)  # `rig` checks that nothing was fetched


def test_a_stray_reply_reaches_nobody_and_a_broken_chunk_fails_at_once(upstream, tmp_path):
    async def replies_twice(request, body):
        stray = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"
        asyncio.get_running_loop().call_later(0.1, request.transport.write, stray)
        return await respond(request, body, Reply("First"))

    config = {"tiers": [upstream.litellm_tier(timeout_s=20)]}
    with gateway_process(write_config(tmp_path, config)) as gateway:
        for script, text in ((replies_twice, "First"), (Reply("Second"), "Second")):
            upstream.script["m"] = script
            assert text in gateway.post().text
            time.sleep(0.3)
        upstream.script["m"], _ = FAULTS["bad chunk size"]
        assert gateway.post().json()["error"]["code"] == "http_500"


def test_a_whole_stream_is_served_though_its_last_chunk_is_broken(upstream, tmp_path):
    choice = {"index": 0, "delta": {"content": "All of it"}, "finish_reason": "stop"}
    events = b"\ndata: %b\n\ndata: [DONE]\n\n" % json.dumps({"choices": [choice]}).encode()
    last = b"%x\r\n%b\r\nrubbish\r\n" % (len(events), events)
    upstream.script["m"] = writes_raw(CHUNKED, later=last)
    config = {"tiers": [upstream.litellm_tier(timeout_s=20)]}
    with gateway_process(write_config(tmp_path, config)) as gateway:
        text = gateway.post(stream=True).text
    assert "All of it" in text
    assert text.endswith("data: [DONE]\n\n")
    assert "error" not in text


def test_media_links_are_kept_from_a_provider_that_would_have_them_fetched_here():
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}
    fields = CHAT.compose([{"role": "user", "content": [image]}]).fields
    with pytest.raises(UpstreamError, match="only as `data:` URLs"):
        arguments_for(Tier(name="a", model="bedrock/m"), "bedrock", fields)


def test_openais_address_is_always_given_so_that_the_environment_cannot_make_a_loop():
    fields = CHAT.compose([QUESTION]).fields
    tier = Tier(name="a", model="openai/m", litellm={"organization": "o"})
    assert arguments_for(tier, "openai", fields)["api_base"] == "https://api.openai.com/v1"
