"""What every client request goes through: the key, the limits and the reading of its body."""

from abc import ABC, abstractmethod

from msgspec import Struct
from starlette.types import Receive, Scope, Send

from tierwise.gateway.server.access import Headers
from tierwise.gateway.server.client import Client
from tierwise.gateway.server.services import Services
from tierwise.gateway.snapshot import Snapshot
from tierwise.gateway.upstreams.direct import USER_AGENT
from tierwise.policies.errors import RequestError, StoreError, drop_frames

_OWN_AGENT = USER_AGENT.encode()


class Arrival(Struct):
    snapshot: Snapshot
    headers: Headers
    key_id: str
    body: bytes

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return value.decode("latin-1").strip() if value else None


class Endpoint(ABC):
    """Plain ASGI: Starlette's request and response objects cost more than all the routing."""

    def __init__(self, services: Services) -> None:
        self.services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services = self.services
        client = Client(services.runtime.models.timer, scope, send)
        intake, snapshot = services.intake, services.runtime.snapshot
        headers: Headers = dict(scope["headers"])
        try:
            if headers.get(b"user-agent") == _OWN_AGENT:
                message = "A tier's `base_url` is this gateway. Point it at the provider."
                raise RequestError(message, status=508, code="loop")
            key_id = intake.admit(snapshot.config, headers)
            try:
                body = await intake.read_body(snapshot.config, headers, receive)
                await self.serve(scope, client, Arrival(snapshot, headers, key_id, body))
            finally:
                intake.release(headers)
        except Exception as error:
            if not client.started:
                services.metrics.count_refusal(refusal := for_caller(error))
                drop_frames(refusal)
                await client.send_error(refusal, [])
            if not isinstance(error, RequestError | StoreError):
                raise  # for the server to log

    @abstractmethod
    async def serve(self, scope: Scope, client: Client, arrival: Arrival) -> None:
        """May raise RequestError until it has sent something."""


def for_caller(error: Exception) -> RequestError:
    """What a caller is told of any failure. Only its own errors are told in full."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, StoreError):
        message = "The store is unreachable."
        return RequestError(message, status=503, code="store_unreachable", retry_after_s=5)
    return RequestError("The gateway failed; see its log.", status=500, code="internal_error")
