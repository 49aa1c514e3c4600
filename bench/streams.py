"""Many streams from one thread, at little cost beside the server's."""

import json
import resource
import selectors
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from common import BenchmarkError
from server import SILENCE_LIMIT_SECONDS

WORDS = ["river", "stone", "light", "paper", "green", "house", "cloud", "music"]


@dataclass
class Stream:
    began: float
    first_event: float = 0
    events: int = 0
    head: bytes = b""
    tail: bytes = b""

    def usage(self) -> dict[str, Any]:
        """Of a request that has asked for it."""
        *_, last, _done = (line for line in self.tail.splitlines() if line.startswith(b"data: "))
        usage: dict[str, Any] = json.loads(last[6:])["usage"]
        return usage


def stream_all(
    port: int, path: str, bodies: Iterable[dict[str, Any]], at_once: int, on_end: Callable[[Stream], object]
) -> None:
    """Keeps that many requests open, each on a connection of its own, until all have ended with [DONE]."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    waiting = iter(bodies)
    with selectors.DefaultSelector() as selector:

        def begin_next() -> None:
            if (body := next(waiting, None)) is not None:
                data = json.dumps({**body, "stream": True, "stream_options": {"include_usage": True}}).encode()
                head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
                link = socket.create_connection(("127.0.0.1", port))
                selector.register(link, selectors.EVENT_READ, (link, Stream(time.perf_counter())))
                link.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)

        for _ in range(at_once):
            begin_next()
        while selector.get_map():
            if not (ready := selector.select(SILENCE_LIMIT_SECONDS)):
                raise BenchmarkError("the streams have stalled")
            for key, _ in ready:
                link, stream = key.data
                data = link.recv(1 << 18)
                stream.head = stream.head or data[:400]
                if not data or not stream.head.startswith(b"HTTP/1.1 200"):
                    raise BenchmarkError(f"a stream has failed: {(stream.tail[-400:] or stream.head)!r}")
                stream.events += (stream.tail[-5:] + data).count(b"data: ")
                stream.first_event = stream.first_event or (time.perf_counter() if stream.events else 0)
                stream.tail = (stream.tail + data)[-2000:]
                if b"data: [DONE]" in stream.tail[-40:]:
                    selector.unregister(link)
                    link.close()
                    on_end(stream)
                    begin_next()
