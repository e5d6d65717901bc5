"""A scripted OpenAI-compatible upstream."""

import asyncio
import json
import re
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.responses_upstream import respond_natively

PRICES = {"small": 1.0, "medium": 3.0, "large": 10.0}


@dataclass
class Reply:
    """What one model does. Instead of a Reply, a script may hold `async (request, body)`."""

    text: str | None = "Fine."
    tool_calls: list = field(default_factory=list)
    finish_reason: str = "stop"
    logprob: float | None = -0.01
    status: int = 200
    delay_s: float = 0  # before the reply begins
    token_delay_s: float = 0
    reset_after: int | None = None  # tokens of a stream


def tool_call(name, call_id="call_1", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


class Upstream:
    def __init__(self):
        self.script = {}  # by model id; a model that is not listed says who it is
        self.requests = []  # each body, parsed
        self.raw = []  # each (headers, bytes)
        self.cancelled = []  # the models whose caller left before the end
        self.url = None
        self.app = web.Application(client_max_size=2**27)
        self.app.router.add_post("/v1/chat/completions", self.handle)
        self.app.router.add_post("/v1/responses", self.handle)

    @property
    def models(self):
        return [body["model"] for body in self.requests]

    def reset(self):
        for seen in (self.script, self.requests, self.raw, self.cancelled):
            seen.clear()

    def tiers(self, **settings):
        """Three tiers on this upstream. `settings` maps a tier's name to its further settings."""
        return [
            {
                "name": name,
                "model": f"{name}-model",
                "base_url": self.url,
                "price": {"input": price, "output": price * 2},
                **settings.get(name, {}),
            }
            for name, price in PRICES.items()
        ]

    def litellm_tier(self, **settings):
        """A tier that reaches this server through LiteLLM, as the model `m`."""
        reach = {"base_url": None, "model": "hosted_vllm/m", "litellm": {"api_base": self.url}}
        return self.tiers(large=reach | settings)[-1]

    async def handle(self, request):
        data = await request.read()
        body = json.loads(data)
        self.requests.append(body)
        self.raw.append((dict(request.headers), data))
        reply = self.script.get(body["model"], Reply(f"This is {body['model']}."))
        try:
            if isinstance(reply, Reply):
                return await respond(request, body, reply)
            return await reply(request, body)
        except (asyncio.CancelledError, ConnectionError):
            self.cancelled.append(body["model"])
            raise asyncio.CancelledError from None


async def respond(request, body, reply):
    await asyncio.sleep(reply.delay_s)
    if reply.status != 200:
        error = {"message": f"Scripted {reply.status}.", "type": "scripted", "code": "scripted"}
        return web.json_response(
            {"error": error}, status=reply.status, headers={"Retry-After": "7"}
        )
    tokens = re.findall(r"\s*\S+|\s+", reply.text or "")
    if request.path.endswith("/responses"):
        return await respond_natively(request, body, reply, tokens)
    usage = {"prompt_tokens": 100, "completion_tokens": len(tokens)}
    usage["total_tokens"] = 100 + len(tokens)
    envelope = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}

    def scores(part):
        if not body.get("logprobs") or reply.logprob is None:
            return None
        entry = {"logprob": reply.logprob, "bytes": None, "top_logprobs": []}
        return {"content": [entry | {"token": token} for token in part], "refusal": None}

    if not body.get("stream"):
        message = {"role": "assistant", "content": reply.text, "refusal": None}
        message |= {"tool_calls": reply.tool_calls} if reply.tool_calls else {}
        choice = {"index": 0, "message": message, "logprobs": scores(tokens)}
        choices = [choice | {"finish_reason": reply.finish_reason}]
        return web.json_response(
            envelope | {"object": "chat.completion", "choices": choices, "usage": usage}
        )
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(**fields):
        chunk = envelope | {"object": "chat.completion.chunk"} | fields
        await response.write(b"data: %b\n\n" % json.dumps(chunk).encode())

    async def send_delta(delta, logprobs=None, finish_reason=None):
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        await send(choices=[choice])

    await send_delta({"role": "assistant", "content": ""})
    for count, token in enumerate(tokens):
        if count == reply.reset_after:
            await asyncio.sleep(0.1)  # or the reset could overtake what was sent
            request.transport.abort()
            return response
        await send_delta({"content": token}, scores([token]))
        await asyncio.sleep(reply.token_delay_s)
    for index, call in enumerate(reply.tool_calls):
        opening = call | {"index": index, "function": call["function"] | {"arguments": ""}}
        await send_delta({"tool_calls": [opening]})
        rest = {"index": index, "function": {"arguments": call["function"]["arguments"]}}
        await send_delta({"tool_calls": [rest]})
    await send_delta({}, finish_reason=reply.finish_reason)
    if (body.get("stream_options") or {}).get("include_usage"):
        await send(choices=[], usage=usage)
    await response.write_eof(b"data: [DONE]\n\n")
    return response
