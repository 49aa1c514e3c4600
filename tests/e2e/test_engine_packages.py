"""The request classes and event publishers of vLLM's and SGLang's released wheels check what we send and read."""

import atexit
import functools
import json
import threading
from contextlib import ExitStack, contextmanager

import pytest
from engine_packages import Sglang, Vllm
from graphs import nodes, write_graph
from harness import MODEL, PATIENCE_S, Server, eventually, user
from mock_engine import MockEngine, MockServer
from pictures import RED_CIRCLE, image, saved, shape, text

pytestmark = pytest.mark.filterwarnings("ignore:.* is deprecated:DeprecationWarning")

RELEASES = {"vllm-0.36.0": Vllm, "sglang-1.0.1": Sglang, "sglang-0.5.6": Sglang}
SGLANG_FLAGS = {"enable_priority_scheduling": True, "enable_deterministic_inference": True}
BLOCK = 16
PROMPT = list(range(100, 100 + 6 * BLOCK + 1))
PICTURES = user([image(RED_CIRCLE), text("Which is red?"), image(saved(shape("rectangle", "blue")))])
NUMBERS = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 40,
    "min_p": 0.05,
    "frequency_penalty": 0.3,
    "presence_penalty": -0.4,
    "repetition_penalty": 1.1,
}
FIELDS = {
    **NUMBERS,
    "max_tokens": 5,
    "min_tokens": 2,
    "seed": 2**63 - 1,
    "logit_bias": {"17": -2.5},
    "stop_token_ids": [31],
    "cache_salt": "tenant",
    "nvext": {"agent_hints": {"priority": 3}},
}


@functools.cache
def load(release):
    return RELEASES[release](release.partition("-")[2])


@pytest.fixture(scope="module", params=RELEASES)
def package(request, real_model):
    return load(request.param)


def mock_of(package, **flags):
    return MockEngine(package.kind, version=package.version, **SGLANG_FLAGS, **flags)


def node(*engines, kind="decode", **keys):
    return {"kind": kind, "engine": engines[0].kind, "urls": [engine.url for engine in engines], **keys}


@pytest.fixture(scope="module")
def fronted(package, tmp_path_factory):
    with mock_of(package) as engine:
        graph = write_graph(tmp_path_factory.mktemp("graph") / "graph.yaml", decode=node(engine))
        with Server(graph, "--model", MODEL) as server:
            yield server, engine


def ask(server, **body):
    status, reply = server.request("/v1/chat/completions" if "messages" in body else "/v1/completions", body)
    assert status == 200, reply
    return json.loads(reply)


def last_request(engine):
    return [each for each in engine.requests if each[0] != "/abort_request"][-1]


@pytest.fixture
def read(package, fronted):
    """Asks the gateway, and returns what the engine makes of the request that it then gets."""

    def read(**body):
        ask(fronted[0], **body)
        return package.read(*last_request(fronted[1]))

    return read


@pytest.mark.parametrize("subject", [{"prompt": PROMPT}, {"messages": PICTURES}], ids=["tokens", "images"])
def test_every_field_reaches_the_sampling_parameters(package, read, subject):
    request, sampling = read(**subject, **FIELDS)
    assert {name: getattr(sampling, name) for name in NUMBERS} == NUMBERS
    assert {int(token): bias for token, bias in sampling.logit_bias.items()} == {17: -2.5}
    assert 31 in sampling.stop_token_ids
    assert not sampling.ignore_eos
    assert request.stream
    if package.kind == "vllm":
        assert (sampling.max_tokens, sampling.min_tokens, request.priority) == (5, 2, -3)
        assert sampling.seed >= 0
        assert request.stream_options.include_usage
    else:
        assert (sampling.max_new_tokens, sampling.min_new_tokens, request.priority) == (5, 2, 3)
        assert sampling.sampling_seed >= 0
    assert request.extra_key if package.version == "0.5.6" else request.cache_salt


def test_a_prompt_goes_as_token_ids(package, read):
    request, sampling = read(prompt=PROMPT, max_tokens=2, logprobs=3, temperature=0, ignore_eos=True)
    assert sampling.ignore_eos
    if package.kind == "vllm":
        assert (request.prompt, request.return_token_ids, sampling.logprobs) == (PROMPT, True, 3)
        assert sampling.temperature == 0
    else:
        assert (request.input_ids, request.return_logprob, request.top_logprobs_num) == (PROMPT, True, 3)
        assert sampling.top_k == 1


