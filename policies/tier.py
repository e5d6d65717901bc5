"""A tier's settings: how to reach it, what it can take and what it costs."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from tierwise.policies.answer import Usage
from tierwise.policies.request import Request
from tierwise.policies.settings import Misfit, Settings, Several, fingerprint

# Names travel in headers, model ids and metric labels.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,99}$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Rate = Annotated[float, Field(ge=0)]

_ROOM_TO_ANSWER_TOKENS = 256
# For each protocol: the fewest and the most tiers in `using`, and how it reads them.
_MEMBERS = {
    "self_correct": (1, 2, "an author and, if another, its critic"),
    "plan_execute_review": (1, 3, "a planner, an executor and a reviewer, at most"),
    "broadcast": (2, 64, "at least two tiers"),
}
_FEWEST_CALLS = 3
# A student makes no call, and a protocol's calls follow its members' settings.
_CALL_SETTINGS = ("base_url", "api_key", "headers", "params", "litellm", "timeout_s", "samples")


class Rates(Settings):
    input: Rate = Field(description="USD per million prompt tokens.")
    output: Rate = Field(description="USD per million completion tokens, reasoning included.")
    cached_input: Rate | None = Field(
        None, description="USD per million prompt tokens read from the cache. Default: `input`."
    )
    cache_write: Rate | None = Field(
        None, description="USD per million prompt tokens written to the cache. Default: `input`."
    )


class LongContextRates(Rates):
    above_tokens: int = Field(gt=0, description="These rates apply to longer prompts than this.")


class Price(Rates):
    long_context: LongContextRates | None = Field(
        None, description="The provider's dearer rates for long prompts."
    )

    def cost_usd(self, usage: Usage) -> float:
        long = self.long_context
        rates = long if long and usage.prompt_tokens > long.above_tokens else self
        micro = usage.prompt_tokens * rates.input + usage.completion_tokens * rates.output
        if usage.cached_tokens and rates.cached_input is not None:
            micro += usage.cached_tokens * (rates.cached_input - rates.input)
        if usage.cache_write_tokens and rates.cache_write is not None:
            micro += usage.cache_write_tokens * (rates.cache_write - rates.input)
        return micro / 1e6


class Supports(Settings):
    """Defaults come from LiteLLM's table and from what is known of the provider."""

    tools: bool = Field(True, description="Takes requests with `tools`.")
    images: bool = Field(True, description="Takes images, audio and files.")
    json_schema: bool = Field(True, description="Takes a `response_format` with a schema.")
    logprobs: bool = Field(True, description="May be asked for logprobs.")
    stream_usage: bool = Field(True, description="May be asked for usage on a stream.")
    responses: bool = Field(False, description="Serves `/v1/responses` itself.")
    developer_role: bool = Field(
        True, description="Knows the `developer` role. If not, it is sent as `system`."
    )
    rejects_overflow: bool = Field(
        True, description="Refuses a prompt that is too long, and does not cut it silently."
    )
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = Field(
        "max_tokens", description="The name under which it reads the client's output cap."
    )


