"""Images and videos through the gateway: from the diffusers example, and from stand-ins that a test can stall."""

import base64
import contextlib
import email
import io
import json
import os
import shlex
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from cluster_harness import Cluster
from graphs import nodes, scale, settled, write_graph
from harness import PATIENCE_S, ROOT, Server, eventually, settings, torch_python
from mock_engine import MockServer
from PIL import Image

TINY = {"size": "32x32", "extra_body": {"num_inference_steps": 2, "seed": 7}}
PNG, MP4 = b"\x89PNG", b"\0\0\0\x08ftyp"
COUNT_FRAMES = "import av, sys; print([(f.width, f.height) for f in av.open(sys.argv[1]).decode(video=0)])"


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    # Its modules are compiled once, and not at each start.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    folder = tmp_path_factory.mktemp("wan")
    subprocess.run([torch_python(), Path(__file__).with_name("tiny_wan.py"), folder], check=True, env=env)
    program = shlex.join(map(str, [torch_python(), ROOT / "examples/diffusers_server.py"]))
    command = settings(f"diffusion.command={program} {{model}} --port {{port}}")
    graph = ROOT / "configs/diffusion.yaml"
    with Server(
        graph, "--model", folder, *command, env={"PYTHONDONTWRITEBYTECODE": ""}, deaths_expected=True
    ) as server:
        yield server


def ended(server, video):
    def look():
        found = server.client.videos.retrieve(video.id)
        return found.status in ("completed", "failed") and found

    return eventually(look, "the video ends")


def test_the_example_makes_real_images(wan):
    files = [base64.b64decode(each.b64_json) for each in wan.client.images.generate(prompt="A fox", n=2, **TINY).data]
    image = Image.open(io.BytesIO(files[0]))
    assert (image.format, image.size) == ("PNG", (32, 32)) and len(image.getcolors(1024)) > 10
    assert files[0] != files[1]
    assert base64.b64decode(wan.client.images.generate(prompt="A fox", **TINY).data[0].b64_json) == files[0]
    with pytest.raises(openai.BadRequestError, match="divisible by 16"):
        wan.client.images.generate(prompt="A fox", **{**TINY, "size": "33x32"})


