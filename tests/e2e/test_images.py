"""Images through the official client: the real model sees them, and bad ones are refused by name."""

import contextlib
import http.server
import signal
import socket
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import AGGREGATED, PATIENCE_S, ROOT, VISION_MODEL, Server, eventually, settings, user
from pictures import BLUE_SQUARE, RED_CIRCLE, image, saved, shape, text
from PIL import Image, ImageDraw, ImageFont

MAX_BYTES = 1 << 20


class Host(http.server.ThreadingHTTPServer):
    """Serves `files` on loopback. /to/URL redirects, /endless has no end, and /held waits for `release`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.files, self.paths, self.connections, self.release = {}, [], 0, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path.startswith("/held"):
            self.server.release.wait(PATIENCE_S)
        with contextlib.suppress(ConnectionError):
            if self.path.startswith("/to/"):
                self.send_response(302)
                self.send_header("Location", self.path.removeprefix("/to/"))
            else:
                self.send_response(200 if self.path in self.server.files or self.path == "/endless" else 404)
            self.end_headers()
            self.wfile.write(self.server.files.get(self.path, b""))
            for _ in range(1024 if self.path == "/endless" else 0):
                self.wfile.write(bytes(1 << 16))

    def log_message(self, *_):
        pass


def ask(server, messages, max_tokens=12, **fields):
    return server.chat(messages, max_tokens=max_tokens, temperature=0, **fields)


def said(reply):
    return reply.choices[0].message.content.lower()


def first_logprobs(server, source):
    reply = ask(server, user([image(source), text("What is this?")]), 1, logprobs=True, top_logprobs=5)
    return reply.choices[0].logprobs.content[0].top_logprobs


def refusal(server, *parts, status=openai.BadRequestError, **fields):
    with pytest.raises(status) as caught:
        ask(server, user([text("Look:"), *parts]), **fields)
    return caught.value.body


@pytest.fixture(scope="module")
def allowed():
    with Host() as host:
        host.files = {"/circle": RED_CIRCLE, "/held": RED_CIRCLE}
        yield host


@pytest.fixture(scope="module")
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="module")
def server(real_vision_model, allowed, closed_port):
    keys = ["max_image_tokens=64", "max_images=3", f"max_image_bytes={MAX_BYTES}B", "image_fetch_timeout=2m"]
    keys.append(f"image_hosts={allowed.address},{closed_port}")
    flags = settings(*(f"gateway.{key}" for key in keys))
    # In f32 the model words its answers alike on every CPU.
    with Server(AGGREGATED, "--model", VISION_MODEL, *flags, env={"DYNAMO_TOWER_DTYPE": "f32"}) as running:
        yield running


@pytest.fixture(scope="module")
def echo(real_vision_model):
    """The real processor at its full size, with no vision tower to wait for."""
    with Server(AGGREGATED, "--model", VISION_MODEL, *settings("decode.engine=echo")) as running:
        yield running


def test_the_model_describes_drawings_and_keeps_them_apart_across_turns(server):
    for picture, kind in ((RED_CIRCLE, "circle"), (BLUE_SQUARE, "square")):
        assert kind in said(ask(server, user([image(picture), text("What shape is this?")])))
    history = user([image(RED_CIRCLE), text("What color is the shape?")])
    first = ask(server, history)
    assert "red" in said(first)
    history.append({"role": "assistant", "content": first.choices[0].message.content})
    history += user([image(BLUE_SQUARE), text("What color is the shape in this second image?")])
    second = ask(server, history, extra_body={"nvext": {"extra_fields": ["timing"]}})
    assert "blue" in said(second)
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + 64 > 128
    assert second.usage.prompt_tokens_details.cached_tokens > 64
    encoding = second.nvext["timing"]["encoding"]
    assert (encoding["skipped_images"], encoding["encoded_images"] + encoding["cached_images"]) == (1, 1)


@pytest.mark.parametrize(
    ("pictures", "colour"),
    [((RED_CIRCLE, BLUE_SQUARE), "red"), ((BLUE_SQUARE, RED_CIRCLE), "blue")],
    ids=["red", "blue"],
)
def test_two_images_in_a_message_keep_their_order(server, pictures, colour):
    assert colour in said(ask(server, user([*map(image, pictures), text("What color is the first image?")])))


def test_plain_strings_and_typed_image_tokens_are_text(server):
    assert "paris" in said(ask(server, "What is the capital of France?"))
    plain, typed = (ask(server, user([image(RED_CIRCLE), text(words)]), 1) for words in ("Hi", "Hi<image>"))
    assert typed.usage.prompt_tokens == plain.usage.prompt_tokens + 3


def test_an_image_is_the_same_under_any_url(server, allowed):
    expected = first_logprobs(server, RED_CIRCLE)
    assert first_logprobs(server, f"{allowed.url}/circle") == expected
    assert first_logprobs(server, f"{allowed.url}/to/{allowed.url}/circle") == expected
    assert first_logprobs(server, BLUE_SQUARE) != expected


def test_black_text_on_a_transparent_image_is_read(server):
    picture = Image.new("RGBA", (256, 256), (0, 0, 0, 0))
    ImageDraw.Draw(picture).text((128, 128), "HELLO", "black", ImageFont.load_default(64), "mm")
    assert "hello" in said(ask(server, user([image(saved(picture)), text("What word is written here?")])))


def prompt_of(echo, file):
    reply = ask(echo, user([image(file)]), None, extra_body={"skip_special_tokens": False})
    return reply.choices[0].message.content


def test_an_image_is_turned_upright_before_it_is_cut_into_tiles(echo):
    exif = Image.Exif()
    exif[0x0112] = 6
    wide, tall = Image.new("RGB", (40, 20)), Image.new("RGB", (20, 40))
    for kind in ("JPEG", "PNG", "WEBP"):
        assert prompt_of(echo, saved(wide, kind, exif=exif)) == prompt_of(echo, saved(tall))
    assert "<row_4_col_2>" in prompt_of(echo, saved(tall))
    assert "<row_2_col_4>" in prompt_of(echo, saved(wide))


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("1", "PNG", {}),
        ("LA", "PNG", {}),
        ("I;16", "PNG", {}),
        ("P", "PNG", {"transparency": 0}),
        ("RGB", "WEBP", {}),
        ("RGBA", "WEBP", {"lossless": True}),
    ],
)
def test_each_variety_of_file_is_taken(echo, mode, kind, options):
    assert "<row_1_col_4><image>" in prompt_of(echo, saved(Image.new(mode, (80, 20)), kind, **options))


def declaring(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + RED_CIRCLE[24:29]
    return RED_CIRCLE[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED_CIRCLE[33:]


BAD_PARTS = {
    "is a truncated PNG file": image(RED_CIRCLE[:200]),
    "is a truncated JPEG file": image(BLUE_SQUARE[:900]),
    "not a JPEG, PNG or WebP file": image(saved(shape("ellipse", "red"), "GIF")),
    "base64": image("data:image/png;base64,?"),
    "not a valid http, https or data URL": image("circle.png"),
    "15000x15000 pixels, more than the limit of 64000000 (the gateway's max_image_pixels)": image(
        declaring(15000, 15000)
    ),
    "limit of 1MiB (the gateway's max_image_bytes)": image(bytes(MAX_BYTES + 1)),
    "'input_audio'": {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
    "'video_url'": {"type": "video_url", "video_url": {"url": "film.mp4"}},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cause", BAD_PARTS)
def test_a_bad_image_is_named_with_the_cause(server, cause, stream):
    error = refusal(server, image(RED_CIRCLE), BAD_PARTS[cause], stream=stream)
    assert error["param"] == "messages[0].content[2]"
    assert "`messages[0].content[2]`" in error["message"]
    assert cause in error["message"]


def test_too_many_images_are_refused_before_any_is_fetched(server, allowed):
    error = refusal(server, *[image(f"{allowed.url}/unwanted")] * 4)
    assert "`messages[0].content[4]` is past the limit of 3" in error["message"]
    assert "max_images" in error["message"]
    assert "/unwanted" not in allowed.paths


def test_a_text_model_refuses_an_image():
    with Server(ROOT / "configs/echo.yaml") as text_only:
        assert "`messages[0].content[1]` cannot be read" in refusal(text_only, image(RED_CIRCLE))["message"]


def test_an_overflow_says_what_the_images_take(echo):
    error = refusal(echo, *[image(RED_CIRCLE)] * 8)
    assert error["code"] == "context_length_exceeded"
    assert f"images take {8 * 17 * 64} " in error["message"]


def test_a_forbidden_host_sees_no_connection_at_any_hop(server, echo, allowed):
    with Host() as forbidden:
        forbidden.files = allowed.files
        direct = f"{forbidden.url}/circle"
        for url in (direct, f"{allowed.url}/to/{direct}", direct.replace("127.0.0.1", "localhost")):
            assert "image_hosts" in refusal(server, image(url))["message"]
        assert "loopback" in refusal(echo, image(direct))["message"]
        assert forbidden.connections == 0


def test_a_fetch_that_fails_says_why(server, allowed, closed_port):
    assert "404" in refusal(server, image(f"{allowed.url}/missing"))["message"]
    assert "max_image_bytes" in refusal(server, image(f"{allowed.url}/endless"))["message"]
    assert "cannot be connected to" in refusal(server, image(f"http://{closed_port}/"))["message"]


def test_stalled_fetches_hold_up_no_other_stream(server, allowed):
    with ThreadPoolExecutor(8) as pool:
        stalled = [pool.submit(first_logprobs, server, f"{allowed.url}/held") for _ in range(8)]
        try:
            eventually(lambda: allowed.paths.count("/held") == 8, "the fetches begin")
            for messages in (user("Hello"), user([image(f"{allowed.url}/circle"), text("What is this?")])):
                assert list(ask(server, messages, 2, stream=True))[-1].choices[0].finish_reason
            assert not any(each.done() for each in stalled)
        finally:
            allowed.release.set()
        assert all(each.result() == first_logprobs(server, RED_CIRCLE) for each in stalled)


def test_a_reload_changes_the_limits_and_a_stop_ends_a_fetch(real_vision_model, tmp_path):
    graph = tmp_path / "graph.yaml"

    def write(keys):
        graph.write_text(
            f"version: 1\nmodel: {VISION_MODEL}\nedges: [gateway -> router -> decode]\nnodes:\n"
            f"  gateway: {{kind: gateway, image_hosts: [{host.address}], {keys}}}\n"
            "  router: {kind: router}\n  decode: {kind: decode, engine: echo}\n"
        )

    with Host() as host, ThreadPoolExecutor(1) as pool:
        write("image_fetch_timeout: 50ms")
        with Server(graph) as running:
            assert "image_fetch_timeout" in refusal(running, image(f"{host.url}/held"))["message"]
            write("image_fetch_timeout: 2m, max_image_tokens: 64")
            running.process.send_signal(signal.SIGHUP)
            eventually(lambda: prompt_of(running, RED_CIRCLE).count("<image>") == 64, "the reload")
            stalled = pool.submit(refusal, running, image(f"{host.url}/held?2"), status=openai.InternalServerError)
            eventually(lambda: "/held?2" in host.paths, "the fetch begins")
            running.process.send_signal(signal.SIGTERM)
            assert stalled.result()["code"] == "unavailable"
            assert running.process.wait(PATIENCE_S) == 0


def test_the_example_client_prints_an_answer(server, tmp_path):
    (tmp_path / "circle.png").write_bytes(RED_CIRCLE)
    command = [sys.executable, ROOT / "examples/describe_image.py", tmp_path / "circle.png", "--server", server.url]
    command += ["--ask", "What color is the circle?", "--max-tokens", "12"]
    assert "red" in subprocess.check_output(command, text=True, timeout=PATIENCE_S).lower()
