"""The row of compare.py that counts the CPU time of a front end.

NVIDIA Dynamo listens on every interface, so this runs as a program in a network namespace that has only loopback.
"""

import json
import random
import sys
import tempfile
from contextlib import ExitStack

from common import ROOT, BenchmarkError, Comparison, cpu_seconds, environment, output_of, say
from server import MODEL, Server, free_port, model_folder, other_server, page_of
from streams import WORDS, Stream, stream_all

DYNAMO_PACKAGE = "ai-dynamo==1.6.1"
# All that it asks for but aisimulate, which is only on NVIDIA's own index and serves no part that runs here.
DYNAMO_NEEDS = """ai-dynamo-runtime==1.6.1 aiohttp certifi kubernetes msgspec prometheus-client pyzmq redis tqdm
    transformers zstandard"""
STREAMS, REQUESTS, REPLY_TOKENS, WORKERS = 256, 512, 256, 2


def tokens_per_cpu_second(port: int, pid: int) -> float:
    def body() -> dict[str, object]:
        messages = [{"role": "user", "content": " ".join(random.choices(WORDS, k=REPLY_TOKENS))}]
        return {"model": MODEL, "messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True}

    ended: list[Stream] = []
    before = cpu_seconds(pid)
    stream_all(port, "/v1/chat/completions", (body() for _ in range(REQUESTS)), STREAMS, ended.append)
    seconds = cpu_seconds(pid) - before
    tokens: int = sum(stream.usage()["completion_tokens"] for stream in ended)
    events = sum(stream.events for stream in ended)
    if tokens != REQUESTS * REPLY_TOKENS or not 0.95 < tokens / events < 1.05:
        raise BenchmarkError(f"a front end has sent {tokens} tokens in {events} events, and not one in each")
    return tokens / seconds


def start_theirs(stack: ExitStack, port: int) -> int:
    python = environment("ai-dynamo", *DYNAMO_NEEDS.split(), alone=DYNAMO_PACKAGE) / "python"
    env = {"DYN_DISCOVERY_BACKEND": "file", "DYN_EVENT_PLANE": "zmq", "DYN_LOG": "warn", "HF_HUB_OFFLINE": "1"}
    env["DYN_FILE_KV"] = stack.enter_context(tempfile.TemporaryDirectory())
    env |= dict.fromkeys(("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST"), "127.0.0.1")
    workers = f"-m dynamo.mocker --model-name {MODEL} --num-workers {WORKERS} --speedup-ratio 1000000 --model-path"
    stack.enter_context(other_server([python, *workers.split(), model_folder()], lambda: True, env))
    front = f"-m dynamo.frontend --http-host 127.0.0.1 --http-port {port} --router-mode kv"
    return stack.enter_context(
        other_server([python, *front.split()], lambda: MODEL in page_of(port, "/v1/models"), env)
    )


def main() -> None:
    output_of("ip", "link", "set", "lo", "up")
    keys = ("engine=echo", f"replicas={WORKERS}", "placement=process", f"max_batch={STREAMS}", "block_size=64")
    port = free_port()
    with ExitStack() as stack:
        ours = stack.enter_context(Server(ROOT / "configs/aggregated.yaml", *(f"decode.{key}" for key in keys)))
        sides = (ours.port, ours.pid), (port, start_theirs(stack, port))
        turns = [[tokens_per_cpu_second(*side) for side in sides] for _ in range(1 + int(sys.argv[1]))]
    print(json.dumps(turns[1:]))


def compare(rounds: int) -> Comparison:
    environment("ai-dynamo", *DYNAMO_NEEDS.split(), alone=DYNAMO_PACKAGE)
    say("Taking turns with NVIDIA Dynamo's front end")
    alone = "unshare", "--net", "--map-root-user", sys.executable, __file__, str(rounds)
    ours, theirs = map(list, zip(*json.loads(output_of(*alone, env={"HF_HUB_OFFLINE": "1"})), strict=True))
    return Comparison("gateway", f"{STREAMS} streams", "tokens per CPU-second", ours, {DYNAMO_PACKAGE: theirs})


if __name__ == "__main__":
    main()
