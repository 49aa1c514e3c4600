"""Where a replica's weights come from: storage once, and then a snapshot or a peer. The tokens are always the same."""

import contextlib
import hashlib
import re
import shutil
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from cluster_harness import Cluster
from graphs import reload, scale, settled
from harness import AGGREGATED, DYNAMO_RUN, MODEL, PATIENCE_S, Server, eventually, settings

# Each host has a home of its own, so the same graph names a folder that only some of them have.
GRAPH = """
version: 1
model: "%s"
nodes:
  gateway: { kind: gateway, served_name: model }
  router: { kind: router }
  decode: { kind: decode, kv_cache: 8MiB, threads: 1, heartbeat_timeout: 1m }
edges:
  - gateway -> router -> decode
"""
SMALL = settings("decode.kv_cache=8MiB", "decode.threads=1")
PROCESSES = settings("decode.placement=process")


def generate(server, worker=None):
    nvext = {"backend_instance_id": worker} if worker else {}
    reply = server.complete("The tide came in", seed=4, max_tokens=4, logprobs=2, extra_body={"nvext": nvext})
    return reply.choices[0].logprobs.model_dump()


def sources(server):
    """Where each replica's weights came from, by its id."""
    found = re.findall(r"(\d+) has loaded .* of weights from (storage|a snapshot|a peer)", server.log())
    return {int(replica): source for replica, source in found}


def only_source(host):
    ((replica, source),) = sources(host.wait()).items()
    return replica, source


def weights_file(folder):
    (file,) = folder.glob("weights-*.snapshot")
    return file


def mapped_weights(pid):
    """The inodes of the snapshots of weights that a process has mapped, or None for one that has been removed."""
    lines = [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/weights-" in line]
    return {None if line.endswith("(deleted)") else int(line.split()[4]) for line in lines}


def is_being_saved(folder):
    with contextlib.suppress(FileNotFoundError):
        return any(draft.stat().st_size for draft in folder.glob("weights-*.draft"))


def catch_saving(process, folder):
    """Freezes the process while its snapshot is half made. False if it was too quick."""
    deadline = time.monotonic() + PATIENCE_S
    while not is_being_saved(folder) and not any(folder.glob("weights-*.snapshot")):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.001)
    process.send_signal(signal.SIGSTOP)
    return is_being_saved(folder)


def flip_bytes(file, offset, count=1):
    with file.open("r+b") as opened:
        opened.seek(offset)
        flipped = bytes(byte ^ 1 for byte in opened.read(count))
        opened.seek(offset)
        opened.write(flipped)


def link_model(real_model, folder):
    folder.mkdir(parents=True)
    for file in real_model.iterdir():
        (folder / file.name).symlink_to(file.resolve())
    return folder


def retrain(folder):
    """Other weights in a file of the same name, size and time of modification."""
    weights, draft = folder / "model.safetensors", folder / "draft"
    shutil.copy2(weights, draft)
    flip_bytes(draft, draft.stat().st_size - 1000, 1000)
    shutil.copystat(weights, draft)
    draft.replace(weights)


@pytest.fixture(scope="module")
def expected(real_model):
    with Server(AGGREGATED, *SMALL, *settings("decode.snapshot=false")) as server:
        assert list(sources(server).values()) == ["storage"]
        return generate(server)


