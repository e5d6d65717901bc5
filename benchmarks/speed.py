"""Tierwise and LiteLLM's proxy side by side, each on one core: `make bench`.

They take turns at each load, so that a machine whose speed wanders treats both alike.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import speed_rig as rig
from benchmarks.speed_traffic import SLOW, bodies
from tests.support.redis import RedisServer

SMALL = bodies(1000)
# Each load's requests and connections.
LOADS = {
    "CPU per 1 KB request, µs": (SMALL, 64),
    "CPU per 100 KB request, µs": (bodies(100_000), 64),
    "CPU per 100-chunk stream, µs": (bodies(1000, stream=True), 64),
    "CPU per reply with 90 KB of logprobs, µs": (bodies(1000, logprobs=True, top_logprobs=5), 64),
    "CPU per 1 KB request that waits 0.2 s, µs": (bodies(1000, user=SLOW), 64),
    "CPU per 1 KB request at one connection, µs": (SMALL, 1),
}


def require_like_for_like(server):
    """Each request must go through the certified plan's judgement, in one upstream call."""
    for name, (requests, _) in LOADS.items():
        for body in requests[:8]:
            headers = server.ask(body).headers
            reason = headers["x-tierwise-reason"]
            assert headers["x-tierwise-plan"] != "rule"
            assert reason == "predicted; small=confident", f"{name}: {reason}"


def load(server, model, requests, connections, seconds):
    result = server.load(asking(model, requests), connections, seconds)
    assert not result.errors, result
    return result


def asking(model, requests):
    return [body | {"model": model} for body in requests]


def one_round(entrants, upstream, seconds):
    """Yields each measure with a figure for each entrant: a server and the model to ask it for."""
    for name, (requests, connections) in LOADS.items():
        yield name, [load(*e, requests, connections, seconds).cpu_us for e in entrants]
    direct_us = upstream.bare_median_us(SMALL, 1)
    times_us = [server.bare_median_us(asking(model, SMALL), seconds) for server, model in entrants]
    yield "Added latency at one connection, median µs", [us - direct_us for us in times_us]
    direct_us = upstream.load(SMALL, 1, 1).median_us
    times_us = [load(*entrant, SMALL, 1, seconds).median_us for entrant in entrants]
    yield "The same, from aiohttp's client", [us - direct_us for us in times_us]


def print_table(rounds_by_measure):
    print("| Measure | Tierwise | LiteLLM, routing | Ratio | Rounds | LiteLLM, one model | Ratio |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for name, rounds in rounds_by_measure.items():
        ours, routed, unrouted = map(median, zip(*rounds, strict=True))
        ratios = sorted(theirs / own for own, theirs, _ in rounds)
        spread = f"{ratios[0]:.0f}\N{EN DASH}{ratios[-1]:.0f}" if len(ratios) > 1 else ""
        cells = [name, f"{ours:,.0f}", f"{routed:,.0f}", f"1/{routed / ours:.1f}", spread]
        print(f"| {' | '.join(cells)} | {unrouted:,.0f} | 1/{unrouted / ours:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2, help="the length of each load")
    parser.add_argument("--rounds", type=int, default=5, help="loads per figure")
    options = parser.parse_args()
    core, figures = rig.split_cores(), defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as name,
        RedisServer(name) as redis,
        rig.upstream(folder := Path(name)) as upstream,
    ):
        config = rig.certified_config(folder, upstream.url, redis.url)
        # This one comes first so that the next start, like ours, finds its files in the page cache.
        with (
            rig.litellm(folder, upstream.url, core) as unrouted,
            rig.litellm(folder, upstream.url, core) as routed,
            rig.tierwise(config, core) as ours,
        ):
            require_like_for_like(ours)
            entrants = [(ours, "auto"), (routed, "auto"), (unrouted, "small")]
            for entrant in entrants:  # to warm up
                load(*entrant, SMALL, 64, options.seconds)
            for number in range(1, options.rounds + 1):
                print(f"Round {number} of {options.rounds}", file=sys.stderr)
                for measure, taken in one_round(entrants, upstream, options.seconds):
                    figures[measure].append(taken)
            figures["Memory after the load, MB"] = [[s.memory_mb() for s, _ in entrants]]
            figures["Launch to first answer, ms"] = [[s.start_s * 1000 for s, _ in entrants]]
            slow = ours.load(bodies(1000, stream=True, user=SLOW), 2000, 15)
    print_table(figures)
    print(
        f"\n2,000 slow streams at once: {slow.requests:,} finished, {slow.errors} errors, "
        f"at most {slow.peak_mb:.0f} MB."
    )


if __name__ == "__main__":
    main()