def test_a_chat_with_images_goes_as_messages(read):
    variables = {"enable_thinking": False}
    messages = [{"role": "system", "content": "Be brief."}, *PICTURES]
    fields = {"logprobs": True, "top_logprobs": 2, "skip_special_tokens": False, "chat_template_kwargs": variables}
    request, sampling = read(messages=messages, **fields)
    sent = request.model_dump(mode="json", exclude_unset=True, warnings=False)
    assert sent["messages"] == messages
    assert (request.logprobs, request.top_logprobs, sampling.skip_special_tokens) == (True, 2, False)
    assert variables.items() <= request.chat_template_kwargs.items()


def test_the_trial_at_the_start_is_a_valid_request(package, fronted):
    assert package.read(*fronted[1].requests[0])[0].stream


@pytest.mark.parametrize("subject", [{"prompt": PROMPT}, {"messages": PICTURES}], ids=["tokens", "images"])
@pytest.mark.parametrize("fault", [{"priorty": 1}, {"priority": "high"}], ids=["unknown", "mistyped"])
def test_the_packages_notice_a_wrong_field(package, fronted, subject, fault):
    ask(fronted[0], max_tokens=1, **subject)
    path, body = last_request(fronted[1])
    package.read(path, body)
    with pytest.raises(Exception, match=r"priorty|priority|high"):
        package.read(path, body | fault)


@pytest.mark.parametrize("package", ["sglang-1.0.1", "sglang-0.5.6"], indirect=True)
def test_sglang_is_told_which_request_to_abort(package, fronted):
    server, engine = fronted
    earlier, may_go_on = len(engine.requests), threading.Event()
    engine.before_token = lambda index: None if index < 2 or may_go_on.wait(PATIENCE_S) else b"never aborted"
    try:
        with server.complete(PROMPT, max_tokens=9, stream=True) as stream:
            next(stream)
        rid = package.read(*last_request(engine))[0].rid

        def aborted():
            return [package.read_abort(body).rid for path, body in engine.requests[earlier:] if "abort" in path]

        eventually(lambda: rid in aborted(), "the request is aborted")
    finally:
        may_go_on.set()


def test_the_handshake_between_prefill_and_decode(package, tmp_path):
    with (
        mock_of(package, disaggregation_mode="prefill", disaggregation_bootstrap_port=7001) as prefill,
        mock_of(package, disaggregation_mode="decode") as decode,
    ):
        edges = ["gateway -> router -> prefill -> decode"]
        graph = write_graph(tmp_path / "graph.yaml", edges, prefill=node(prefill, kind="prefill"), decode=node(decode))
        with Server(graph, "--model", MODEL) as server:
            for count, subject in enumerate([{"prompt": PROMPT}, {"messages": PICTURES}], 1):
                ask(server, **subject, **FIELDS)
                eventually(lambda count=count: len(prefill.bodies()) == count, "the prefill server is asked")
                first, first_sampling = package.read(*last_request(prefill))
                second, second_sampling = package.read(*last_request(decode))
                assert (first.stream, second.stream) == (False, True)
                if package.kind == "vllm":
                    assert (first_sampling.max_tokens, second_sampling.max_tokens) == (1, 5)
                    assert first_sampling.extra_args["kv_transfer_params"]["do_remote_decode"]
                    assert second_sampling.extra_args["kv_transfer_params"]["remote_port"] == prefill.port
                else:
                    meetings = {(r.bootstrap_host, r.bootstrap_port, r.bootstrap_room) for r in (first, second)}
                    assert meetings == {("127.0.0.1", 7001, first.bootstrap_room)}
                    assert 0 <= first.bootstrap_room < 2**63


class Feed:
    """An engine's publisher. Its live messages pass through here, so that a test can lose some."""

    def __init__(self, package, stack, **options):
        import zmq

        self.package = package
        reserved = stack.enter_context(MockServer().reservation)
        inner, self.replay = f"inproc://feed-{id(self)}", f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        self.publisher = package.events.ZmqEventPublisher(0, inner, self.replay, topic="kv", **options)
        stack.callback(self.publisher.shutdown)
        atexit.unregister(self.publisher.shutdown)  # A second call would wait for a second.
        self.source, self.sink = (
            stack.enter_context(zmq.Context.instance().socket(kind)) for kind in (zmq.SUB, zmq.XPUB)
        )
        self.source.rcvtimeo = self.sink.rcvtimeo = PATIENCE_S * 1000
        self.source.subscribe("")
        self.source.connect(inner)
        self.sink.linger = 0
        self.endpoint = f"tcp://127.0.0.1:{self.sink.bind_to_random_port('tcp://127.0.0.1')}"
        eventually(lambda: self.send() or self.source.poll(10), "the subscription reaches the publisher")

    def send(self, *events):
        self.publisher.publish(self.package.events.KVEventBatch(0.5, list(events)))

    def publish(self, *events, is_lost=False):
        """Returns the events as they were encoded."""
        import msgspec

        self.send(*events)
        encoded = []
        while not encoded:
            frames = self.source.recv_multipart()
            encoded = msgspec.msgpack.decode(frames[-1])[1]
            if not is_lost:
                self.sink.send_multipart(frames)
        return encoded

    def hashes(self, first, end):
        """vLLM's have no sign, and SGLang's do."""
        return [(2**64 - 100 if self.package.kind == "vllm" else -(2**63)) + index for index in range(first, end)]

    def stored(self, first, end, salt=None):
        """Those blocks of PROMPT."""
        parent = self.hashes(first - 1, first)[0] if first > 0 else None
        return self.package.stored(self.hashes(first, end), parent, PROMPT[first * BLOCK : end * BLOCK], BLOCK, salt)

    def removed(self, first, end):
        return self.package.removed(self.hashes(first, end))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@contextmanager
