"""Calls every other provider through LiteLLM, which is imported on first use.

LiteLLM is used to translate and for nothing else: it is kept from downloading, logging, retrying,
fetching a client's URLs and taking settings from a request.
"""

import asyncio
import gc
import json
import logging
import os
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from tierwise.gateway.config.providers import FETCHES_MEDIA, OPENAI_LIKE, OPENAI_URL
from tierwise.gateway.upstreams.aiohttp_guard import guard_aiohttp
from tierwise.gateway.upstreams.direct import refused, too_large, unreachable
from tierwise.gateway.wire import Fields, encode_json
from tierwise.policies.config import MEGABYTE
from tierwise.policies.errors import UpstreamError
from tierwise.policies.request import Json
from tierwise.policies.tier import Tier

# LiteLLM takes its own settings, such as `api_base`, beside the request's. A client's field
# becomes an argument only if it is known to be a model's.
_MODEL_FIELDS = frozenset(
    "audio frequency_penalty function_call functions logit_bias logprobs max_completion_tokens "  # noqa: SIM905
    "max_tokens messages modalities n parallel_tool_calls prediction presence_penalty "
    "reasoning_effort response_format seed stop stream stream_options temperature thinking "
    "tool_choice tools top_k top_logprobs top_p user verbosity web_search_options".split()
)
_PROSE = ("text", "thinking", "refusal")  # a link in these is only mentioned
# Read when it is imported.
_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",  # or it loads whatever .env file it finds
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "MAX_IMAGE_URL_DOWNLOAD_SIZE_MB": "0",
    "REPEATED_STREAMING_CHUNK_LIMIT": "1000000000",  # or a long row of dashes is an error
}
# Their records can hold prompts, and URLs with keys.
_LOGGERS = ("LiteLLM", "LiteLLM Proxy", "LiteLLM Router", "httpx", "httpx2")
_COLLECT_AFTER_BYTES = 16 * MEGABYTE


@cache
def load_litellm() -> ModuleType:
    """Takes seconds, so call it in a thread."""
    os.environ.update(_ENVIRONMENT)
    guard_aiohttp()
    for name in _LOGGERS:
        logging.getLogger(name).disabled = True
    import litellm

    litellm.suppress_debug_info = True
    litellm.telemetry = False
    litellm.disable_hf_tokenizer_download = True
    litellm.disable_token_counter = True  # which fetches images to measure them
    # It imports much of itself during its first call, and this one goes nowhere.
    litellm.completion("anthropic/none", [{"role": "user", "content": "."}], mock_response=".")
    gc.freeze()  # or each collection would take a tenth of a second
    return litellm  # type: ignore[no-any-return]


