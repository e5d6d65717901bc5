"""Endpoints and models that are not routed, and the stored responses that routed calls left.

Whatever is passed on goes to the top tier's provider under the top tier's key, so it is first held
against floors and allow lists, and against the owner of any stored response that it names.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

import msgspec
from starlette.datastructures import QueryParams
from starlette.types import Scope

from tierwise.gateway.dialects.base import Inbound
from tierwise.gateway.dialects.errors import bad_json
from tierwise.gateway.dialects.responses import RESPONSES
from tierwise.gateway.dialects.responses_input import strings_in
from tierwise.gateway.server.access import Headers
from tierwise.gateway.server.client import Client
from tierwise.gateway.server.endpoint import Arrival, Endpoint
from tierwise.gateway.server.stored import Stored, not_found
from tierwise.gateway.upstreams.direct import HttpSource, endpoint
from tierwise.gateway.upstreams.pool import HeaderPairs
from tierwise.gateway.upstreams.secrets import scrub
from tierwise.gateway.wire import decode_json, encode_json
from tierwise.policies.config import MEGABYTE, Config
from tierwise.policies.errors import RequestError, UpstreamError
from tierwise.policies.placement import Case, Earlier
from tierwise.policies.request import Json, read_request
from tierwise.policies.tier import NAME_PATTERN, Tier

PASSTHROUGH = "passthrough"

# No dot segment, empty segment or escape, so the provider reads the path that was checked here.
_PLAIN_PATH = re.compile(r"[\w-][\w.:@+-]*(?:/[\w-][\w.:@+-]*)*", re.ASCII)
_BOUNDARY = re.compile(rb'multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_REQUEST_HEADERS = (b"accept", b"content-type", b"idempotency-key", b"openai-beta")
_REPLY_HEADERS = ("content-type", "content-disposition", "x-request-id")
# No model answers the user at these, so a floor has nothing to say about them.
_NOT_ANSWERING = (
    *("audio", "conversations", "embeddings", "files", "images", "moderations"),
    *("responses/input_tokens", "uploads", "vector_stores", "videos"),
)
_RESPONSES_ACTIONS = ("compact", "input_tokens")  # what follows /responses/ and is not an id
_SERVED_OTHERWISE = ("chat/completions", "feedback", "models", "responses")  # by another method
_PAGE_ITEMS = 20
_ANY_JSON = msgspec.json.Decoder()


def lists_model(config: Config, model: str) -> bool:
    plain = re.fullmatch(NAME_PATTERN, model) and ".." not in model
    return bool(plain) and any(fnmatchcase(model, pattern) for pattern in config.passthrough)


def passthrough_case(arrival: Arrival, inbound: Inbound, earlier: Sequence[Earlier]) -> Case:
    """Pins a request to a tier made for it: its own model, at the top tier's provider."""
    config, placer, model = arrival.snapshot.config, arrival.snapshot.placer, inbound.model
    case, top = (
        placer.bound(inbound.request, arrival.header(b"x-tierwise-task"), earlier),
        config.top,
    )
    if _is_fenced(config, case):
        raise _forbidden(f'the model "{model}"')
    if inbound.request.hosted and not top.serves_responses:
        raise _unsupported(top, "It needs `supports: {responses: true}`")
    if not top.base_url:
        provider, slash, _ = top.model.partition("/")
        if not slash:  # the client's name would choose the provider that gets the key
            raise _unsupported(top, "Write its `model` as `provider/model`")
        model = f"{provider}/{model.removeprefix(f'{provider}/')}"
    reach = ("base_url", "api_key", "headers", "litellm", "supports", "timeout_s")
    tier = Tier.model_construct(
        name=PASSTHROUGH, model=model, **{field: getattr(top, field) for field in reach}
    )
    case.permitted = case.tiers = placer.reaching([tier], earlier)
    case.narrowed_by = "pinned"
    return case