def test_the_example_makes_a_playable_video_even_if_it_is_killed(wan, tmp_path):
    pid = settled(wan, "diffusion", 1)[0]["engine"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    video = wan.client.videos.create(prompt="Waves", size="32x32", extra_body={**TINY["extra_body"], "num_frames": 5})
    eventually(lambda: wan.client.videos.retrieve(video.id).status == "in_progress", "the job starts")
    os.kill(pid, signal.SIGKILL)
    assert ended(wan, video).status == "completed"
    wan.client.videos.download_content(video.id).write_to_file(tmp_path / "waves.mp4")
    frames = subprocess.check_output([torch_python(), "-c", COUNT_FRAMES, tmp_path / "waves.mp4"], text=True)
    assert frames.strip() == str([(32, 32)] * 5)


class Painter(MockServer):
    """Its files spell their prompts. No job ends while `may_finish` is clear."""

    def __init__(self):
        super().__init__()
        self.answers = {"/health": b"", "/v1/models": {"data": [{"id": "painter"}]}, "/version": {}, "/server_info": {}}
        self.orders, self.deleted, self.may_finish = [], [], threading.Event()
        self.hiccups = []
        self.may_finish.set()

    def work(self, exchange):
        if exchange.path.startswith("/v1/images"):
            order = json.loads(exchange.content)
            self.orders.append({"path": exchange.path, **order})
            self.may_finish.wait(PATIENCE_S)
            file = b"no image" if order["prompt"] == "garbage" else PNG + order["prompt"].encode()
            return exchange.reply({"data": [{"b64_json": base64.b64encode(file).decode()}]})
        if exchange.command == "POST":
            head = f"Content-Type: {exchange.headers['Content-Type']}\r\n\r\n".encode()
            parts = email.message_from_bytes(head + exchange.content).get_payload()
            name = {"param": "name", "header": "content-disposition"}
            self.orders.append({part.get_param(**name): part.get_payload(decode=True) for part in parts})
            return exchange.reply({"id": str(len(self.orders) - 1), "status": "queued"})
        number = exchange.path.split("/")[3]
        prompt = self.orders[int(number)]["prompt"]
        if self.hiccups and self.hiccups.pop():
            return exchange.reply(b"", 502)
        if exchange.command == "DELETE":
            self.deleted.append(prompt)
        if exchange.path.endswith("/content"):
            return exchange.reply(MP4 + prompt)
        status = "in_progress" if not self.may_finish.is_set() else "failed" if prompt == b"fail" else "completed"
        return exchange.reply({"id": number, "status": status, "progress": 40, "error": {"message": "out of paint"}})


@pytest.fixture
def studio(tmp_path):
    """Starts a gateway before that many painters."""
    with contextlib.ExitStack() as stack:

        def start(count, gateway=None, **keys):
            painters = [stack.enter_context(Painter()) for _ in range(count)]
            graph = {
                "gateway": {"kind": "gateway", **(gateway or {})},
                "painter": {"kind": "diffusion", "urls": [each.url for each in painters], **keys},
            }
            path = write_graph(tmp_path / "g.yaml", ["gateway -> router -> painter"], **graph)
            server = stack.enter_context(Server(path, deaths_expected=True))
            for each in painters:
                stack.callback(each.may_finish.set)
            settled(server, "painter", count)
            return server, *painters

        yield start


def test_a_video_is_created_polled_listed_fetched_and_deleted(studio):
    server, painter = studio(1)
    videos = server.client.videos
    painter.may_finish.clear()
    prompts = ['Ünï "quoted"\r\n--', "second", "fail"]
    made = [videos.create(prompt=prompts[0], seconds="4", input_reference=("a.png", PNG + b"x"))]
    made += [videos.create(prompt=prompt) for prompt in prompts[1:]]
    eventually(lambda: videos.retrieve(made[0].id).progress == 40, "progress shows")
    assert videos.retrieve(made[1].id).status == "queued"
    with pytest.raises(openai.NotFoundError, match="not finished"):
        videos.download_content(made[0].id)
    painter.may_finish.set()
    assert "out of paint" in ended(server, made[2]).error.message
    assert videos.download_content(made[0].id).content == MP4 + prompts[0].encode()
    assert painter.orders[0]["input_reference"] == PNG + b"x" and painter.orders[0]["seconds"] == b"4"
    assert [each.prompt for each in videos.list(limit=2, order="asc")] == prompts
    assert videos.delete(made[1].id).deleted
    assert [each.id for each in videos.list(limit=1)] == [made[2].id, made[0].id]
    for unknown in (made[1].id, "video_x", "../models"):
        with pytest.raises(openai.NotFoundError):
            videos.retrieve(unknown)
    eventually(lambda: len(painter.deleted) == 3, "the engine is relieved of its copies")


def test_results_expire_and_are_bounded(studio):
    server, _ = studio(1, {"result_ttl": "1s", "result_cache": "1KiB"})
    video = server.client.videos.create(prompt="x" * 1024)
    with pytest.raises(openai.RateLimitError, match="result_cache"):
        server.client.videos.create(prompt="more")
    eventually(lambda: server.request(f"/v1/videos/{video.id}")[0] == 404, "the video expires")
    server.client.videos.create(prompt="more")


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(studio):
    server, painter = studio(1, {"max_jobs": 2})
    painter.may_finish.clear()
    video = server.client.videos.create(prompt="first")
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        client.sendall(b'POST /v1/images/generations HTTP/1.1\r\nHost: x\r\nContent-Length: 14\r\n\r\n{"prompt":"a"}')
        eventually(lambda: "queued_media_jobs 1" in server.request("/metrics")[1], "the job waits")
        with pytest.raises(openai.RateLimitError, match="max_jobs"):
            server.client.images.generate(prompt="third")
    eventually(lambda: "queued_media_jobs 0" in server.request("/metrics")[1], "the job is dropped")
    server.client.videos.delete(video.id)
    eventually(lambda: painter.deleted == [b"first"], "the running job is cancelled")
    assert len(painter.orders) == 1


def test_a_job_goes_where_the_least_work_is(studio):
    server, *painters = studio(2, max_batch=4)
    for painter in painters:
        painter.may_finish.clear()
    for size in ("1280x720", "64x64", "64x64", "64x64"):
        server.client.videos.create(prompt=size, size=size)
    eventually(lambda: sum(len(painter.orders) for painter in painters) == 4, "all have begun")
    assert sorted(len(painter.orders) for painter in painters) == [1, 3]


def test_an_image_is_tried_again_when_its_worker_dies(studio):
    server, *painters = studio(2)
    for painter in painters:
        painter.may_finish.clear()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.client.images.generate, prompt="fox")
        eventually(lambda: [each for each in painters if each.orders], "the job starts")[0].kill()
        for painter in painters:
            painter.may_finish.set()
        assert base64.b64decode(reply.result().data[0].b64_json) == PNG + b"fox"