def following(folder, feed):
    """Yields a server with two nodes, of which `followed` has the feed, and that node's engine."""
    with mock_of(feed.package) as other, mock_of(feed.package) as engine:
        graph = write_graph(
            folder / "graph.yaml",
            ["gateway -> router -> other", "router -> followed"],
            other=node(other, cache_ttl="0s"),
            followed=node(engine, kv_events=feed.endpoint, kv_replay=feed.replay),
        )
        with Server(graph, "--model", MODEL) as server:
            assert feed.sink.recv() == b"\x01"
            yield server, engine


def followed(server):
    return nodes(server)["followed"]["replicas"][0]


def expect_cached(server, count, overlap=None, **fields):
    """The graph shows `count` blocks, and the router sends PROMPT to them."""
    overlap = count if overlap is None else overlap
    eventually(lambda: followed(server)["kv"]["cached_blocks"] == count, f"{count} blocks are cached")

    def candidate():
        eventually(server.is_idle, "the last request is over")
        reply = ask(server, prompt=PROMPT, max_tokens=1, nvext={"extra_fields": ["routing"]}, **fields)
        own = followed(server)["id"]
        found = next(each for each in reply["nvext"]["routing"]["candidates"] if each["worker_id"] == own)
        return found["overlap_blocks"] == overlap and found

    assert eventually(candidate, f"the router sees {overlap} blocks")["chosen"] or overlap == 0


def test_events_are_replayed_from_the_start_followed_and_replayed_after_a_gap(package, stack, tmp_path):
    feed = Feed(package, stack)
    (encoded,) = feed.publish(feed.stored(0, 2))
    assert isinstance(encoded, list if package.version == "0.5.6" else dict)
    with following(tmp_path, feed) as (server, _):
        assert followed(server)["engine"]["kv_events"]
        expect_cached(server, 2)
        feed.publish(feed.stored(2, 4), feed.removed(3, 4))
        expect_cached(server, 3)
        feed.publish(feed.stored(3, 4), is_lost=True)
        feed.publish(feed.stored(4, 5), is_lost=True)
        feed.publish(feed.stored(5, 6))
        expect_cached(server, 6)
        feed.publish(feed.removed(4, 6))
        expect_cached(server, 4)
        feed.publish(package.events.AllBlocksCleared())
        expect_cached(server, 0)
        assert "KV events are lost" not in server.log()


def test_a_gap_that_the_replay_cannot_fill_forgets_what_may_be_gone(package, stack, tmp_path):
    feed = Feed(package, stack, buffer_steps=1)
    feed.publish(package.events.AllBlocksCleared(), feed.stored(0, 4))
    with following(tmp_path, feed) as (server, _):
        expect_cached(server, 4)
        feed.publish(feed.removed(0, 4), is_lost=True)
        feed.publish(feed.stored(0, 1))
        eventually(lambda: followed(server)["kv"]["cached_blocks"] == 1, "the old blocks are forgotten")
        assert "the replay lacks them" in server.log()


@pytest.mark.parametrize("package", ["vllm-0.36.0", "sglang-1.0.1"], indirect=True)
def test_salted_blocks_count_only_under_their_salt(package, stack, tmp_path):
    feed = Feed(package, stack)
    feed.publish(package.events.AllBlocksCleared())
    with following(tmp_path, feed) as (server, engine):
        pin = {"backend_instance_id": followed(server)["id"]}
        ask(server, prompt=PROMPT, max_tokens=1, cache_salt="ours", nvext=pin)
        feed.publish(feed.stored(0, 3, package.read(*last_request(engine))[0].cache_salt))
        expect_cached(server, 3, cache_salt="ours")
        expect_cached(server, 3, overlap=0, cache_salt="theirs")
        expect_cached(server, 3, overlap=0)
