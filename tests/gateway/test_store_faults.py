"""The gateway with its store stopped, frozen, full, emptied or absent, and its disk unusable."""

import asyncio
import stat
import time
from contextlib import closing

import psutil
import pytest

from tests.support.history import certify
from tests.support.module_gateway import FROM_SMALL
from tests.support.scraping import scrape
from tests.support.serving import cli, eventually, gateway_process, gateway_thread, write_config
from tests.support.upstream import Reply
from tierwise.gateway.config.loading import load_config
from tierwise.gateway.server import runtime
from tierwise.gateway.store.journal import MOST_BYTES_IN_MEMORY, Journal
from tierwise.gateway.store.logs import FAILURES, TRACES, new_key
from tierwise.gateway.store.opening import open_spool
from tierwise.gateway.store.plans import raise_drift_alarm
from tierwise.gateway.store.redis import RedisStore
from tierwise.gateway.store.spool import Batch, Spool


def ask(gateway, count, content="Hello"):
    responses = [gateway.post(content).raise_for_status() for _ in range(count)]
    return [response.headers["x-tierwise-trace"] for response in responses]


def stored(gateway):
    return [trace.id for trace in gateway.records(TRACES)]


def test_every_trace_reaches_redis_once_and_in_order_after_each_outage(start_gateway, redis_server):
    def persist_and_stop():
        redis_server.command("SAVE")
        redis_server.stop()

    def limit_memory(size):
        return lambda: redis_server.command("CONFIG", "SET", "maxmemory", size)

    gateway, sent = start_gateway(store=redis_server.url), []
    for fail, mend in [
        (redis_server.freeze, redis_server.thaw),
        (persist_and_stop, redis_server.start),
        (limit_memory(1), limit_memory(0)),
    ]:
        fail()
        sent += ask(gateway, 10)
        eventually(lambda: scrape(gateway)("spool_records") == 10)
        mend()
        eventually(lambda: not scrape(gateway)("spool_records"))
        assert stored(gateway) == sent
    assert scrape(gateway)("records_dropped_total") == 0


def test_starts_serves_and_stops_while_redis_never_answers(upstream, tmp_path, redis_server):
    path = write_config(tmp_path, {"tiers": upstream.tiers(), "store": redis_server.url})
    redis_server.freeze()
    with gateway_thread(path) as gateway:
        sent = ask(gateway, 5)
        assert gateway.http.get("/healthz").json()["store"] == "unreachable"
        assert scrape(gateway)("store_up") == 0
    redis_server.thaw()
    with gateway_thread(path) as gateway:
        eventually(lambda: stored(gateway) == sent)


def test_what_passes_the_spools_bound_is_counted_and_logged(start_gateway, redis_server, caplog):
    redis_server.stop()
    gateway, sent = start_gateway(store=redis_server.url, limits={"spool_mb": 0.005}), []
    for _ in range(4):
        sent += ask(gateway, 5)
        eventually(lambda: not scrape(gateway)("journal_bytes"))
    metric = scrape(gateway)
    kept, dropped = metric("spool_records"), metric("records_dropped_total", reason="spool_full")
    assert 0 < metric("spool_bytes") <= 0.005 * 2**20
    assert (kept + dropped, dropped > 0) == (20, True)
    assert "records that could not be stored (spool_full)" in caplog.text
    redis_server.start()
    eventually(lambda: len(set(stored(gateway)) & set(sent)) == kept)


@pytest.fixture
def expire_text(monkeypatch):
    """Has a running gateway keep text for no time, from now on."""

    def edit(gateway):
        write_config(
            gateway.config_path.parent, f"{gateway.config_path.read_text()}keep_text_days: 0.000001"
        )

    monkeypatch.setattr(runtime, "_EXPIRE_EVERY_S", 0.1)
    return edit


def test_spooled_text_is_private_and_expires(
    start_gateway, upstream, redis_server, tmp_path, expire_text
):
    def on_disk():
        return b"".join(path.read_bytes() for path in tmp_path.glob(".tierwise/*.sqlite*"))

    redis_server.stop()
    upstream.script["small-model"] = Reply("")
    gateway = start_gateway(store=redis_server.url)
    sent = ask(gateway, 1, "private words")
    eventually(lambda: b"private words" in on_disk())
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(".tierwise/*")} == {0o600}
    expire_text(gateway)
    eventually(lambda: b"private words" not in on_disk())
    redis_server.start()
    eventually(lambda: stored(gateway) == sent)
    assert gateway.records(FAILURES) == []


def test_deleting_reaches_what_a_stopped_gateway_left_in_its_spool(
    upstream, redis_server, tmp_path
):
    redis_server.stop()
    upstream.script["small-model"] = Reply("")
    config = {"tiers": upstream.tiers(), "tasks": FROM_SMALL, "store": redis_server.url}
    with gateway_thread(path := write_config(tmp_path, config)) as gateway:
        private, other = ask(gateway, 1, "private words") + ask(gateway, 1)
    redis_server.start()
    redis_server.command("CONFIG", "SET", "maxmemory", 1)
    refused = cli("traces", "delete", private, "--config", path)
    assert refused.returncode != 0
    assert "of the spool's records" in refused.stderr
    redis_server.command("CONFIG", "SET", "maxmemory", 0)
    cli("traces", "delete", private, "--config", path).check_returncode()
    assert stored(gateway) == [row.id for row in gateway.records(FAILURES)] == [other]
    assert not any(b"private words" in file.read_bytes() for file in tmp_path.glob(".tierwise/*"))


