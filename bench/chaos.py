#!/usr/bin/env python3
"""Kills, freezes, drains and scales sim workers under load, and accounts for every request (docs/benchmarks.md).

The seed fixes the requests and the order of the faults, but not how the two interleave.
"""

import argparse
import json
import random
import signal
import string
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from common import ROOT, BenchmarkError, say
from server import RefusalError, Server

CLIENTS = 32
PROMPTS = 48
LONGEST_OUTPUT = 120
SLOW_OUTPUT = 1500  # With logprobs, enough to fill the sockets' buffers.
MAX_GROWTH_MIB = 4
SETTLE_SECONDS = 60
CLEAN = {"finished", "cancelled", "refused 429", "refused 503", "failed after max_attempts"}


@dataclass(frozen=True)
class Plan:
    prompt: int
    max_tokens: int
    choices: int
    habit: str  # "reads", "leaves" or "dawdles"


def make_plan(draw: random.Random) -> Plan:
    (habit,) = draw.choices(["reads", "leaves", "dawdles"], [84, 15, 1])
    if habit == "dawdles":
        return Plan(0, SLOW_OUTPUT, 1, habit)
    return Plan(draw.randrange(PROMPTS), draw.randint(1, LONGEST_OUTPUT), draw.choice([1, 1, 1, 3]), habit)


class Traffic:
    """Knows what an undisturbed server answers, and holds every later answer to that."""

    def __init__(self, server: Server, draw: random.Random) -> None:
        self._server = server
        openings = ["".join(draw.choices(string.ascii_letters, k=draw.randint(1, 600))) for _ in range(6)]
        self._prompts = [
            draw.choice(openings) + "".join(draw.choices(string.ascii_letters, k=draw.randint(1, 600)))
            for _ in range(PROMPTS)
        ]
        with ThreadPoolExecutor(8) as clients:
            self._answers = list(clients.map(self._undisturbed, range(PROMPTS)))

    def _body(self, prompt: int, max_tokens: int) -> dict[str, Any]:
        return {"model": "sim", "prompt": self._prompts[prompt], "max_tokens": max_tokens, "temperature": 0}

    def _undisturbed(self, prompt: int) -> str:
        body = self._body(prompt, SLOW_OUTPUT if prompt == 0 else LONGEST_OUTPUT)
        return str(self._server.call("POST", "/v1/completions", body)["choices"][0]["text"])

    def run(self, plan: Plan) -> str:
        """Returns how the request has ended."""
        try:
            return self._follow(plan)
        except RefusalError as refusal:
            time.sleep(0.1)
            return f"refused {refusal.status}" + ("" if refusal.retry_after else " without Retry-After")
        except TimeoutError:
            return "hung"
        except (OSError, BenchmarkError) as error:
            return f"broken: {error}"

    def _follow(self, plan: Plan) -> str:
        body = {**self._body(plan.prompt, plan.max_tokens), "n": plan.choices}
        dawdles = plan.habit == "dawdles"
        if dawdles:
            body["logprobs"] = 1
        expected = self._answers[plan.prompt][: plan.max_tokens]
        texts = [""] * plan.choices
        with closing(self._server.stream("/v1/completions", body, 2048 if dawdles else 0)) as events:
            for count, event in enumerate(events):
                if "error" in event:
                    message = event["error"]["message"]
                    return "failed after max_attempts" if "max_attempts" in message else f"failed: {message}"
                for choice in event["choices"]:
                    texts[choice["index"]] += choice["text"]
                if not all(map(expected.startswith, texts)):
                    return "wrong"
                if plan.habit == "leaves" and count >= plan.max_tokens // 3:
                    return "cancelled"
                if dawdles and count == 0:
                    time.sleep(5)
        return "finished" if texts == [expected] * plan.choices else "cut short"


def cause_faults(server: Server, draw: random.Random, stop: threading.Event) -> Counter[str]:
    done: Counter[str] = Counter()
    while not stop.wait(draw.uniform(0.1, 0.7)):
        fault = draw.choice(["kill", "kill", "freeze", "stall", "terminate", "scale"])
        node = draw.choice(["decode", "decode", "decode", "prefill", "prefill", "router"])
        number = draw.randrange(60)
        if fault == "scale":
            server.call("PATCH", f"/v1/graph/nodes/{node}", {"replicas": 1 + number % 4})
        else:
            pids = [replica["pid"] for replica in server.replicas(node) if replica["state"] != "starting"]
            first = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM}.get(fault, signal.SIGSTOP)
            if not pids or not server.signal(pid := pids[number % len(pids)], first):
                continue
            if fault == "stall":
                time.sleep(0.3)
                server.signal(pid, signal.SIGCONT)
        done[fault] += 1
    return done


def leftovers(server: Server) -> list[dict[str, Any]]:
    """The replicas that still hold a request, a booking or a block, or still drain, once they have had time not to."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        busy = [
            replica
            for replica in server.replicas()
            if replica["active_requests"] or replica["kv"]["used_blocks"] or replica["state"] == "draining"
        ]
        if not busy or time.monotonic() > deadline:
            return busy
        time.sleep(0.1)


def run(requests: int, seed: int) -> dict[str, Any]:
    draw = random.Random(seed)
    plans = [make_plan(draw) for _ in range(requests)]
    endings: Counter[str] = Counter()
    memory: list[float] = []
    stop = threading.Event()
    with Server(ROOT / "bench/chaos.yaml") as server, ThreadPoolExecutor(CLIENTS + 1) as threads:
        traffic = Traffic(server, draw)
        faults = threads.submit(cause_faults, server, random.Random(seed), stop)
        try:
            for count, ending in enumerate(threads.map(traffic.run, plans), 1):
                endings[ending] += 1
                if count % max(requests // 10, 1) == 0:
                    memory.append(round(server.memory_mib("VmRSS"), 1))
                    say(f"{count} requests, {memory[-1]} MiB")
        finally:
            stop.set()
        caused = faults.result()
        left = leftovers(server)
        log = server.log().splitlines()
    return {
        "requests": requests,
        "seed": seed,
        "endings": dict(endings),
        "faults": dict(caused),
        "resumed": sum("resuming a sequence" in line for line in log),
        "left_over": left,
        "crashes": [line for line in log if any(word in line for word in ("assertion", "Sanitizer", "runtime error"))]
        + [line for line in log if " is lost" in line and "signal 9" not in line and "heartbeat" not in line],
        "resident_mib": memory,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--ignore-memory", action="store_true", help="for a run too short for memory to level off")
    options = parser.parse_args()
    try:
        result = run(max(options.requests, 1), options.seed)
    except BenchmarkError as error:
        say(str(error))
        return 1
    print(json.dumps(result, indent=2))
    memory = result["resident_mib"]
    flat = options.ignore_memory or memory[-1] - memory[len(memory) // 2 - 1] <= MAX_GROWTH_MIB
    return 0 if flat and set(result["endings"]) <= CLEAN and not result["left_over"] and not result["crashes"] else 1


if __name__ == "__main__":
    sys.exit(main())
