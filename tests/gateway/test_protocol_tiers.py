import pytest
from msgspec.structs import replace

from tests.support.serving import eventually
from tests.support.spec import assert_valid, events_of
from tests.support.upstream import Reply, respond
from tierwise.gateway.config.loading import load_config
from tierwise.gateway.store.logs import AUDITS
from tierwise.policies.placement import Placer
from tierwise.policies.replay import Example
from tierwise.routers.fitting import fit
from tierwise.routers.serving import load_plan


async def right_on_second_thoughts(request, body):
    last = body["messages"][-1]["content"]
    text = "4" if "review" in last else "It is too high." if "Check" in last else "5"
    return await respond(request, body, Reply(text))


@pytest.fixture
def tiers(upstream):
    upstream.script |= {"small-model": right_on_second_thoughts, "large-model": Reply("4")}
    small, _, large = upstream.tiers(large={"price": {"input": 100, "output": 100}})
    return [
        small,
        {"name": "twice", "protocol": "self_correct", "using": "small", "max_calls": 3},
        large,
    ]


def test_a_protocol_answers_in_either_api_with_its_summed_usage(start_gateway, upstream, tiers):
    gateway = start_gateway(tiers=tiers, tasks={"default": {"start": "twice"}})
    response = gateway.post("2 + 2?", temperature=0.3)
    assert_valid(completion := response.json(), "CreateChatCompletionResponse")
    assert completion["choices"][0]["message"]["content"] == "4"
    assert (completion["usage"]["prompt_tokens"], completion["usage"]["completion_tokens"]) == (
        300,
        6,
    )
    assert float(response.headers["x-tierwise-cost-usd"]) == pytest.approx(312 / 1e6)
    assert [body.get("temperature") for body in upstream.requests] == [0.3, None, 0.3]
    asked = {"model": "auto", "input": "2 + 2?", "stream": True}
    made = events_of(gateway.http.post("/v1/responses", json=asked).text)[-1]["response"]
    assert (made["output"][0]["content"][0]["text"], made["usage"]["total_tokens"]) == ("4", 306)
    assert gateway.openai.responses.retrieve(made["id"]).output_text == "4"


def test_a_protocol_that_fails_is_escalated(start_gateway, upstream, tiers):
    upstream.script["small-model"] = Reply(status=500)
    gateway = start_gateway(tiers=tiers, tasks={"default": {"start": "twice"}})
    assert gateway.post(stream=True).headers["x-tierwise-path"] == "twice,large"


@pytest.mark.parametrize("name", ["self_correct", "broadcast"])
def test_a_member_that_hangs_does_not_cost_a_sound_draft(start_gateway, upstream, name):
    upstream.script = {"small-model": Reply("4"), "medium-model": Reply(delay_s=600)}
    small, medium, large = upstream.tiers(medium={"timeout_s": 0.2})
    team = {"name": "team", "protocol": name, "using": ["small", "medium"]}
    tasks = {"default": {"start": "team"}}
    response = start_gateway(tiers=[small, medium, team, large], tasks=tasks).post()
    assert response.headers["x-tierwise-path"] == "team"
    assert response.json()["choices"][0]["message"]["content"] == "4"


def test_a_protocol_whose_author_hangs_is_cut_off_and_billed(start_gateway, upstream, tiers):
    upstream.script["small-model"] = Reply("", delay_s=600)
    tiers[0]["timeout_s"] = 0.2
    gateway = start_gateway(tiers=tiers, tasks={"default": {"start": "twice"}})
    cut_off, served = gateway.trace(gateway.post()).attempts
    assert (cut_off.error, served.tier) == ("timeout", "large")
    assert cut_off.cost_usd > 0
    eventually(lambda: upstream.cancelled == upstream.models[:-1])


def test_a_protocol_is_audited_and_certified_like_any_tier(start_gateway, tiers):
    tasks = {"default": {"grader": "agreement", "max_drop": 0.1}}
    gateway = start_gateway(tiers=tiers, tasks=tasks, audit={"rate": 1})
    audit = eventually(lambda: gateway.post("2 + 2?") and gateway.records(AUDITS))[0]
    assert {name: o.score for name, o in audit.outcomes.items()} == {
        "small": 0,
        "twice": 1,
        "large": 1,
    }
    assert len(audit.outcomes["twice"].bills) == 3
    config, placer = (file := load_config(gateway.config_path)).config, Placer(file.config)
    asks = ([{"role": "user", "content": f"What is {n} - {n - 4}?"}] for n in range(400))
    examples = [Example.of(replace(audit, messages=messages), placer) for messages in asks]
    plan = load_plan(config, "default", "id", fit(config, "default", examples).model)
    served = [example.run(plan).verdict.served.tier.name for example in examples]
    assert served.count("twice") > 300


def test_a_protocol_joins_user_turns_and_reads_calls_only_from_the_assistant(
    start_gateway, upstream, tiers
):
    gateway = start_gateway(tiers=tiers, tasks={"default": {"start": "twice"}})
    turns = [{"role": "user", "content": text, "tool_calls": "none"} for text in ("2", "+", "2?")]
    assert gateway.post(messages=turns).headers["x-tierwise-path"] == "twice"
    assert [body["messages"][0]["content"] for body in upstream.requests] == ["2\n\n+\n\n2?"] * 3