def test_garbage_fails_the_worker_and_at_last_the_job(studio):
    server, painter = studio(1)
    with pytest.raises(openai.InternalServerError, match="max_attempts"):
        server.client.images.generate(prompt="garbage")
    assert f"the openai engine at {painter.url} sends" in nodes(server)["painter"]["last_failure"]


def test_a_missing_image_or_a_failed_poll_costs_no_worker(studio):
    server, painter = studio(1)
    with pytest.raises(openai.InternalServerError, match="has made 1 images instead of 2"):
        server.client.images.generate(prompt="fox", n=2)
    painter.hiccups = [True, False] * 4
    painter.may_finish.clear()
    video = server.client.videos.create(prompt="waves")
    eventually(lambda: not painter.hiccups, "the polls have failed")
    painter.may_finish.set()
    assert ended(server, video).status == "completed"
    assert len(painter.orders) == 2 and nodes(server)["painter"]["restarts"] == 0


def test_a_draining_worker_finishes_its_job(studio):
    server, *painters = studio(2)
    for painter in painters:
        painter.may_finish.clear()
    videos = [server.client.videos.create(prompt=str(index)) for index in range(2)]
    eventually(lambda: all(painter.orders for painter in painters), "both work")
    assert scale(server, "painter", 1) == 200
    eventually(lambda: any(r["state"] == "draining" for r in server.replicas("diffusion")), "one drains")
    for painter in painters:
        painter.may_finish.set()
    assert [ended(server, video).status for video in videos] == ["completed"] * 2
    settled(server, "painter", 1)
    assert [len(painter.orders) for painter in painters] == [1, 1]


@pytest.mark.parametrize(
    ("engine", "path", "format_key"),
    [
        ("sglang", "/v1/images/generations", "output_format"),
        ("vllm-omni", "/v1/images/generations", "output_format"),
        ("fastvideo", "/v1/images", "output_format"),
        ("trtllm", "/v1/images/generations", "format"),
    ],
)
def test_each_engine_is_asked_in_its_own_words(studio, engine, path, format_key):
    server, painter = studio(1, engine=engine)
    server.client.images.generate(prompt="fox", **TINY)
    common = {"prompt": "fox", "size": "32x32", "n": 1, "response_format": "b64_json", **TINY["extra_body"]}
    assert painter.orders == [{"path": path, format_key: "png", **common}]


def test_a_wrong_field_is_named(studio):
    server, painter = studio(1)
    for route, field, value in [
        ("images/generations", "prompt", ""),
        ("images/generations", "size", "9000x1"),
        ("images/generations", "n", 11),
        ("images/generations", "style", "vivid"),
        ("videos", "seconds", "soon"),
        ("videos", "input_reference", "/etc/passwd"),
    ]:
        status, text = server.request(f"/v1/{route}", {"prompt": "fox", field: value})
        assert (status, json.loads(text)["error"]["param"]) == (400, field)
    assert server.request("/v1/videos", {"prompt": "fox", "model": "other"})[0] == 404
    assert server.request("/v1/completions", {"prompt": "fox"})[0] == 404
    assert not painter.orders


def test_any_gateway_finds_a_video(tmp_path):
    with Painter() as painter:
        graph = {"gateway": {"kind": "gateway"}, "painter": {"kind": "diffusion", "urls": painter.url}}
        with Cluster(tmp_path, json.dumps({"version": 1, "nodes": graph, "edges": ["gateway -> painter"]})) as cluster:
            cluster.etcd.start()
            first, second = cluster.start("gateway,painter"), cluster.start("gateway")
            second.await_ready(diffusion=1, gateway=2)
            video = first.wait().client.videos.create(prompt="fox")
            assert ended(second, video).status == "completed"
            assert second.client.videos.download_content(video.id).content == MP4 + b"fox"
            assert [each.id for each in second.client.videos.list()] == [video.id]
