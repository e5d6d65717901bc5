"""One small family of errors, each saying whose fault it was."""

from collections.abc import Iterable
from difflib import get_close_matches


class TierwiseError(Exception):
    """A failure whose message is written for the user."""


class ConfigError(TierwiseError):
    """The configuration is wrong."""


class InputError(TierwiseError):
    """A file or an argument given to a command is wrong."""


class StoreError(TierwiseError):
    """The store cannot be reached, or holds something this release cannot read."""


class RequestError(TierwiseError):
    """The caller's request cannot be served."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str = "invalid_request",
        param: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s


class UpstreamError(TierwiseError):
    """A tier gave no usable reply. `body` is its own error document, free of secrets."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 502,
        code: str = "upstream_error",
        body: bytes | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.body = body
        self.retry_after = retry_after


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not defined."""
    names = list(known)
    if close := get_close_matches(wrong.lower(), names, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(names)}."


def drop_frames(error: BaseException) -> None:
    """For an error that something keeps: its frames would hold that, and a request, in a cycle."""
    earlier = (error.__cause__, error.__context__)  # a library may keep these too
    error.__traceback__ = error.__context__ = error.__cause__ = None
    for cause in filter(None, earlier):
        drop_frames(cause)
