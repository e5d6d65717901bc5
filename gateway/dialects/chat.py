"""The Chat Completions API: requests in, and requests out to a tier."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tierwise.gateway.dialects.base import Inbound, Outbound, Reader, read_object
from tierwise.gateway.dialects.chat_reader import ChatReader, chat_error_event
from tierwise.gateway.dialects.chat_render import render_completion, render_stream
from tierwise.gateway.wire import Fields, encode_json, raw, split_fields, split_items
from tierwise.policies.answer import Answer
from tierwise.policies.errors import RequestError, UpstreamError
from tierwise.policies.request import Json, read_request
from tierwise.policies.tier import Tier

_TRUE = raw(True)
# One alternative per token: llama-cpp-python sends no logprobs without it, and llama-server
# sends twenty.
_ONE = raw(1)
_WITH_USAGE = raw({"include_usage": True})


class _Head(Struct):
    """The fields that we read. All others are forwarded unread."""

    model: str
    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Json] | None = None  # the older spelling of tools
    response_format: Json | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    max_tokens: int | float | None = None
    max_completion_tokens: int | float | None = None
    logprobs: bool | int | None = None


_HEAD = msgspec.json.Decoder(_Head)


class Chat:
    name = "chat"
    path = "/chat/completions"

    def read(self, body: bytes) -> Inbound:
        head, fields = read_object(_HEAD, body)
        cap = head.max_completion_tokens or head.max_tokens
        older_tools = [{"type": "function", "function": f} for f in head.functions or ()]
        request = read_request(
            head.messages,
            tools=head.tools or older_tools,
            tool_choice=head.tool_choice,
            parallel_tool_calls=head.parallel_tool_calls,
            response_format=head.response_format,
            stream=bool(head.stream),
            n=head.n or 1,
            max_tokens=int(cap) if cap and cap > 0 else None,
        )
        return Inbound(
            dialect=self,
            fields=fields,
            model=head.model,
            request=request,
            wants_logprobs=bool(head.logprobs),
            wants_usage=bool(head.stream_options and head.stream_options.get("include_usage")),
        )

    def compose(self, messages: list[Json], **settings: object) -> Inbound:
        """A request of our own making. Settings that are None are left out."""
        given = {name: value for name, value in settings.items() if value is not None}
        return self.read(encode_json({"model": "auto", "messages": messages, **given}))

    def with_messages(self, inbound: Inbound, messages: list[Json]) -> Inbound:
        """A client's tools, format and sampling settings around other messages, unstreamed."""
        given = (inbound.chat or inbound).fields
        fields = {name: given[name] for name in given if name not in ("stream", "stream_options")}
        return self.read(encode_json(fields | {"messages": raw(messages)}))

    def path_at(self, tier: Tier) -> str:
        return self.path

    def write(self, inbound: Inbound, tier: Tier, outbound: Outbound) -> Fields:
        fields = inbound.fields.copy()
        fields["model"] = raw(tier.model)
        if not outbound.stream and inbound.request.stream:
            del fields["stream"]
            fields.pop("stream_options", None)
        if outbound.stream_usage and not inbound.wants_usage:
            given = fields.get("stream_options")
            options = split_fields(given) if given and bytes(given).startswith(b"{") else None
            fields["stream_options"] = (
                raw(options | {"include_usage": _TRUE}) if options else _WITH_USAGE
            )
        if outbound.logprobs and not inbound.wants_logprobs:
            fields["logprobs"], fields["top_logprobs"] = _TRUE, _ONE
        if not tier.supports.developer_role and inbound.request.system:
            fields["messages"] = _as_system(fields["messages"], inbound.request.messages)
        for name, value in tier.params.items():
            fields[name] = raw(value)
        if cap := tier.output_cap(inbound.request, final=outbound.final):
            fields.pop("max_tokens", None)
            fields.pop("max_completion_tokens", None)
            fields[tier.supports.max_tokens_field] = raw(cap)
        return fields

    def reader(self, inbound: Inbound, tier: Tier, outbound: Outbound) -> Reader:
        return ChatReader(inbound, outbound.logprobs)

    def render(self, inbound: Inbound, answer: Answer) -> bytes:
        if inbound.request.stream:
            return render_stream(answer, inbound.wants_logprobs, inbound.wants_usage)
        return render_completion(answer, inbound.wants_logprobs)

    def error_event(self, error: RequestError | UpstreamError) -> bytes:
        return chat_error_event(error)


def _as_system(given: msgspec.Raw, read: list[Json]) -> msgspec.Raw:
    renamed = [at for at, message in enumerate(read) if message["role"] == "developer"]
    if not renamed:
        return given
    messages = split_items(given)
    for at in renamed:
        messages[at]["role"] = raw("system")
    return raw(messages)


CHAT = Chat()
