"""Reads a Responses request as the chat completion request that means the same."""

import base64
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from tierwise.gateway.wire import Fields, encode_json, raw
from tierwise.policies.answer import ToolCall
from tierwise.policies.errors import RequestError
from tierwise.policies.request import SIGNED_CALL_FIELDS, SIGNED_MESSAGE_FIELDS, Json

# Follows the kind in each id that the gateway makes up, as in `msg_tw0`. No provider knows those.
OWN_MARK = "_tw0"
LOGPROBS = "message.output_text.logprobs"
# What a chat provider wants back in a tool loop. It travels in a reasoning item.
CARRIED_MESSAGE_FIELDS = ("reasoning_content", *SIGNED_MESSAGE_FIELDS)

# Translated, or without meaning to a chat provider. Any other field is forwarded.
_NOT_FORWARDED = frozenset(
    "background context_management conversation include input instructions max_output_tokens "  # noqa: SIM905
    "max_tool_calls metadata moderation n parallel_tool_calls previous_response_id prompt "
    "prompt_cache_key prompt_cache_options prompt_cache_retention reasoning safety_identifier "
    "service_tier store stream_options text tool_choice tools top_logprobs truncation".split()
)
_CLIENT_TOOLS = ("function", "custom")


class _Text(Struct):
    format: Json | None = None
    verbosity: str | None = None


class Head(Struct):
    """The fields that we read."""

    model: str
    input: str | list[Json] | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: Json | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None
    store: bool | None = None
    background: bool | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    prompt: Json | None = None

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input or []


class _Carried(Struct):
    message: Json
    calls: dict[str, Json]  # by call id


def carry(message: Json, calls: dict[str, Json]) -> str:
    return base64.b64encode(encode_json(_Carried(message, calls))).decode()


def is_own(item: Json) -> bool:
    return str(item.get("id")).partition("_")[2].startswith(OWN_MARK[1:])


def referred_to(item: Json) -> str | None:
    """The id of the stored item that this one stands for."""
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    return str(item["id"]) if kind == "item_reference" and "id" in item else None


