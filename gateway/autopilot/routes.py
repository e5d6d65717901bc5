"""`POST /v1/feedback`: a score or the right answer for a request, by its trace id."""

import asyncio
import time

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from tierwise.gateway.autopilot.feedback import Feedback, record_feedback
from tierwise.gateway.dialects.errors import bad_json
from tierwise.gateway.server.access import Headers
from tierwise.gateway.server.services import Services
from tierwise.gateway.store import logs
from tierwise.gateway.store.base import Store
from tierwise.gateway.store.traces import REQUEST, Trace
from tierwise.gateway.wire import decode_json
from tierwise.policies.errors import RequestError

# Feedback can overtake the trace, which is written a moment after the response ends.
_WRITTEN_WITHIN_S = 2.0
_POLL_S = 0.1
_AUDIT_WAIT_S = 10.0
_DECODER = msgspec.json.Decoder(Feedback)


def feedback_routes(services: Services) -> list[BaseRoute]:
    async def take_feedback(request: Request) -> Response:
        intake, runtime = services.intake, services.runtime
        config, store = runtime.snapshot.config, runtime.store
        headers: Headers = dict(request.scope["headers"])
        key_id = intake.admit(config, headers)
        try:
            body = await intake.read_body(config, headers, request.receive)
            intake.check_nesting(config, body)
            feedback = _read(body)
            await services.auditor.finished(feedback.trace_id, _AUDIT_WAIT_S)
            await runtime.journal.flush()
            trace = await _find_trace(store, feedback.trace_id, key_id)
            reply = await asyncio.to_thread(record_feedback, config, store, trace, feedback)
            return JSONResponse(reply)
        finally:
            intake.release(headers)

    return [Route("/v1/feedback", take_feedback, methods=["POST"])]


def _read(body: bytes) -> Feedback:
    try:
        feedback = decode_json(_DECODER, body)
    except (ValueError, RecursionError) as error:
        raise bad_json(error) from error
    if not logs.TRACE_ID.fullmatch(feedback.trace_id):
        raise RequestError(
            "`trace_id` must be the value of a response's x-tierwise-trace header.",
            param="trace_id",
        )
    if feedback.score is None and feedback.answer is None:
        raise RequestError(
            "Give a `score` from 0 to 1, the right `answer`, or both.", param="score"
        )
    return feedback


async def _find_trace(store: Store, trace_id: str, key_id: str) -> Trace:
    give_up_at = time.monotonic() + _WRITTEN_WITHIN_S
    while (trace := await asyncio.to_thread(logs.TRACES.find, store, trace_id)) is None:
        if time.monotonic() >= give_up_at:
            break
        await asyncio.sleep(_POLL_S)
    if trace is None or trace.kind != REQUEST or trace.key_id != key_id:
        raise RequestError(
            f"This key has no request with the trace {trace_id}. It may still be running, or "
            "have been deleted.",
            status=404,
            code="unknown_trace",
            param="trace_id",
        )
    if trace.tier is None:
        raise RequestError(
            "That request failed, so there is no answer to rate.", status=409, code="not_answered"
        )
    return trace
