import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.support.configs import make_config, place, says
from tierwise.policies.answer import ToolCall
from tierwise.policies.protocols import protocol

FAILED = {"error": "timeout"}
TOOLS = [{"type": "function", "function": {"name": "look_up"}}]


def configured(name, using, max_calls=8, **settings):
    team = {"model": "", "protocol": name, "using": using, "max_calls": max_calls, **settings}
    return make_config(["a", "b", "c", "team", "top"], {"team": team})


def run(config, replies, **request):
    """The answer, and the prompts that led to it. A reply is a text, or an answer's fields."""
    dialogue, replies = protocol(config.tier("team"), place(config, **request)), iter(replies)
    asked = prompts = next(dialogue)
    try:
        while True:
            given = [next(replies) for _ in prompts]
            prompts = dialogue.send(
                [says(r) if isinstance(r, str) else says("", **r) for r in given]
            )
            asked = asked + prompts
    except StopIteration as end:
        return end.value, asked


@pytest.mark.parametrize(
    ("name", "using", "replies", "tiers", "text"),
    [
        ("self_correct", "ab", ["4", "OK."], "ab", "4"),
        ("self_correct", "ab", ["5", "OK, but it is 4", "4", "ok"], "abab", "4"),
        ("self_correct", "ab", ["4", "Wrong", "4"], "aba", "4"),
        ("self_correct", "ab", ["", "4", "OK"], "aab", "4"),
        ("self_correct", "ab", ["4", FAILED], "ab", "4"),
        ("self_correct", "ab", ["4", "Wrong", FAILED], "aba", "4"),
        ("self_correct", "ab", ["4", "Wrong", "I cannot help."], "aba", "4"),
        ("plan_execute_review", "abc", ["Add", "5", "Wrong", "4"], "abcb", "4"),
        ("plan_execute_review", "ab", [FAILED, "4", "OK"], "aba", "4"),
        ("broadcast", "abc", ["4", "4.", FAILED], "abc", "4"),
        ("broadcast", "abc", ["4", "5", "6", "4", "4", "6"], "abcabc", "4"),
        ("broadcast", "ab", ["4", "5", "4", "5", "6"], "ababb", "6"),
        ("broadcast", "ab", ["4", "5", FAILED, FAILED, FAILED], "ababb", "5"),
    ],
)
def test_who_is_asked_and_what_is_served(name, using, replies, tiers, text):
    answer, asked = run(configured(name, list(using)), replies)
    assert ("".join(prompt.tier for prompt in asked), answer.text) == (tiers, text)


def test_each_step_reads_the_one_before():
    config = configured("plan_execute_review", ["a"])
    _, asked = run(config, ["The plan", "The draft", "The critique", "The revision"])
    for prompt, earlier in zip(
        asked, ["Hello", "The plan", "The draft", "The critique"], strict=True
    ):
        assert earlier in str(prompt.messages)
    assert [prompt.as_client for prompt in asked] == [False, True, False, True]
    _, asked = run(configured("broadcast", ["a", "b"]), ["Red", "Blue", "Red", "Red"])
    assert all("Red" in str(p.messages) and "Blue" in str(p.messages) for p in asked[2:])


def test_a_tool_call_is_reviewed_in_words_and_served_as_a_call():
    call = ToolCall("c1", "look_up", "{}")
    answer, asked = run(
        configured("self_correct", "a"), [{"tool_calls": [call]}, "OK"], tools=TOOLS
    )
    assert answer.tool_calls == [call]
    assert "look_up" in asked[1].messages[-2]["content"]
    assert not any("tool_calls" in message for message in asked[1].messages)


@given(
    st.sampled_from(["self_correct", "plan_execute_review", "broadcast"]),
    st.integers(3, 9),
    st.lists(st.sampled_from(["1", "2", "3", "OK", "", FAILED]), min_size=12, max_size=12),
)
def test_the_call_limit_holds_and_a_sound_answer_is_never_lost(name, max_calls, replies):
    answer, asked = run(configured(name, ["a", "b"], max_calls), replies)
    assert len(asked) <= max_calls
    drafts = [reply for prompt, reply in zip(asked, replies, strict=False) if prompt.as_client]
    assert bool(answer.text) == any(reply not in ("", FAILED) for reply in drafts)


@pytest.mark.parametrize(
    ("name", "using", "max_calls", "remedy"),
    [("broadcast", "a", 8, "at least two"), ("self_correct", "a", 2, "Allow 3 or more")],
)
def test_a_protocol_that_could_not_run_is_refused(name, using, max_calls, remedy):
    with pytest.raises(ValidationError, match=remedy):
        configured(name, using, max_calls)


@pytest.mark.parametrize(
    "setting",
    [{"timeout_s": 5}, {"params": {"temperature": 0}}, {"api_key": "key"}, {"samples": 2}],
)
def test_a_setting_that_only_its_members_could_follow_is_refused(setting):
    with pytest.raises(ValidationError, match="applies only to a tier with a `model`"):
        configured("self_correct", "a", **setting)
