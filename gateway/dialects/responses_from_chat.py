"""Reads a tier's chat completion, and gives it to the client as a response."""

import msgspec
from msgspec import Struct

from tierwise.gateway.dialects.base import Inbound
from tierwise.gateway.dialects.chat_reader import ChatReader
from tierwise.gateway.dialects.chat_shapes import text_of
from tierwise.gateway.dialects.responses_input import (
    CARRIED_MESSAGE_FIELDS,
    carry,
    pick,
)
from tierwise.gateway.dialects.responses_writer import (
    REASONING,
    REFUSAL,
    TEXT,
    ResponseWriter,
    responses_error_event,
)
from tierwise.gateway.wire import decode_json, encode_json
from tierwise.policies.answer import Answer
from tierwise.policies.errors import RequestError, UpstreamError
from tierwise.policies.request import SIGNED_CALL_FIELDS, Json


class _Token(Struct):
    token: str
    logprob: float
    bytes: list[int] | None = None
    top_logprobs: "list[_Token] | None" = None


class _Logprobs(Struct):
    content: list[_Token]


class _Choice(Struct):
    message: Json | None = None
    delta: Json | None = None
    logprobs: object = None


class _Completion(Struct):
    model: str | None = None
    choices: list[_Choice] | None = None


_COMPLETION = msgspec.json.Decoder(_Completion)


class TranslatingReader:
    """Text flows as it comes. Tool calls are written whole at the end: chat may interleave them."""

    def __init__(self, inbound: Inbound, model: str, *, stream: bool, read_scores: bool) -> None:
        assert inbound.chat
        self.ended = False
        self._inbound = inbound
        self._model = model
        self._stream = stream
        self._chat = ChatReader(inbound.chat, read_scores)
        self._writer: ResponseWriter | None = None
        self._reasoning: list[Json] = []  # each delta's share of what must come back in a loop
        self._call_extras: dict[str, Json] = {}
        self._final: Answer | None = None

    def read_body(self, body: bytes) -> bytes:
        self._chat.read_body(body)
        self._translate(body)
        return encode_json(self._finish().response)

    def read_events(self, events: list[bytes]) -> bytes:
        for event in events:
            self._chat.read_events([event])
            if self._chat.ended:
                self.ended = True
                break
            self._translate(event)
        return self._writer.take() if self._writer else b""

    def end_stream(self) -> bytes:
        self._chat.end_stream()
        return self._finish().take()

    def has_more_than(self, tokens: int) -> bool:
        return self._chat.has_more_than(tokens)

    def answer(self) -> Answer:
        return self._final or self._chat.answer()

    def error_event(self, error: RequestError | UpstreamError) -> bytes:
        writer = self._writer
        if writer is None:
            return responses_error_event(error, 0)
        return writer.take() + responses_error_event(error, writer.events)

    def _translate(self, document: bytes) -> None:
        completion = decode_json(_COMPLETION, document)
        if not completion.choices:
            return
        if self._writer is None:
            model = completion.model or self._model
            self._writer = ResponseWriter(self._inbound, model, stream=self._stream)
        choice = completion.choices[0]
        message = (choice.delta if self._stream else choice.message) or {}
        thought = message.get("reasoning_content") or message.get("reasoning")
        self._writer.write(REASONING, thought if isinstance(thought, str) else None)
        scores = _logprobs(choice.logprobs) if self._inbound.wants_logprobs else None
        self._writer.write(TEXT, text_of(message.get("content") or ""), scores)
        self._writer.write(REFUSAL, message.get("refusal"))
        if reasoning := pick(message, CARRIED_MESSAGE_FIELDS):
            self._reasoning.append(reasoning)
        for call in message.get("tool_calls") or ():
            if extras := pick(call, SIGNED_CALL_FIELDS):
                self._call_extras[str(call.get("id"))] = extras

    def _finish(self) -> ResponseWriter:
        assert self._writer
        self._final = answer = self._chat.answer()
        reasoning = _assemble(self._reasoning) if answer.tool_calls else {}
        carried = carry(reasoning, self._call_extras) if reasoning or self._call_extras else None
        self._writer.finish(answer, carried)
        return self._writer


def _logprobs(field: object) -> list[Json]:
    try:
        content = msgspec.convert(field, _Logprobs).content
    except msgspec.ValidationError:  # absent, or in a form that is not OpenAI's
        return []
    return [
        _scored(entry) | {"top_logprobs": list(map(_scored, entry.top_logprobs or ()))}
        for entry in content
    ]


def _scored(entry: _Token) -> Json:
    spelling = entry.bytes or list(entry.token.encode())
    return {"token": entry.token, "logprob": entry.logprob, "bytes": spelling}


def _assemble(deltas: list[Json]) -> Json:
    """The reasoning fields of a whole message, from those of its deltas."""
    whole: Json = {}
    for name in CARRIED_MESSAGE_FIELDS:
        pieces = [delta[name] for delta in deltas if delta.get(name)]
        if lists := [piece for piece in pieces if isinstance(piece, list)]:
            whole[name] = _join_blocks([b for piece in lists for b in piece if isinstance(b, dict)])
        elif pieces:
            whole[name] = "".join(map(str, pieces))
    return whole


def _join_blocks(pieces: list[Json]) -> list[Json]:
    """A streamed block of thinking is its pieces of text, up to the piece that signs them."""
    blocks: list[Json] = []
    for piece in pieces:
        field = next((name for name in ("thinking", "text") if name in piece), None)
        last = blocks[-1] if blocks else {}
        if field in last and last.get("type") == piece.get("type") and not last.get("signature"):
            assert field
            so_far, more = str(last[field] or ""), str(piece[field] or "")
            # LiteLLM repeats the whole text beside the signature.
            repeated = piece.get("signature") and more == so_far
            last |= piece | {field: so_far if repeated else so_far + more}
        else:
            blocks.append(dict(piece))
    return blocks