class Translation:
    """The chat form of a request. Where `hosted`, that form is for policies alone to read."""

    def __init__(self, head: Head) -> None:
        self._head = head
        conversation = head.conversation
        if isinstance(conversation, dict):
            conversation = str(conversation.get("id"))
        self.references = [name for name in (conversation, head.previous_response_id) if name]
        self.hosted = bool(self.references or head.background or head.prompt)
        self.signed = False  # a provider's own reasoning item follows the last user turn
        self._messages: list[Json] = []
        self._said: dict[int, list[str]] = {}  # each assistant message's texts, by its position
        self._carried: list[tuple[Json, _Carried]] = []
        if not (head.items or self.hosted):
            raise RequestError("`input` must be a string or hold an item.", param="input")
        if head.instructions:
            self._messages.append({"role": "system", "content": head.instructions})
        if head.prompt or not head.items:  # floors must read a stored prompt's variables
            variables = "\n".join(strings_in((head.prompt or {}).get("variables")))
            self._messages.append({"role": "user", "content": variables})
        for index, item in enumerate(head.items):
            self._add(item, f"input[{index}]")
        for position, texts in self._said.items():
            self._messages[position]["content"] = "\n\n".join(filter(None, texts))
        self._restore_carried()

    def fields(self, given: Fields) -> Fields:
        head, text = self._head, self._head.text or _Text()
        logprobs = LOGPROBS in (head.include or ())
        translated: Json = {
            "messages": self._messages or [{"role": "user", "content": ""}],
            "max_tokens": head.max_output_tokens,
            "reasoning_effort": (head.reasoning or {}).get("effort"),
            "response_format": _nested(text.format, "json_schema") if text.format else None,
            "verbosity": text.verbosity,
            "logprobs": logprobs or None,
            "top_logprobs": head.top_logprobs if logprobs else None,
        }
        if head.tools:
            translated["tools"] = list(map(self._tool, head.tools))
            translated["tool_choice"] = self._tool_choice(head.tool_choice)
            translated["parallel_tool_calls"] = head.parallel_tool_calls
        fields = {name: value for name, value in given.items() if name not in _NOT_FORWARDED}
        return fields | {name: raw(v) for name, v in translated.items() if v is not None}

    def _add(self, item: Json, where: str) -> None:
        kind = str(item.get("type") or "message")
        if reference := referred_to(item):
            self.references.append(reference)
            self.hosted = True
        elif kind == "message" or "role" in item:
            self._add_message(item, where)
        elif kind == "reasoning":
            self._add_reasoning(item, where)
        elif kind.endswith("_output"):
            output = item.get("output")
            if kind not in ("function_call_output", "custom_tool_call_output"):
                self.hosted = True
                is_screenshot = isinstance(output, dict) and "image_url" in output
                output = [output] if is_screenshot else str(output)
            content = self._content(output, f"{where}.output")
            call_id = item.get("call_id")
            self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        elif "call_id" in item:
            self.hosted |= kind not in ("function_call", "custom_tool_call")
            freeform = kind == "custom_tool_call"
            given = item.get("input" if freeform else "arguments", "")
            call = ToolCall(str(item["call_id"]), str(item.get("name", kind)), given, freeform)
            self._assistant().setdefault("tool_calls", []).append(call.as_chat())
        else:
            self.hosted = True

    def _add_message(self, item: Json, where: str) -> None:
        role = item.get("role")
        if not isinstance(role, str):
            raise _wrong_shape(f"{where}.role", 'a string such as "user"')
        content = self._content(item.get("content"), f"{where}.content")
        if role == "assistant":
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content)
            self._assistant()
            self._said.setdefault(len(self._messages) - 1, []).append(content)
            return
        if role == "user":  # reasoning is wanted back only until the loop that it began has ended
            self._carried, self.signed = [], False
        self._messages.append(
            {"role": "system" if role == "developer" else role, "content": content}
        )

    def _add_reasoning(self, item: Json, where: str) -> None:
        if not is_own(item):
            self.signed = True
        elif sealed := item.get("encrypted_content"):
            try:
                carried = msgspec.json.decode(base64.b64decode(sealed), type=_Carried)
            except (ValueError, TypeError, RecursionError) as error:
                raise _wrong_shape(f"{where}.encrypted_content", "sent back unchanged") from error
            self._carried.append((self._assistant(), carried))

    def _restore_carried(self) -> None:
        for message, carried in self._carried:
            message |= pick(carried.message, CARRIED_MESSAGE_FIELDS)
            for call in message.get("tool_calls", ()):
                call |= pick(carried.calls.get(call["id"], {}), SIGNED_CALL_FIELDS)

    def _assistant(self) -> Json:
        """The message that consecutive output items share."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": None})
        return self._messages[-1]

    def _content(self, content: object, where: str) -> str | list[Json]:
        if content is None or isinstance(content, str):
            return content or ""
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise _wrong_shape(where, "a string or a list of parts")
        parts = list(map(self._part, content))
        return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts

    def _part(self, part: Json) -> Json:
        if isinstance(text := part.get("text", part.get("refusal")), str):
            return {"type": "text", "text": text}
        if url := part.get("image_url"):
            return {"type": "image_url", "image_url": {"url": url} | pick(part, ("detail",))}
        if part.get("file_data"):
            return {"type": "file", "file": pick(part, ("file_data", "filename"))}
        self.hosted |= part.get("type") != "input_audio"  # such as a file that the provider keeps
        return pick(part, ("type", "input_audio"))

    def _tool(self, tool: Json) -> Any:
        if tool.get("type") not in _CLIENT_TOOLS:
            self.hosted = True
            return tool
        body = pick(tool, ("type", "name", "description", "parameters", "strict", "format"))
        if isinstance(body.get("format"), dict):
            body["format"] = _nested(body["format"], "grammar")
        return _nested(body, *_CLIENT_TOOLS)

    def _tool_choice(self, choice: Any) -> Any:
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
            choice = choice | {"tools": [_nested(t, *_CLIENT_TOOLS) for t in choice["tools"]]}
        return _nested(choice, "allowed_tools", *_CLIENT_TOOLS)


def pick(source: Json, names: tuple[str, ...]) -> Json:
    return {name: source[name] for name in names if source.get(name) is not None}


def strings_in(document: object) -> Iterator[str]:
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            pending += reversed(value.values() if isinstance(value, dict) else value)


def _nested(flat: Any, *kinds: str) -> Any:
    """Responses writes `{type: T, ...}` where chat writes `{type: T, T: {...}}`."""
    if not isinstance(flat, dict) or (kind := flat.get("type")) not in kinds:
        return flat
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type"}}


def _wrong_shape(param: str, expected: str) -> RequestError:
    return RequestError(f"`{param}` must be {expected}.", param=param)