@pytest.fixture
def room(tmp_path):
    """A folder that is emptied after the test, since each snapshot is as large as the model."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def local(room, *flags):
    return Server(AGGREGATED, *SMALL, *settings(f"decode.snapshot_dir={room / 'saved'}"), *flags)


def test_replicas_share_one_copy_that_one_of_them_loads(room, expected):
    with local(room, *PROCESSES, *settings("decode.replicas=3")) as server:
        assert sorted(sources(server).values()) == ["a snapshot", "a snapshot", "storage"]
        assert scale(server, "decode", 4) == 200
        for replica in settled(server, "decode", 4):
            assert mapped_weights(replica["pid"]) == {weights_file(room / "saved").stat().st_ino}
            assert generate(server, replica["id"]) == expected
        assert list(sources(server).values()).count("storage") == 1
    assert len(list((room / "saved").glob("calibration-*.snapshot"))) == 1


def test_a_damaged_or_stale_snapshot_is_rebuilt(room, real_model, expected):
    model = link_model(real_model, room / "model")

    def start():
        with local(room, "--model", model) as server:
            return *sources(server).values(), re.findall(r"a (\w+) snapshot.*weights-", server.log()), generate(server)

    assert start() == ("storage", [], expected)
    assert start() == ("a snapshot", [], expected)
    file = weights_file(room / "saved")
    flip_bytes(file, file.stat().st_size // 2)
    assert start() == ("storage", ["damaged"], expected)
    retrain(model)
    source, rebuilt, output = start()
    assert (source, rebuilt) == ("storage", ["stale"])
    assert output != expected
    assert weights_file(room / "saved") == file


def test_a_loader_that_is_killed_while_saving_is_replaced_by_one_that_waited(room, expected):
    saved = room / "saved"
    command = [DYNAMO_RUN, AGGREGATED, "--http-port", "0", *SMALL, *settings(f"decode.snapshot_dir={saved}")]
    for _ in range(5):
        shutil.rmtree(saved, ignore_errors=True)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as first:
            try:
                if not catch_saving(first, saved):
                    continue
                killer = threading.Timer(0.5, first.kill)
                killer.start()
                with local(room) as server:
                    assert first.wait(PATIENCE_S) == -signal.SIGKILL
                    assert list(sources(server).values()) == ["storage"]
                    assert generate(server) == expected
                assert weights_file(saved)
                assert not any(saved.glob("*.draft"))
                return
            finally:
                first.kill()
    pytest.fail("no loader was caught while it saved")


def test_a_folder_that_cannot_be_written_costs_one_line(room, expected):
    (room / "saved").write_text("a file")
    with local(room, *settings("decode.replicas=2")) as server:
        assert server.log().count("the snapshot is not saved") == 1
        assert sorted(sources(server).values()) == ["a peer", "storage"]
        assert generate(server) == expected


@pytest.mark.parametrize(("snapshot", "source"), [("true", "a snapshot"), ("false", "a peer")])
def test_a_node_grows_after_its_files_are_gone(room, real_model, expected, snapshot, source):
    model = link_model(real_model, room / "model")
    with local(room, "--model", model, *PROCESSES, *settings(f"decode.snapshot={snapshot}")) as server:
        (first,) = sources(server)
        shutil.rmtree(model)
        assert scale(server, "decode", 2) == 200
        (second,) = {replica["id"] for replica in settled(server, "decode", 2)} - {first}
        assert sources(server)[second] == source
        assert generate(server, second) == expected


def test_a_roll_takes_the_new_weights_in_the_folder_and_not_the_old_replicas(room, real_model, expected):
    model = link_model(real_model, room / "model")
    graph = room / "graph.yaml"
    graph.write_text(GRAPH % model)
    with Server(graph, env={"DYNAMO_SNAPSHOT_DIR": str(room / "saved")}) as server:
        (old,) = sources(server)
        retrain(model)
        graph.write_text(graph.read_text().replace("8MiB", "9MiB"))
        assert "reloaded" in reload(server)
        (new,) = settled(server, "decode", 1, without=[old])
        assert sources(server)[new["id"]] == "storage"
        assert "takes no weights from its peers" in server.log()
        assert generate(server) != expected


def test_a_reload_onto_broken_weights_fails_and_names_the_file(room, real_model, expected):
    model = link_model(real_model, room / "model")
    graph = room / "graph.yaml"
    graph.write_text(GRAPH % model)
    with Server(graph, env={"DYNAMO_SNAPSHOT_DIR": str(room / "saved")}) as server:
        (model / "model.safetensors").unlink()
        (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "lost.safetensors"}}')
        graph.write_text(graph.read_text().replace("8MiB", "9MiB"))
        assert re.search(r"reload failed.*lost\.safetensors", reload(server))
        assert generate(server) == expected


class Hosts(Cluster):
    def __init__(self, room, real_model, model="~/model"):
        super().__init__(room, GRAPH % model)
        self.real_model = real_model
        self.etcd.start()

    def add(self, only, *flags, files=False, home=None, **env):
        home = home or self.folder / f"home-{len(self.hosts)}"
        if files:
            link_model(self.real_model, home / "model")
        places = {"HOME": home, "DYNAMO_SNAPSHOT_DIR": home / "saved", "HF_HUB_CACHE": home / "hub"}
        host = self.start(only, *flags, env={"HF_HUB_OFFLINE": "1"} | {k: str(v) for k, v in (places | env).items()})
        host.home, host.model = home, "model"
        return host

    def front(self, **env):
        return self.add("gateway", "--only", "router", files=True, **env)

    def expect_failure(self, host, text):
        assert host.process.wait(PATIENCE_S) == 1
        host.was_killed = True
        assert text in host.log()


def served_by(front, replica):
    eventually(lambda: replica in front.wait().ready("decode"), "the gateway sees the replica")
    return generate(front, replica)


def test_hosts_with_no_files_get_the_weights_from_peers_and_pass_them_on(room, real_model, expected):
    with Hosts(room, real_model) as hosts:
        front = hosts.front()
        first = hosts.add("decode", files=True).wait()
        second = hosts.add("decode", *PROCESSES, *settings("decode.replicas=2")).wait()
        assert sorted(sources(second).values()) == ["a peer", "a snapshot"]
        first.stop()

        third = hosts.add("decode")
        replica, source = only_source(third)
        assert source == "a peer"
        assert int(re.search(r"from a peer, worker (\d+)", third.log())[1]) in sources(second)
        assert served_by(front, replica) == expected
        third.stop()

        replica, source = only_source(hosts.add("decode", home=third.home))
        assert source == "a snapshot"
        assert served_by(front, replica) == expected


def test_a_host_with_an_empty_cache_and_no_hub_joins_a_disaggregated_graph(room, real_model, expected):
    cache = real_model.parents[2]
    with Hosts(room, real_model, MODEL) as hosts:
        graph = hosts.graph.read_text().replace("router -> decode", "router -> prefill -> decode")
        hosts.graph.write_text(graph.replace("edges:", "  prefill: { kind: prefill, kv_cache: 8MiB }\nedges:"))
        front = hosts.front(HF_HUB_CACHE=cache).wait()
        first = hosts.add("decode", HF_HUB_CACHE=cache)
        assert only_source(first)[1] == "storage"
        bare = hosts.add("prefill", "--only", "decode").wait()
        assert sorted(sources(bare).values()) == ["a peer", "a snapshot"]
        first.stop()
        front.await_ready(prefill=1, decode=1)
        assert generate(front) == expected
        assert not (bare.home / "hub").exists()


@pytest.mark.parametrize("fault", ["killed", "frozen", "damaged"])
def test_a_source_that_fails_in_mid_stream_is_followed_by_storage(room, real_model, expected, fault):
    """Over TCP, as between hosts. On one host a source that is frozen can still be read."""
    cause = {"killed": "left the graph|UCX", "frozen": "stalled", "damaged": "fails the checksum"}[fault]
    with Hosts(room, real_model) as hosts:
        front = hosts.front()
        source = hosts.add("decode", files=True, UCX_TLS="tcp").wait()
        if fault == "damaged":
            flip_bytes(weights_file(source.home / "saved"), 100 << 20)
        for _ in range(5):
            lease = settings(f"decode.kv_lease={3 if fault == 'frozen' else 60}s")
            reader = hosts.add("decode", *lease, files=True, UCX_TLS="tcp")
            if fault == "damaged" or catch_saving(reader.process, reader.home / "saved"):
                break
            reader.kill()
        if fault == "killed":
            source.kill()
        elif fault == "frozen":
            source.process.send_signal(signal.SIGSTOP)
        reader.process.send_signal(signal.SIGCONT)
        replica, origin = only_source(reader)
        source.kill()
        assert origin == "storage"
        assert len(re.findall(rf"cannot get its weights from worker.*({cause})", reader.log())) == 1
        assert served_by(front, replica) == expected


def test_a_host_with_no_files_turns_to_a_second_source(room, real_model, expected):
    with Hosts(room, real_model) as hosts:
        front = hosts.front()
        first = hosts.add("decode", files=True).wait()
        reader = hosts.add("decode")
        caught = catch_saving(reader.process, reader.home / "saved")
        second = hosts.add("decode", home=first.home)
        second_id, _ = only_source(second)
        first.kill()
        reader.process.send_signal(signal.SIGCONT)
        replica, source = only_source(reader)
        assert source == "a peer"
        assert not caught or f"from a peer, worker {second_id}" in reader.log()
        assert served_by(front, replica) == expected


def test_with_neither_files_nor_a_peer_that_gives_the_start_fails(room, real_model):
    with Hosts(room, real_model) as hosts:
        hosts.add("decode", *settings("decode.peer_weights=false"), files=True).wait()
        for host in [hosts.add("decode"), hosts.add("decode", *settings("decode.peer_weights=false"))]:
            hosts.expect_failure(host, f"the model folder {host.home / 'model'} does not exist")


@contextlib.contextmanager
def hub_of(folder):
    """Serves a model's files as the hub does. Yields its URL, and the names of the files that have been fetched."""
    fetched = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            self.send_response(200 if file.exists() else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(file.name.encode()).hexdigest()}"')
            self.send_header("Content-Length", str(file.stat().st_size if file.exists() else 0))
            self.end_headers()
            return file

        def do_GET(self):
            file = self.do_HEAD()
            fetched.append(file.name)
            with file.open("rb") as content:
                shutil.copyfileobj(content, self.wfile)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()


def test_of_hosts_that_start_together_one_downloads(room, real_model, expected):
    with hub_of(real_model) as (url, fetched), Hosts(room, real_model, "acme/model") as hosts:
        online = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": url, "no_proxy": "127.0.0.1"}
        front = hosts.front(**online).wait()
        workers = [hosts.add("decode", **online) for _ in range(3)]
        found = dict(only_source(host) for host in workers)
        assert sorted(found.values()) == ["a peer", "a peer", "storage"]
        assert fetched.count("model.safetensors") == 1
        assert [served_by(front, replica) for replica in found] == [expected] * 3