class _Litter:
    """LiteLLM leaves requests and replies in cycles, and the collector is blind to their size."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _COLLECT_AFTER_BYTES:
            self._bytes = 0
            gc.collect()


class _Whole:
    def __init__(self, reply: Any, most_bytes: int, litter: _Litter) -> None:
        self._reply = reply
        self._litter = litter
        self._bytes_left = most_bytes

    async def body(self) -> bytes:
        return self._encode(self._reply)

    async def events(self) -> list[bytes] | None:
        return None

    def close(self) -> None:
        """It has all arrived."""

    def _encode(self, reply: Any) -> bytes:
        document = reply.model_dump(exclude_none=True, warnings=False)
        for choice in document.get("choices", ()):  # the nulls that OpenAI's spec requires
            choice |= {"finish_reason": None, "logprobs": None} | choice
            if "message" in choice:
                choice["message"] = {"content": None, "refusal": None} | choice["message"]
        data = encode_json(document)
        self._litter.add(len(data))
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise too_large()
        return data


class _Stream(_Whole):
    def __init__(
        self,
        tier: Tier,
        reply: Any,
        most_bytes: int,
        litter: _Litter,
        hang_up: Callable[[Any], None],
    ) -> None:
        super().__init__(reply, most_bytes, litter)
        self._tier = tier
        self._hang_up = hang_up

    async def events(self) -> list[bytes] | None:
        stream = self._reply
        try:
            chunk = await anext(stream, None)
        except Exception as error:
            raise _translate(self._tier, error) from error
        if chunk is None:
            return None
        # When a stream just closes, LiteLLM makes up a `stop`.
        finished = stream.received_finish_reason or stream.intermittent_finish_reason
        if not finished and any(choice.finish_reason for choice in chunk.choices):
            return None
        return [self._encode(chunk)]

    def close(self) -> None:
        self._hang_up(self._reply)


class ViaLiteLLM:
    def __init__(self) -> None:
        self._loading: asyncio.Future[ModuleType] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._litter = _Litter()

    async def post(self, tier: Tier, path: str, fields: Fields, most_bytes: int) -> _Whole:
        # One import, however many requests wait for it or give up on it.
        self._loading = self._loading or asyncio.ensure_future(asyncio.to_thread(load_litellm))
        litellm = await asyncio.shield(self._loading)
        self._litter.add(sum(map(len, fields.values())))
        prefix, slash, _ = tier.model.partition("/")
        listed = litellm.model_cost.get(tier.model, {}).get("litellm_provider", "")
        arguments = arguments_for(tier, prefix if slash else listed, fields)
        try:
            reply = await litellm.acompletion(**arguments)
        except Exception as error:
            raise _translate(tier, error) from error
        if hasattr(reply, "__anext__"):
            return _Stream(tier, reply, most_bytes, self._litter, self._hang_up)
        return _Whole(reply, most_bytes, self._litter)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, return_exceptions=True)
        if self._loading and self._loading.done() and not self._loading.exception():
            await self._loading.result().close_litellm_async_clients()

    def _hang_up(self, stream: Any) -> None:
        self._closing.add(task := asyncio.create_task(stream.aclose()))
        task.add_done_callback(self._closing.discard)


def arguments_for(tier: Tier, provider: str, fields: Fields) -> Json:
    """Raises UpstreamError for a request that would make LiteLLM contact a host of its choosing."""
    trusted = _MODEL_FIELDS | tier.params.keys()
    request = json.loads(encode_json({name: fields[name] for name in fields if name in trusted}))
    tools = () if "tools" in tier.params else request.get("tools") or ()
    # Any other, such as `mcp`, LiteLLM would run itself.
    if isinstance(tools, float) or any(t.get("type") not in ("function", "custom") for t in tools):
        raise _cannot_take(tier, "takes only function and custom tools")
    parts = [m["content"] for m in request["messages"] if isinstance(m.get("content"), list)]
    if provider not in FETCHES_MEDIA and _links_to_media(parts):
        raise _cannot_take(tier, "takes images and files only as `data:` URLs")
    settings: Json = {"drop_params": True, "max_retries": 0, "timeout": tier.timeout_s}
    if provider in OPENAI_LIKE and "base_url" not in tier.litellm:
        settings["api_base"] = OPENAI_URL  # OPENAI_BASE_URL may well be this gateway
    if tier.api_key is not None:
        settings["api_key"] = tier.api_key.get_secret_value()
    if tier.headers:
        settings["extra_headers"] = {n: v.get_secret_value() for n, v in tier.headers.items()}
    return {**request, **settings, **tier.litellm, "model": tier.model}


def _links_to_media(value: object) -> bool:
    if isinstance(value, dict):
        return any(_links_to_media(inner) for name, inner in value.items() if name not in _PROSE)
    if isinstance(value, list):
        return any(map(_links_to_media, value))
    return isinstance(value, str) and "://" in value


def _cannot_take(tier: Tier, rule: str) -> UpstreamError:
    return UpstreamError(f'The tier "{tier.name}" {rule}.', status=400, code="unsupported_request")


def _translate(tier: Tier, error: Exception) -> UpstreamError:
    error = getattr(error, "original_exception", None) or error  # inside a stream's wrapper
    status = getattr(error, "status_code", None)
    # A connection error's text is a traceback.
    if not isinstance(status, int) or type(error).__name__ == "APIConnectionError":
        return unreachable(tier, error)
    detail = {"message": str(getattr(error, "message", error)).encode(errors="replace").decode()}
    if type(error).__name__ == "ContextWindowExceededError":
        detail["code"] = "context_length_exceeded"
    headers = getattr(error, "litellm_response_headers", None) or {}
    return refused(tier, status, encode_json({"error": detail}), headers.get("retry-after"))
