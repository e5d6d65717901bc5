"""Hard checks: the faults that reject an answer however confident it is."""

import re

from tierwise.policies.answer import Answer, Inspection, ToolCall
from tierwise.policies.extraction import NOT_JSON, comparable, extract, parse_json
from tierwise.policies.placement import Case, tool_name
from tierwise.policies.request import Request
from tierwise.policies.schemas import fits_schema
from tierwise.policies.task import Check

UPSTREAM_ERROR = "upstream_error"

_REFUSAL = re.compile(
    r"\s{0,8}(?:(?:i['\u2019]m sorry|i am sorry|sorry|i apologi[sz]e|unfortunately),? (?:but )?)?"
    r"(?:as an ai[\w ]{0,20}, )?"
    r"i(?: can['\u2019]t| cannot| won['\u2019]t|(?: am|['\u2019]m) (?:unable|not able) to) "
    r"(?:help(?! but)|assist|comply|fulfil|provide|answer|do that)",
    re.IGNORECASE,
)
# No server truncates to less; below it, an odd count is only an odd count.
_SMALLEST_CONTEXT_TOKENS = 1000


def inspect(case: Case, answer: Answer) -> Inspection:
    """Run the hard checks and extract the answer, once per answer."""
    if answer.inspection is None:
        value, span = (None, None) if answer.error else extract(answer, case.task.answer)
        fault = _fault(case, answer, value)
        for choice in answer.other_choices:
            fault = fault or inspect(case, choice).fault
        answer.inspection = Inspection(fault, value, span)
    return answer.inspection


def _fault(case: Case, answer: Answer, value: str | None) -> str | None:
    if answer.error:
        return UPSTREAM_ERROR
    request, text = case.request, answer.text
    if answer.refusal or answer.finish_reason == "content_filter" or _REFUSAL.match(text):
        return "refusal"
    if answer.partial:
        return None
    if not answer.tool_calls and not text.strip():
        return "empty"
    if answer.finish_reason == "length" and not _reached_clients_cap(request, answer):
        return "cut_off"
    if _prompt_was_truncated(request, answer):
        return "truncated_prompt"
    if (request.tools or answer.tool_calls) and (fault := _tool_fault(request, answer.tool_calls)):
        return fault
    if not answer.tool_calls:
        if fault := _format_fault(request, text):
            return fault
        if value is None and case.task.answer:
            return "no_answer"
    for check in case.task.checks:
        if failed := _failed_condition(check, request, answer, value):
            return f"check_{failed}"
    return None


def _reached_clients_cap(request: Request, answer: Answer) -> bool:
    if request.max_tokens is None:
        return False
    usage = answer.usage
    slack = 2 if usage.estimated else 1  # an estimate can be off by this much
    return usage.completion_tokens * slack >= request.max_tokens


def _prompt_was_truncated(request: Request, answer: Answer) -> bool:
    """Some servers drop the start of a long prompt and return 200. A word is at least a token."""
    read = answer.usage.prompt_tokens
    if answer.bills or not _SMALLEST_CONTEXT_TOKENS <= read < request.prompt_tokens * 0.7:
        return False
    turns = (request.system, *request.asks)
    return read < 0.9 * sum(len(turn.split()) for turn in turns)


def _format_fault(request: Request, text: str) -> str | None:
    if (request.response_format or {}).get("type") not in ("json_object", "json_schema"):
        return None
    document, schema = parse_json(text), request.schema
    if document is NOT_JSON or (schema is None and not isinstance(document, dict)):
        return "invalid_json"
    return None if schema is None or fits_schema(document, schema) else "invalid_schema"


def _tool_fault(request: Request, calls: list[ToolCall]) -> str | None:
    names, required = _narrowing(request)
    if not calls:
        return "missing_tool_call" if required and not request.hosted else None
    if len(calls) > 1 and request.parallel_tool_calls is False:
        return "parallel_tool_calls"
    offered = {tool_name(tool): tool for tool in request.tools}
    for call in calls:
        if call.name not in offered or (names is not None and call.name not in names):
            return "invalid_tool_call"
        if call.freeform:
            continue
        function = offered[call.name].get("function")
        schema = function.get("parameters") if isinstance(function, dict) else None
        arguments = parse_json(call.arguments or "{}")
        if not isinstance(arguments, dict) or (schema and not fits_schema(arguments, schema)):
            return "invalid_tool_arguments"
    return None


def _narrowing(request: Request) -> tuple[set[str] | None, bool]:
    """The tools to which `tool_choice` limits a reply, if it does, and whether one is required."""
    match request.tool_choice:
        case "none":
            return set(), False
        case dict({"type": "function" | "custom"}) as forced:
            return {tool_name(forced)}, True
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools), **rest}}:
            names = {tool_name(tool) for tool in tools if isinstance(tool, dict)}
            return names, rest.get("mode") == "required"
    return None, request.tool_choice == "required"


def _failed_condition(
    check: Check, request: Request, answer: Answer, value: str | None
) -> str | None:
    for call in answer.tool_calls:
        schema = check.tool_arguments.get(call.name)
        if schema is not None and not _is_json_that_fits(call.arguments or "{}", schema):
            return "tool_arguments"
    if not answer.tool_calls:  # the conditions on text wait for the turn that ends the tool loop
        text = answer.text
        if check.regex and not check.regex.found_in([text.encode()]):
            return "regex"
        if check.one_of and not any(value == comparable(option) for option in check.one_of):
            return "one_of"
        if check.json_schema is not None and not _is_json_that_fits(text, check.json_schema):
            return "json_schema"
    if check.python:
        try:
            return None if check.python.call(answer, request) else "python"
        except Exception as error:  # the user's code: a crash rejects the answer, not the request
            return f"python_raised_{type(error).__name__}"
    return None


def _is_json_that_fits(text: str, schema: dict[str, object]) -> bool:
    document = parse_json(text)
    return document is not NOT_JSON and fits_schema(document, schema)
