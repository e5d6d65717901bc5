"""What policies and routers may know about a request, whichever API it arrived through."""

from hashlib import blake2b
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct

from tierwise.policies.errors import RequestError

Json = dict[str, Any]

CHARS_PER_TOKEN = 4
# A context check must err on the long side: code and most scripts tokenise densely.
_DENSE_BYTES_PER_TOKEN = 3
_TOKENS_PER_MESSAGE = 8
_TOKENS_PER_ATTACHMENT = 1000
_REMINDER_OPEN, _REMINDER_CLOSE = "<system-reminder>", "</system-reminder>"
SIGNED_MESSAGE_FIELDS = ("thinking_blocks", "reasoning_details", "reasoning_items")
SIGNED_CALL_FIELDS = ("extra_content", "provider_specific_fields")


class Request(Struct, kw_only=True):
    """Build one with `read_request`. Nothing here depends on an answer or a label."""

    messages: list[Json]
    tools: list[Json]
    tool_choice: str | Json | None
    parallel_tool_calls: bool | None
    response_format: Json | None  # None for plain text
    stream: bool
    n: int
    max_tokens: int | None
    system: str
    user_turns: list[str]  # whole, as match rules and floors read them
    asks: list[str]  # the turns that a person wrote, without harness reminders
    last_reply: str  # the assistant's latest text, which a bare "yes" refers to
    attachments: int  # images, audio and files
    prompt_tokens: int  # an estimate, for prices
    prompt_tokens_high: int  # a generous estimate, for context limits
    open_call: str | None  # inside a tool loop, the id of the latest call
    signed_reasoning: bool  # the loop carries reasoning that only its author accepts
    hosted: bool = False  # relies on tools or state kept by a Responses provider

    @property
    def conversation(self) -> str:
        """The same for every turn of one conversation: its system prompt and first user turn."""
        first = self.user_turns[0] if self.user_turns else ""
        return digest(f"{self.system}\0{first}".encode())

    @property
    def system_id(self) -> str:
        """Names the system prompt in traces and match rules without keeping its text."""
        return f"s{crc32(self.system.encode()):08x}" if self.system else ""

    @property
    def schema(self) -> Json | None:
        wrapper = (self.response_format or {}).get("json_schema")
        schema = wrapper.get("schema") if isinstance(wrapper, dict) else None
        return schema if isinstance(schema, dict) else None


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()


def estimate_tokens(chars: int) -> int:
    return -(-chars // CHARS_PER_TOKEN)


def read_request(
    messages: list[Json],
    *,
    tools: list[Json] | None = None,
    tool_choice: str | Json | None = None,
    parallel_tool_calls: bool | None = None,
    response_format: Json | None = None,
    stream: bool = False,
    n: int = 1,
    max_tokens: int | None = None,
) -> Request:
    """Read chat-format messages in one pass. Raises RequestError on a wrong shape."""
    if not messages:
        raise RequestError("`messages` must hold at least one message.", param="messages")
    system: list[str] = []
    user_turns: list[str] = []
    asks: list[str] = []
    last_reply, open_call, signed = "", None, False
    chars = size = attachments = 0
    for index, message in enumerate(messages):
        role = message.get("role")
        if not isinstance(role, str):
            raise _wrong_shape(index, "role", 'a string such as "user"')
        content = message.get("content")
        if isinstance(content, str):
            text, parts = content, None
        else:
            parts, attached = _read_parts(content, index)
            text = "\n".join(parts)
            attachments += attached
        chars += len(text)
        size += len(text) if text.isascii() else len(text.encode())
        if role in ("system", "developer"):
            system.append(text)
        elif role == "assistant":
            last_reply, open_call = text or last_reply, None
            if calls := message.get("tool_calls"):
                open_call = _last_call_id(calls, index)
                signed = signed or _is_signed(message, calls)
                call_chars = len(msgspec.json.encode(calls))
                chars += call_chars
                size += call_chars
        elif role in ("tool", "function"):
            open_call = open_call or str(message.get("tool_call_id", ""))
        else:  # an unknown role is read as a user's, so that it cannot slip past a floor
            user_turns.append(text)
            if parts and len(parts) > 1:  # some providers join parts with nothing between
                user_turns.append("".join(parts))
            if ask := _without_reminders(text):
                asks.append(ask)
                open_call, signed = None, False
    if response_format is not None and response_format.get("type", "text") == "text":
        response_format = None
    if tools or response_format:
        declared = len(msgspec.json.encode((tools, response_format)))
        chars += declared
        size += declared
    attached_tokens = attachments * _TOKENS_PER_ATTACHMENT
    framing_tokens = len(messages) * _TOKENS_PER_MESSAGE
    return Request(
        messages=messages,
        tools=tools or [],
        tool_choice=tool_choice,
        parallel_tool_calls=parallel_tool_calls,
        response_format=response_format,
        stream=stream,
        n=n,
        max_tokens=max_tokens,
        system="\n".join(system),
        user_turns=user_turns,
        asks=asks,
        last_reply=last_reply,
        attachments=attachments,
        prompt_tokens=estimate_tokens(chars) + attached_tokens,
        prompt_tokens_high=size // _DENSE_BYTES_PER_TOKEN + framing_tokens + attached_tokens,
        open_call=open_call,
        signed_reasoning=signed and open_call is not None,
    )


def _read_parts(content: object, index: int) -> tuple[list[str], int]:
    if content is None:
        return [], 0
    if not isinstance(content, list):
        raise _wrong_shape(index, "content", "a string, a list of parts or null")
    texts, attachments = [], 0
    for position, part in enumerate(content):
        if not isinstance(part, dict):
            raise _wrong_shape(index, f"content[{position}]", "an object with a `type`")
        text = part.get("text", part.get("refusal"))
        if isinstance(text, str):
            texts.append(text)
        elif part.get("type") == "text":
            raise _wrong_shape(index, f"content[{position}].text", "a string")
        elif part.get("type") not in ("thinking", "redacted_thinking"):
            attachments += 1
    return texts, attachments


def _last_call_id(calls: object, index: int) -> str:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise _wrong_shape(index, "tool_calls", "a list of objects")
    return str(calls[-1].get("id", ""))


def _is_signed(message: Json, calls: list[Json]) -> bool:
    return any(map(message.get, SIGNED_MESSAGE_FIELDS)) or any(
        # LiteLLM carries Gemini's thought signature inside the call id.
        "__thought__" in str(call.get("id")) or any(map(call.get, SIGNED_CALL_FIELDS))
        for call in calls
    )


def _without_reminders(text: str) -> str:
    if "<" not in text:  # one character is found many times faster than the whole tag
        return text
    first, *rest = text.split(_REMINDER_OPEN)
    return (first + "".join(piece.partition(_REMINDER_CLOSE)[2] for piece in rest)).strip()


def _wrong_shape(index: int, field: str, expected: str) -> RequestError:
    param = f"messages[{index}].{field}"
    return RequestError(f"`{param}` must be {expected}.", param=param)
