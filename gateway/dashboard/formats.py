"""How numbers are written on a page."""

from math import floor, log10

from tierwise.gateway.moments import when

MINUS = "\N{MINUS SIGN}"
ABSENT = "\N{EN DASH}"


def money(usd: float) -> str:
    """Cents from a dollar up, and three significant digits below."""
    size = abs(round(usd, 9))
    places = 2 if size >= 1 or not size else 2 - floor(log10(size))
    return f"{MINUS if usd < 0 and size else ''}${size:,.{places}f}"


def percent(share: float, places: int = 0) -> str:
    return _signed(f"{share:.{places}%}")


def score(value: float, places: int = 3) -> str:
    return _signed(f"{value:.{places}f}")


def count(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}" if noun else f"{number:,}"


def duration(ms: float | None) -> str:
    if ms is None:
        return ABSENT
    return f"{ms:.0f}\u00a0ms" if ms < 999.5 else f"{ms / 1000:.1f}\u00a0s"


def moment(time: float, pattern: str = "%Y-%m-%d %H:%M UTC") -> str:
    return when(time, pattern)


def _signed(number: str) -> str:
    """A typographic minus, and none before what rounds to zero."""
    return number.replace("-", MINUS if number.strip("-0.%") else "")
