"""Our side of a comparison: one worker with every core."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from common import ROOT, BenchmarkError, Work
from server import MODEL, PROMPT_TOKENS, Server

KV_CACHE_MIB = 128


class SingleWorker(Server):
    def __init__(self, threads: int, *settings: str) -> None:
        sizes = f"decode.threads={threads}", f"decode.kv_cache={KV_CACHE_MIB}MiB"
        super().__init__(ROOT / "configs/aggregated.yaml", *sizes, "decode.speculate=false", *settings)

    def rate(self, work: Work) -> float:
        """Tokens per second, after a short request that warms up."""
        prompt, generated = (1, work.tokens) if work.generates else (work.tokens, 1)
        self._complete(min(prompt, 128), 1)
        return work.streams * work.tokens / self._complete(prompt, generated, work.streams)

    def fill_kv_pool(self) -> None:
        """Sends fresh prompts, four at a time, until the pool has no room for another's blocks."""
        with ThreadPoolExecutor(4) as clients:
            for _ in range(100):
                kv = self.replicas("decode")[0]["kv"]
                if kv["used_blocks"] + kv["cached_blocks"] >= 0.99 * kv["total_blocks"]:
                    return
                list(clients.map(lambda _: self._complete(1024, 1), range(4)))
        raise BenchmarkError("the KV pool never filled")

    def _complete(self, prompt_tokens: int, generated: int, streams: int = 1) -> float:
        """Returns the seconds taken. The prompt is random, so the prefix cache holds none of it."""
        prompt = [random.choices(PROMPT_TOKENS, k=prompt_tokens) for _ in range(streams)]
        request = {"model": MODEL, "prompt": prompt, "max_tokens": generated, "temperature": 0, "ignore_eos": True}
        started = time.perf_counter()
        usage = self.call("POST", "/v1/completions", request)["usage"]
        seconds = time.perf_counter() - started
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        if (usage["prompt_tokens"], usage["completion_tokens"], cached) != (
            streams * prompt_tokens,
            streams * generated,
            0,
        ):
            raise BenchmarkError(f"the server did other work than was asked: {usage}")
        return seconds