class PassthroughEndpoint(Endpoint):
    async def serve(self, scope: Scope, client: Client, arrival: Arrival) -> None:
        config, path = arrival.snapshot.config, scope["path"].removeprefix("/v1/")
        root, id_ = [*path.split("/"), ""][:2]
        is_response = root == "responses" and id_ not in ("", *_RESPONSES_ACTIONS)
        listed = tuple(entry.strip("/").removeprefix("v1/") for entry in config.passthrough)
        # Stored chat completions are not told apart by key, so they are never passed on.
        is_listed = _is_under(path, listed) and root != "chat" and path != "responses"
        if not _PLAIN_PATH.fullmatch(path) or not (is_response or is_listed):
            raise unknown_url(scope, 405 if path in _SERVED_OTHERWISE else 404)
        responses, tier = self.services.memory.responses, config.top
        if is_response or (root == "conversations" and id_):
            kept = (await responses.find(config, arrival.key_id, [id_]))[id_]
            if kept.earlier.holder is None:
                document = await self._answer_from_transcript(scope, id_, kept)
                await client.send_json(200, [], encode_json(document))
                return
            if kept.earlier.holder not in config.rank:
                raise not_found(id_)
            tier = config.tier(kept.earlier.holder)
        if path == "conversations" and scope["method"] != "POST":
            raise unknown_url(scope, 405)
        if not is_response:
            await self._check_body(arrival, path)
        elif arrival.body.strip() not in (b"", b"{}"):
            raise RequestError(f"{scope['method']} /v1/{path[:200]} takes no body.")
        await self._forward(scope, client, arrival, tier, path)

    async def _answer_from_transcript(self, scope: Scope, id_: str, kept: Stored) -> Json:
        responses = self.services.memory.responses
        transcript = await responses.transcript(id_, kept)
        query = QueryParams(scope["query_string"])
        match scope["method"], scope["path"].split("/")[4:]:
            case "GET", [] if query.get("stream") == "true":
                raise RequestError("This response's events were not kept. Leave out `stream`.")
            case "GET", []:
                return transcript.response
            case "DELETE", []:
                responses.erase(kept)
                return {"id": id_, "object": "response", "deleted": True}
            case "GET", ["input_items"]:
                return _page(transcript.input, query)
        raise unknown_url(scope, 404)

    async def _check_body(self, arrival: Arrival, path: str) -> None:
        snapshot, config = arrival.snapshot, arrival.snapshot.config
        document = self._read(arrival)
        fields = document if isinstance(document, dict) else {}
        earlier = []
        if path.startswith(("responses/", "conversations")):
            # Read as a request for a response, which `background` lets go without an input.
            items = fields.get("items" if path.startswith("conversations") else "input")
            named = fields | {"input": items, "model": "auto", "background": True}
            ids = RESPONSES.read(encode_json(named)).references
            found = await self.services.memory.responses.find(config, arrival.key_id, ids)
            earlier = [kept.earlier for kept in found.values()]
        text = "\n".join(strings_in(document))
        request = read_request([{"role": role, "content": text} for role in ("system", "user")])
        case = snapshot.placer.bound(request, arrival.header(b"x-tierwise-task"), earlier)
        answers = bool(arrival.body) and not _is_under(path, _NOT_ANSWERING)
        other_model = answers and fields.get("model") != config.top.model
        if config.top not in case.permitted or (other_model and _is_fenced(config, case)):
            raise _forbidden(f"/v1/{path[:100]}")

    def _read(self, arrival: Arrival) -> object:
        """A body's JSON value, or those parts of it that are text."""
        body, content_type = arrival.body, arrival.headers.get(b"content-type", b"json")
        if body and (b"json" in content_type or body.lstrip().startswith(b"{")):
            self.services.intake.check_nesting(arrival.snapshot.config, body)
            try:
                return decode_json(_ANY_JSON, body)
            except (ValueError, RecursionError) as error:
                raise bad_json(error) from error
        boundary, texts = _BOUNDARY.match(content_type), []
        for part in body.split(b"--" + boundary[1]) if boundary else [body]:
            with suppress(UnicodeDecodeError):
                texts.append(part.decode())
        return texts

    async def _forward(
        self, scope: Scope, client: Client, arrival: Arrival, tier: Tier, path: str
    ) -> None:
        config = arrival.snapshot.config
        if not tier.base_url:
            raise _unsupported(tier, "Give it the provider's OpenAI-compatible `base_url`")
        url = endpoint(tier.base_url, f"/{path}")
        query = QueryParams(scope["query_string"]).multi_items()
        source: HttpSource | None = None
        try:
            with client.watch(config.limits.deadline_s):
                client.limit_stalls(tier.timeout_s)
                source = await self.services.runtime.models.direct.send(
                    tier,
                    scope["method"],
                    url.extend_query(
                        [(name, value) for name, value in query if name not in url.query]
                    ),
                    _forwarded(arrival.headers),
                    arrival.body,
                    int(config.limits.reply_mb * MEGABYTE),
                )
                piece = await source.body() if path == "conversations" else b""
                if piece:
                    self._note_conversation(arrival, piece)
                headers = [(b"x-tierwise-tier", PASSTHROUGH.encode())]
                await client.start(source.status, headers + source.headers(_REPLY_HEADERS))
                while piece := piece or await source.piece():
                    await client.send_piece(piece)
                    piece = b""
            await client.send_piece(b"", last=True)
        except (RequestError, UpstreamError) as error:
            if isinstance(error, UpstreamError) and error.body:
                error.body = scrub(error.body, tier)
            # A body that has begun is left unfinished, which is how HTTP says that it failed.
            if not client.started:
                await client.send_error(error, [])
        finally:
            if source:
                source.close()

    def _note_conversation(self, arrival: Arrival, reply: bytes) -> None:
        with suppress(ValueError, KeyError, TypeError):
            id_ = decode_json(_ANY_JSON, reply)["id"]
            responses = self.services.memory.responses
            responses.keep_conversation(arrival.snapshot.config, arrival.key_id, id_)