class Tier(Settings):
    name: Name = Field(description="The name used in policies, headers and reports.")
    model: str = Field("", description="The provider's model id, or a LiteLLM `provider/model`.")
    base_url: str | None = Field(
        None, description="An OpenAI-compatible server, called directly. Default: by provider."
    )
    api_key: SecretStr | None = Field(
        None, description="Default: none with `base_url`, else the provider's usual variable."
    )
    headers: dict[str, SecretStr] = Field({}, description="Extra headers for each upstream call.")
    params: dict[str, Any] = Field(
        {}, description="Request fields set on each call, over the client's own."
    )
    litellm: dict[str, Any] = Field(
        {}, description="Extra arguments for LiteLLM, such as `api_base` or `aws_region_name`."
    )
    price: Price | None = Field(None, description="Default: LiteLLM's table; unknown is an error.")
    context_tokens: int | None = Field(
        None, gt=0, description="The context window. Default: LiteLLM's table."
    )
    max_output_tokens: int | None = Field(
        None, gt=0, description="A larger client cap is lowered to this. Default: LiteLLM's table."
    )
    supports: Supports = Field(default_factory=Supports, description="What the tier can take.")
    timeout_s: float = Field(
        600, gt=0, description="The longest wait for a reply, or for the next piece of a stream."
    )
    samples: int = Field(
        1, ge=1, le=16, description="Ask this many times and use the agreement as a signal."
    )
    teach: bool = Field(True, description="Its answers may be used to train cheaper tiers.")
    revision: str = Field(
        "", description="Change this when the weights behind the same model id change."
    )
    student: bool = Field(False, description="An in-process model that `distill` trains per task.")
    protocol: Literal["self_correct", "plan_execute_review", "broadcast"] | None = Field(
        None, description="Answer through several calls to the tiers in `using`."
    )
    using: Several[str] = Field([], description="The model tiers that a protocol calls.")
    max_calls: int = Field(8, ge=1, le=64, description="A protocol's limit of calls per request.")

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an http(s) URL such as http://localhost:11434/v1")
        return parts._replace(path=parts.path.rstrip("/")).geturl()

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.model) + self.student + bool(self.protocol) != 1:
            raise Misfit((), "needs exactly one of `model`, `student: true` and `protocol`")
        if bool(self.protocol) != bool(self.using):
            raise Misfit((), "needs `protocol` and `using` together, or neither")
        for name in () if self.model else _CALL_SETTINGS:
            if getattr(self, name) != Tier.model_fields[name].default:
                raise Misfit((name,), "applies only to a tier with a `model`. Remove it")
        if self.base_url and self.litellm:
            raise Misfit(
                ("litellm",), "is unused, as `base_url` is called directly. Use `litellm.api_base`"
            )
        authorized = self.api_key or "authorization" in map(str.lower, self.headers)
        if authorized and "@" in urlsplit(self.base_url or "").netloc:
            raise Misfit(
                ("base_url",), "has a user, and `api_key` or `headers` has a key. Keep only one"
            )
        if self.supports.responses and self.litellm:
            raise Misfit(("supports", "responses"), "needs a `base_url` in place of `litellm`")
        if self.protocol:
            fewest, most, members = _MEMBERS[self.protocol]
            if not fewest <= len(self.using) <= most:
                raise Misfit(("using",), f"does not suit {self.protocol}. List {members}")
            calls = len(self.using) + 1 if self.protocol == "broadcast" else _FEWEST_CALLS
            if self.max_calls < calls:
                raise Misfit(("max_calls",), f"is too few for this protocol. Allow {calls} or more")
        return self

    @property
    def answered_by(self) -> str:
        """Its model, protocol or student, as tables and reports name it."""
        return self.model or self.protocol or "student"

    @property
    def serves_responses(self) -> bool:
        return self.supports.responses and self.base_url is not None

    def overflows(self, request: Request, *, final: bool) -> bool:
        """A last resort that would say so itself is spared only a prompt that surely overflows."""
        if not self.context_tokens:
            return False
        if final and self.supports.rejects_overflow:
            return request.prompt_tokens * 3 // 4 > self.context_tokens
        room = min(request.max_tokens or _ROOM_TO_ANSWER_TOKENS, _ROOM_TO_ANSWER_TOKENS)
        return request.prompt_tokens_high + (0 if final else room) > self.context_tokens

    def shares_account(self, other: "Tier") -> bool:
        """Whether it can reach what the other has stored at its provider."""
        return (self.base_url, self.api_key) == (other.base_url, other.api_key)

    def output_cap(self, request: Request, *, final: bool) -> int | None:
        """The client's cap, lowered to what this tier can give. It is never raised or dropped."""
        if request.max_tokens is None:
            return None
        cap = min(request.max_tokens, self.max_output_tokens or request.max_tokens)
        # The room is an underestimate, so it may shorten only an answer that can be rejected.
        if self.context_tokens and not final:
            cap = min(cap, max(self.context_tokens - request.prompt_tokens_high, 1))
        return cap

    @cached_property
    def credentials(self) -> tuple[tuple[str, str], ...]:
        """The headers that a direct call carries."""
        key = self.api_key.get_secret_value() if self.api_key is not None else ""
        extra = tuple((name, value.get_secret_value()) for name, value in self.headers.items())
        return (("Authorization", f"Bearer {key}"), *extra) if key else extra

    @cached_property
    def identity(self) -> str:
        """Changes when this tier's answers may change; not with its price or its key."""
        host = urlsplit(self.base_url or self.litellm.get("api_base", "")).hostname
        fields = {"model", "params", "samples", "revision", "student", "protocol", "using"}
        stated = self.model_dump(exclude_defaults=True, include=fields | {"max_calls"})
        return fingerprint((host, stated))
