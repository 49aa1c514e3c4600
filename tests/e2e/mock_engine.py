"""Stands in for a vLLM, SGLang, TensorRT-LLM or plain OpenAI server, so that a test can see what it is sent and
make it fail. It runs on a thread of the test, or as a program:

python tests/e2e/mock_engine.py KIND PORT [WORD...]
"""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VERSIONS = {"vllm": "0.36.0", "sglang": "1.0.1", "trtllm": "1.2.0"}
CONTEXT = 4096


def continuation(prompt, count):
    """Each step follows from all that is before it, so a resumed reply is right only if its prompt is."""
    so_far = list(prompt)
    for _ in range(count):
        draw = zlib.crc32(repr(so_far).encode())
        step = "abcdé語 "[draw % 7] if isinstance(prompt, str) else 1000 + draw % 4000
        so_far.append(step)
        yield step


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.mock.connections.add(self.connection)

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def respond(self):
        self.content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.mock.respond(self)

    do_GET = do_POST = do_DELETE = respond

    def reply(self, body, status=200):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data))

    def stream(self, events):
        self.wfile.write(b"HTTP/1.1 200 -\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        for event in events:
            data = event if isinstance(event, bytes) else b"data: %s\n\n" % json.dumps(event).encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")


class MockServer:
    """Keeps its port while it is down. `answers` holds the reply to each GET, and clearing `awake` stalls them all."""

    def __init__(self, port=0):
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", port))
        self.port = self.reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.server, self.connections, self.answers, self.key = None, set(), {}, None
        self.awake = threading.Event()
        self.awake.set()

    def start(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), Exchange)
        self.server.socket.listen(512)
        self.server.mock = self
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def kill(self):
        if self.server:
            self.server.shutdown()
            self.server.server_close()
            self.server = None
        self.cut()

    def cut(self):
        for each in list(self.connections):
            self.connections.discard(each)
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.awake.set()
        self.reservation.close()

    def respond(self, exchange):
        self.awake.wait()
        if self.key and exchange.headers["Authorization"] != f"Bearer {self.key}":
            exchange.reply({"error": "Unauthorized"}, 401)
        elif exchange.command == "GET" and exchange.path in self.answers:
            exchange.reply(self.answers[exchange.path])
        else:
            self.work(exchange)


class MockEngine(MockServer):
    """`requests` holds the path and body of each POST. `before_token(index)` may wait, or return bytes to send."""

    def __init__(self, kind, port=0, model=MODEL, version=None, **sglang_flags):
        super().__init__(port)
        self.kind, self.requests, self.streams, self.refusal = kind, [], 0, None
        self.before_token = lambda _index: None
        self.lock = threading.Lock()
        version = {"version": version or VERSIONS.get(kind)}
        self.answers = {"/health": b"", "/v1/models": {"data": [{"id": model, "max_model_len": CONTEXT}]}}
        if kind == "sglang":
            flags = {"model_path": model, "max_total_num_tokens": 1 << 16, "disaggregation_mode": "null"}
            self.answers |= {"/server_info": version | flags | sglang_flags, "/health_generate": b""}
        elif kind != "openai":
            self.answers["/version"] = version

    def bodies(self):
        """Of the requests for tokens, less the trials."""
        trials = ("Hello there", [19556, 665], [{"role": "user", "content": "Hello"}])
        asked = [body for path, body in self.requests if path != "/abort_request"]
        return [body for body in asked if not any(body.get(k) in trials for k in ("prompt", "input_ids", "messages"))]

    def work(self, exchange):
        if exchange.command != "POST":
            return exchange.reply({"detail": "Not Found"}, 404)
        body = json.loads(exchange.content)
        self.requests.append((exchange.path, body))
        if exchange.path == "/abort_request":
            return exchange.reply(b"")
        if self.refusal and body in self.bodies():
            return exchange.reply({"error": {"message": self.refusal[1]}}, self.refusal[0])
        if not body["stream"]:
            return exchange.reply(self.prefill(body))
        with self.lock:
            self.streams += 1
        try:
            return exchange.stream(self.generate(body) if exchange.path == "/generate" else self.complete(body))
        finally:
            with self.lock:
                self.streams -= 1

    def prefill(self, body):
        usage = {"prompt_tokens": len(body.get("prompt", ""))}
        if self.kind == "vllm":
            return {"usage": usage, "kv_transfer_params": {"do_remote_prefill": True, "remote_port": self.port}}
        params = {"request_type": "context_only", "ctx_request_id": self.port, "first_gen_tokens": [7]}
        return {"usage": usage, "choices": [{"finish_reason": "length", "disaggregated_params": params}]}

    def steps(self, prompt, count):
        for index, step in enumerate(continuation(prompt, count)):
            yield self.before_token(index) or step

    def generate(self, body):
        prompt, output = body["input_ids"], []
        count = body["sampling_params"]["max_new_tokens"] or CONTEXT - len(prompt)
        for step in self.steps(prompt, count):
            output.append(step)
            meta = {"prompt_tokens": len(prompt), "completion_tokens": len(output), "cached_tokens": 0}
            meta["finish_reason"] = {"type": "length"} if len(output) == count else None
            yield step if isinstance(step, bytes) else {"output_ids": output, "meta_info": meta}

    def complete(self, body):
        prompt = body.get("prompt") or json.dumps(body["messages"])
        count = body.get("max_tokens", 64)
        for index, step in enumerate(self.steps(prompt, count)):
            choice = {"finish_reason": "length" if index == count - 1 else None}
            if "messages" in body:
                choice["delta"] = {"content": step}
            else:
                choice |= {"text": step} if isinstance(prompt, str) else {"text": "", "token_ids": [step]}
            yield step if isinstance(step, bytes) else {"choices": [choice]}
        yield {"choices": [], "usage": {"prompt_tokens": len(prompt), "completion_tokens": count}}


if __name__ == "__main__":
    print("launched with", json.dumps({"words": sys.argv[3:], "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}))
    engine = MockEngine(sys.argv[1], int(sys.argv[2]))
    engine.before_token = lambda _index: time.sleep(0.005)
    engine.start()
    threading.Event().wait()
