"""The parts of the benchmarks on which a wrong figure would go unnoticed."""

import random
import shutil
import sys
from dataclasses import asdict

import pytest
from redis import Redis as RedisClient

from benchmarks import report
from benchmarks.cloud import Relay
from benchmarks.lab import Sizes
from benchmarks.measures import Measure, median
from harness import Redis


def results_of(workload, unit, **rounds):
    row = {name: asdict(median([Measure(value, unit) for value in values])) for name, values in rounds.items()}
    return {"sizes": asdict(Sizes()), "measures": {f"cloud/{workload}": row}}


def cells(table):
    return [[cell.strip() for cell in line.split("|")[2:-1]] for line in table.splitlines()[2:]]


def test_a_target_compares_our_median_with_the_best_peer():
    results = results_of("rows", "runs/s", celerybus=[900, 1100, 5000], dramatiq=[500], pgqueuer=[1000], medusa=[800])

    assert cells(report.targets(results, "cloud")) == [
        ["1,100 runs/s", "PgQueuer: 1,000", "1.10", "at least 1.2", "**no**"],
        ["1,100 runs/s", "Medusa: 800", "1.38", "at least 1", "yes"],
    ]
    assert cells(report.every_round(results))[0] == ["cloud", "celerybus", "1,100", "900 / 1,100 / 5,000"]


def test_a_latency_loses_to_the_quickest_peer_though_its_target_is_met():
    results = results_of("idle", "ms", celerybus=[6.0], pgqueuer=[8.0], medusa=[3.0])

    assert cells(report.losses(results)) == [["cloud", "6.0 ms", "Medusa: 3.0", "2.00"]]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the relay needs Linux and a compiler")
def test_the_relay_keeps_what_a_client_is_not_reading_and_serves_others_meanwhile():
    more_than_sockets_hold = random.Random(1).randbytes(20_000_000)
    with Redis() as redis, Relay(redis) as relay, RedisClient.from_url(relay.url) as client:
        client.set("large", more_than_sockets_hold)
        stalled = client.connection_pool.get_connection()
        stalled.send_command("GET", "large")

        assert client.get("large") == more_than_sockets_hold
        assert stalled.read_response() == more_than_sockets_hold
