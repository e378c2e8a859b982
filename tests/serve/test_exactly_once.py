"""Two servers on one store, killed at seeded random moments while they receive signals and fire timers and ticks."""

import asyncio
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import httpx2
import pytest

from engine.execution.stored_run import StoredRun
from engine.ledger.store import RunStore
from support.machines import write_test_file
from support.polling import wait_until
from support.serving import ServerProcess

KILL_COUNT = 6
CLIENT_COUNT = 4
TOOL = '''
import asyncio
from pathlib import Path

async def record(entry: str) -> str:
    """Append `entry` to a file, slowly enough to be killed before or after."""
    await asyncio.sleep(0.02)
    with Path("effects.log").open("a") as log:
        log.write(f"{entry}\\n")
    await asyncio.sleep(0.02)
    return entry
'''
ORDER = """
    steps:
      - wait: 100ms
      - {call: ./effects.py:record, with: {entry: "{{ run.id }} timer"}}
      - for_each: range(2)
        do:
          - {id: parcel, wait: {signal: parcel}, returns: {name: string}}
          - {call: ./effects.py:record, with: {entry: "{{ run.id }} parcel {{ item }} {{ steps.parcel.name }}"}}
      - {id: race, wait: {signal: paid}, timeout: 300ms, on_error: continue}
      - id: late
        if: steps.race != 'receipt'
        wait: {signal: paid}
      - {call: ./effects.py:record, with: {entry: "{{ run.id }} paid"}}
      - {id: surplus, wait: {signal: parcel}, timeout: 100ms, on_error: continue}
      - compute: {race: "{{ steps.race }}", late: "{{ steps.late }}", surplus: "{{ steps.surplus }}"}
"""
TICKER = """
    schedule: {cron: "* * * * * *"}
    steps: [{call: ./effects.py:record, with: {entry: "{{ run.id }}"}}]
"""


def read_effects():
    return Path("effects.log").read_text().splitlines()


class ServerPair:
    """Two servers, and a client that repeats each request on either until it succeeds."""

    def __init__(self, exit_stack):
        self._exit_stack = exit_stack
        self.servers = [self._start_server() for _ in range(2)]

    def kill_and_restart(self, index):
        self.servers[index].stop(kill=True)
        self.servers[index] = self._start_server()

    def send_request(self, generator, request):
        def try_request():
            with suppress(httpx2.TransportError):
                return request(generator.choice(self.servers))

        response = wait_until(try_request)
        assert response.is_success, response.text
        return response.json()

    def resolve_doubts(self):
        """Reply as an operator would: repeat an interrupted call only if it left no effect."""
        with suppress(httpx2.TransportError):
            server = random.choice(self.servers)
            for summary in server.http.get("/runs?status=paused").json():
                run = server.get_run(summary["run_id"])
                for request in run["requests"] if run["status"] == "paused" else ():
                    if request["kind"] == "doubt":
                        entry = request["arguments"]["entry"]
                        reply = ("answer", entry) if entry in read_effects() else ("approve",)
                        server.post_reply(run["run_id"], request["id"], *reply)

    def _start_server(self):
        return self._exit_stack.enter_context(ServerProcess("serve", "."))


def execute_order(pair, generator, key, timing):
    """Start a run and send its signals, each twice. `timing` is when `paid` is sent, relative to its deadline."""
    run_id = pair.send_request(generator, lambda server: server.post_run("order", key=key))["run_id"]

    def send_signal(name, payload):
        for _ in range(2):
            pair.send_request(generator, lambda server: server.post_signal(run_id, name, payload, key=payload))

    def get_run():
        return pair.send_request(generator, lambda server: server.http.get(f"/runs/{run_id}"))

    def wait_for_step(*steps):
        return wait_until(lambda: [request for request in get_run()["requests"] if request["step"] in steps])[0]

    if timing == "early":
        send_signal("paid", "receipt")
    send_signal("parcel", "A")
    send_signal("parcel", "B")
    if timing != "early":
        request = wait_for_step("late") if timing == "late" else wait_for_step("race", "late")
        time.sleep(max(0, (request["deadline"] or 0) - time.time() + generator.uniform(-0.02, 0.01)))
        send_signal("paid", "receipt")
    wait_until(lambda: get_run()["status"] in ("done", "failed"))
    return run_id, timing


@pytest.mark.parametrize("seed", [1])
def test_every_timer_signal_and_tick_takes_effect_exactly_once(seed):
    write_test_file(TOOL, "effects.py")
    write_test_file(ORDER, "order.yaml")
    write_test_file(TICKER, "ticker.yaml")
    Path("effects.log").touch()
    store = RunStore(Path(".engine").resolve())

    with ExitStack() as exit_stack, ThreadPoolExecutor(CLIENT_COUNT + 1) as pool:
        pair = ServerPair(exit_stack)

        def kill_servers(generator):
            for _ in range(KILL_COUNT):
                time.sleep(generator.uniform(0.1, 0.8))
                pair.kill_and_restart(generator.randrange(2))

        def execute_orders(client_index):
            generator = random.Random(f"{seed}-{client_index}")
            orders = []
            while len(orders) < 3 or not killer.done():
                timing = ("early", "racing", "late")[(client_index + len(orders)) % 3]
                orders.append(execute_order(pair, generator, f"{client_index}-{len(orders)}", timing))
            return orders

        killer = pool.submit(kill_servers, random.Random(seed))
        clients = [pool.submit(execute_orders, index) for index in range(CLIENT_COUNT)]
        wait_until(lambda: pair.resolve_doubts() or all(client.done() for client in clients), timeout=600)
        killer.result()
        timings = dict(order for client in clients for order in client.result())
        last_kill_time = time.time()
        wait_until(lambda: pair.resolve_doubts() or store.list_runs("done", ["ticker"])[0].started > last_kill_time)

    *tick_runs, last_tick_run = reversed(store.list_runs(machines=["ticker"]))
    assert {run.status for run in tick_runs} == {"done"}
    assert all(earlier.updated <= later.started for earlier, later in pairwise([*tick_runs, last_tick_run]))
    expected_effects = [run.run_id for run in tick_runs]
    for run_id, timing in timings.items():
        expected_effects += [f"{run_id} {name}" for name in ("timer", "parcel 0 A", "parcel 1 B", "paid")]
        run = StoredRun(run_id)
        output = run.history.end_record.output
        receivers = [step for step, payload in output.items() if payload == "receipt"]
        assert receivers in {"early": [["race"]], "late": [["late"]], "racing": [["race"], ["late"]]}[timing]
        assert output["surplus"]["error"]["kind"] == "timeout"
        assert asyncio.run(run.replay()).output == output
    assert {run.run_id for run in store.list_runs(machines=["order"])} == timings.keys()
    assert Counter(entry for entry in read_effects() if entry != last_tick_run.run_id) == Counter(expected_effects)
