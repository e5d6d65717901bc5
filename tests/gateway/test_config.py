import json

import jsonschema_rs
import pytest
import yaml

from tests.support.configs import place, says
from tests.support.needs import ROOT
from tests.support.serving import write_config
from tierwise.gateway.config.loading import load_config
from tierwise.gateway.config.schema import config_schema
from tierwise.policies.answer import Usage
from tierwise.policies.checks import inspect
from tierwise.policies.errors import ConfigError

CLEAN = """\
tiers:
  - name: small
    model: one
    base_url: http://localhost:1/v1
    price: {input: 1, output: 2}
  - name: large
    model: two
    base_url: http://localhost:1/v1
    price: {input: 10, output: 20}
tasks:
  vote:
    match: {user: 'café'}
    start: small
    max_drop: 0.05
    checks: {one_of: [yes, no, 007]}
"""
STARTERS = [ROOT / "config.yaml", ROOT / "examples" / "ollama.yaml"]


def load(tmp_path, text, **options):
    return load_config(write_config(tmp_path, text), **options).config


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "  \r\n\r\n").encode(),
        CLEAN.replace("/v1", "/v1/").replace("0.05", "5e-2").encode(),
        (CLEAN + "floors:\nkeys:\n").encode(),
        CLEAN.replace("{input: 10, output: 20}", "{<<: *p, input: 10, output: 20}")
        .replace("price: {input: 1,", "price: &p {input: 1,")
        .encode(),
    ],
    ids=["bom", "utf-16", "crlf", "spellings", "blank keys", "anchors"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    clean = load(tmp_path, CLEAN)
    assert clean.tasks["vote"].checks[0].one_of == ["yes", "no", "007"]
    (tmp_path / "config.yaml").write_bytes(saved)
    assert load_config(tmp_path / "config.yaml").config.version == clean.version


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("start: small", "start: smal", ':13: tasks.vote.start is "smal".*Did you mean "small"'),
        (
            "max_drop",
            "Max-Drop",
            ':14: tasks.vote.Max-Drop is not a setting. Did you mean "max_drop"',
        ),
        ("input: 10", "imput: 10", r':9: tiers\[1\].price.imput is not a setting.*"input"'),
        ("0.05", "5", ":14: tasks.vote.max_drop should be less than 1"),
        ("0.05", "0,05", ":14: tasks.vote.max_drop should be a valid number"),
        ("    start", "\tstart", ":13: not valid YAML.*Indent with spaces"),
        ("    start: small", "    start: small\n    start: large", ":14: .*start is given twice"),
        ("'café'", "'(?<=a)b'", ":12: tasks.vote.match.user is not a valid pattern.*RE2"),
        ("'café'", r'"\bsue\b"', ":12: .*backspace.*single quotes"),
        ("'café'", "\u201csue\u201d", ":12: .*curly quote"),
        ("name: large", "name: small", r':2: tiers\[0\].name repeats "small"'),
        ("model: two", "model: ${NO_SUCH_VARIABLE}", ":7: .*NO_SUCH_VARIABLE.*not set"),
        ("    price: {input: 1, output: 2}\n", "", r":3: tiers\[0\].model .* has no price"),
        ("one_of: [yes, no, 007]", "python: 'nowhere:f'", ':15: .*cannot load "nowhere"'),
        ("one_of: [yes, no, 007]", "json_schema: {type: 7}", ":15: .*not a usable JSON Schema"),
        ("start: small", "hold: some", ":13: tasks.vote.hold must be a number of tokens"),
        (
            "model: one\n    base_url: http://",
            "model: one\n    api_key: key\n    base_url: http://me:pass@",
            r":5: tiers\[0\].base_url has a user, and `api_key`.*Keep only one",
        ),
        (
            "model: one\n    base_url: http://",
            "model: one\n    headers: {authorization: key}\n    base_url: http://me@",
            r":5: tiers\[0\].base_url has a user",
        ),
        (CLEAN, "", ":1: tiers is missing"),
        (CLEAN, "tiers: &a [*a]", "holds itself"),
    ],
)
def test_a_mistake_gets_its_line_problem_and_remedy(tmp_path, old, new, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(tmp_path, CLEAN.replace(old, new))


def test_a_command_that_calls_no_model_needs_none_of_the_secrets(tmp_path):
    text = CLEAN + 'keys: ["${UNSET_ONE}"]\nadmin_keys: ["${UNSET_TWO}"]\n'
    assert load(tmp_path, text, need_keys=False).version == load(tmp_path, CLEAN).version
    with pytest.raises(ConfigError, match="UNSET_ONE"):
        load(tmp_path, text)


def test_a_python_check_beside_the_config_is_called_and_covered_by_the_certificate(tmp_path):
    text = CLEAN.replace("one_of: [yes, no, 007]", "python: 'mine:short'")
    (tmp_path / "mine.py").write_text("def short(answer, request): return 9 / len(answer.text) > 2")
    before = load(tmp_path, text)
    case = place(before, task="vote")
    assert inspect(case, says("Yes")).fault is None
    assert inspect(case, says("Certainly")).fault == "check_python"
    (tmp_path / "mine.py").write_text("def short(answer, request): raise KeyError")
    after = load(tmp_path, text)
    assert inspect(place(after, task="vote"), says()).fault == "check_python_raised_KeyError"
    assert after.policy_identity("vote") != before.policy_identity("vote")


@pytest.mark.parametrize(
    ("old", "new", "lapses"),
    [
        ("input: 1,", "input: 3,", False),
        ("start: small", "start: large", False),
        ("model: one", "model: one\n    api_key: rotated", False),
        ("model: one", "model: other", True),
        ("model: one", "model: one\n    revision: tuned", True),
        ("0.05", "0.04", True),
        ("start: small", "grader: judge", True),
        ("tasks:", "floors: {match: {user: sue}, tier: large}\ntasks:", True),
    ],
)
def test_a_certificate_lapses_with_its_models_policy_or_grader(tmp_path, old, new, lapses):
    before, after = (load(tmp_path, text) for text in (CLEAN, CLEAN.replace(old, new)))
    assert (before.policy_identity("vote") != after.policy_identity("vote")) == lapses


def test_the_shipped_config_needs_one_key_and_takes_prices_from_the_table(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="Export OPENAI_API_KEY"):
        load_config(STARTERS[0])
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
    tiers = load_config(STARTERS[0]).config.tiers
    assert {tier.base_url for tier in tiers} == {"https://api.openai.com/v1"}
    costs = [tier.price.cost_usd(Usage(1000, 100)) for tier in tiers]
    assert 0 < costs[0] < costs[1] < costs[2]
    assert all(tier.context_tokens for tier in tiers)


@pytest.mark.parametrize("path", STARTERS, ids=lambda path: path.name)
def test_the_starters_floor_legal_and_medical_requests_and_fit_the_schema(path):
    config = load_config(path, need_keys=False).config
    for ask in ("Can my landlord EVICT me?", "Is 800mg of ibuprofen safe?", "Should I sue?"):
        assert place(config, ask).floor.name == "large"
    assert place(config, "There is an issue with my order.").floor.name == "small"
    schema = jsonschema_rs.validator_for(json.loads(config_schema()))
    document = yaml.safe_load(path.read_text())
    assert schema.is_valid(document)
    assert schema.is_valid(document | {"keys": "one", "tasks": {"a": None, "b": {"allow": "x"}}})
    assert not schema.is_valid(document | {"task": {}})


def test_an_answer_rule_left_blank_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="needs exactly one of `regex` and `json`"):
        load(tmp_path, CLEAN + "    answer:\n      json:\n")