def unknown_url(scope: Scope, status: int) -> RequestError:
    return RequestError(
        f"{scope['method']} {scope['path'][:200]} is not served here. The base URL ends in /v1; "
        "other endpoints are served if `passthrough` lists them.",
        status=status,
        code="unknown_url",
    )


def _is_under(path: str, endpoints: tuple[str, ...]) -> bool:
    return any(f"{path}/".startswith(f"{listed}/") for listed in endpoints)


def _is_fenced(config: Config, case: Case) -> bool:
    """A model that is not a tier is on no allow list, and is not known to be above any floor."""
    below_floor = config.tiers[: config.rank[case.floor.name]]
    return case.allowed is not None or any(tier.model for tier in below_floor)


def _forwarded(headers: Headers) -> HeaderPairs:
    given = [name for name in _REQUEST_HEADERS if name in headers]
    return tuple((name.decode(), headers[name].decode("latin-1")) for name in given)


def _page(items: list[Json], query: QueryParams) -> Json:
    listed = [{"id": f"item_{at}"} | _as_listed(item) for at, item in enumerate(items)]
    if query.get("order") != "asc":
        listed.reverse()
    ids = [item["id"] for item in listed]
    start = ids.index(query["after"]) + 1 if query.get("after") in ids else 0
    limit = query.get("limit", "")
    end = start + (int(limit) if re.fullmatch("[1-9][0-9]{0,2}", limit) else _PAGE_ITEMS)
    shown = ids[start:end] or [""]
    page = {"object": "list", "data": listed[start:end], "has_more": end < len(ids)}
    return page | {"first_id": shown[0], "last_id": shown[-1]}


def _as_listed(item: Json) -> Json:
    """An input item in its long form."""
    if isinstance(text := item.get("content"), str):
        part: Json = {"type": "input_text", "text": text}
        if item.get("role") == "assistant":
            part |= {"type": "output_text", "annotations": [], "logprobs": []}
        item = item | {"content": [part]}
    return {"type": "message", "status": "completed"} | item


def _forbidden(what: str) -> RequestError:
    return RequestError(
        f"A floor or an `allow` list applies to this request, so it is not passed through to "
        f'{what}. Send it to the model "auto".',
        status=403,
        code="passthrough_not_allowed",
    )


def _unsupported(tier: Tier, remedy: str) -> RequestError:
    return RequestError(
        f'This cannot be passed through the tier "{tier.name}". {remedy} in the config.',
        status=501,
        code="passthrough_unsupported",
    )