def test_deleting_says_so_if_it_must_pass_over_an_outsize_batch(upstream, redis_server, tmp_path):
    redis_server.command("CONFIG", "SET", "proto-max-bulk-len", "1mb")
    path = write_config(tmp_path, {"tiers": upstream.tiers(), "store": redis_server.url})
    records = [(new_key(time.time()), data) for data in (b"x" * 2**21, b"{}")]
    with closing(open_spool(load_config(path))) as spool:
        spool.write([Batch(FAILURES.name, time.time(), [record]) for record in records], 2**30)
    done = cli("traces", "delete", "--all", "--config", path)
    assert "1 from failures" in done.stdout
    assert done.returncode != 0
    assert "take 1 of the spool's records" in done.stderr


def test_stored_text_expires_and_its_trace_stays(start_gateway, upstream, expire_text):
    upstream.script["small-model"] = Reply("")
    gateway = start_gateway()
    gateway.failure(gateway.post())
    expire_text(gateway)
    eventually(lambda: not gateway.records(FAILURES))
    assert len(stored(gateway)) == 1


def test_without_a_usable_disk_records_wait_in_memory(
    start_gateway, redis_server, tmp_path, caplog
):
    (tmp_path / ".tierwise").write_text("not a folder")
    redis_server.stop()
    gateway = start_gateway(store=redis_server.url)
    sent = ask(gateway, 5)
    eventually(lambda: "in memory instead of the spool" in caplog.text)
    redis_server.start()
    sent += ask(gateway, 5)
    eventually(lambda: stored(gateway) == sent)


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="limits a running process")
def test_a_full_disk_under_sqlite_stops_no_request_and_loses_no_trace(upstream, tmp_path):
    with gateway_process(write_config(tmp_path, {"tiers": upstream.tiers()})) as gateway:
        process = psutil.Process(gateway.process.pid)
        usual = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (0, usual[1]))
        sent = ask(gateway, 5)
        eventually(lambda: not scrape(gateway)("store_up"))
        sent += ask(gateway, 5)
        process.rlimit(psutil.RLIMIT_FSIZE, usual)
        eventually(lambda: stored(gateway) == sent)


def test_a_record_too_large_for_redis_holds_up_no_other(
    start_gateway, upstream, redis_server, monkeypatch
):
    monkeypatch.setattr("tierwise.gateway.store.journal._RETRY_OUTSIZE_S", 1)
    redis_server.command("CONFIG", "SET", "proto-max-bulk-len", "1mb")
    upstream.script["small-model"] = Reply("")
    gateway = start_gateway(store=redis_server.url)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2**21}}
    sent = ask(gateway, 1, [image])
    eventually(lambda: scrape(gateway)("spool_records"))
    sent += ask(gateway, 3)
    eventually(lambda: stored(gateway) == sent and len(gateway.records(FAILURES)) == 3)
    redis_server.command("CONFIG", "SET", "proto-max-bulk-len", "512mb")
    eventually(lambda: len(gateway.records(FAILURES)) == 4)


@pytest.mark.parametrize(("flooded", "other"), [(FAILURES, TRACES), (TRACES, FAILURES)])
def test_memory_is_bounded_for_text_and_for_traces_apart(
    tmp_path, redis_server, caplog, flooded, other
):
    async def fill(journal):
        for key in range(100):
            journal.add(flooded, str(key), "x" * 2**20)
        journal.add(other, "key", "x")
        assert journal.bytes_in_memory < MOST_BYTES_IN_MEMORY + 2**21
        await journal.close()

    redis_server.stop()
    with closing(RedisStore(redis_server.url)) as store:
        asyncio.run(fill(journal := Journal(lambda: store, Spool(tmp_path / "spool"), lambda: 0)))
    assert journal.dropped == {"memory_full": 36, "shutdown": 65}
    assert "Dropped 65 records" in caplog.text


def test_plans_outlast_redis_and_a_lapsed_task_never_regains_its_rule(
    upstream, tmp_path, redis_server
):
    tasks = {name: {"start": "small"} for name in ("default", "drifted", "ruled")}
    config = {"tiers": upstream.tiers(), "tasks": tasks, "store": redis_server.url}
    path = write_config(tmp_path, config)

    def standing(gateway):
        headers = [gateway.post(model=f"auto/{task}").headers for task in tasks]
        return headers[0]["x-tierwise-plan"], *(each["x-tierwise-tier"] for each in headers[1:])

    with closing(RedisStore(redis_server.url)) as store:
        plan = certify(store, load_config(path).config, "default", time.time()).id
        raise_drift_alarm(store, "drifted", "old", time.time())
    with gateway_thread(path) as gateway:
        assert standing(gateway) == (plan, "large", "small")
    redis_server.stop()
    with gateway_thread(path) as gateway:
        assert standing(gateway) == (plan, "large", "small")
        redis_server.start()  # with nothing in it
        eventually(lambda: standing(gateway)[0] != plan)
        assert standing(gateway)[1:] == ("large", "small")
        assert gateway.post().headers["x-tierwise-tier"] == "large"


def test_an_audited_gateway_that_knows_no_plans_uses_the_top_tier_until_redis_answers(
    start_gateway, redis_server
):
    redis_server.stop()
    gateway = start_gateway(store=redis_server.url, audit={})
    assert gateway.post().headers["x-tierwise-tier"] == "large"
    redis_server.start()
    eventually(lambda: gateway.post().headers["x-tierwise-tier"] == "small")
