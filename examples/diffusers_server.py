"""Serves a text-to-image or text-to-video pipeline of the diffusers library on OpenAI's image and video routes.

pip install torch diffusers transformers accelerate ftfy av fastapi python-multipart uvicorn
python examples/diffusers_server.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers --port 8100
"""

import argparse
import asyncio
import base64
import contextlib
import inspect
import io
import logging
import secrets
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import av
import diffusers
import torch
import uvicorn
from fastapi import FastAPI, Form, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

Json = dict[str, Any]


class Options(BaseModel, extra="forbid", allow_inf_nan=False):
    prompt: str = Field(min_length=1)
    model: str | None = None
    user: str | None = None
    size: str = Field(default="auto", pattern=r"^(auto|[1-9][0-9]{0,3}x[1-9][0-9]{0,3})$")
    seed: int = Field(default_factory=lambda: secrets.randbits(63), ge=0, lt=1 << 63)
    negative_prompt: str | None = None
    num_inference_steps: int | None = Field(default=None, ge=1, le=1000)
    guidance_scale: float | None = Field(default=None, ge=0)


class ImageOptions(Options):
    n: int = Field(default=1, ge=1, le=10)
    output_format: Literal["png", "jpeg", "webp"] = "png"
    response_format: Literal["b64_json"] = "b64_json"


class VideoOptions(Options):
    seconds: float | None = Field(default=None, gt=0, le=60)
    fps: int | None = Field(default=None, ge=1, le=120)
    num_frames: int | None = Field(default=None, ge=1, le=7200)
    input_reference: UploadFile | None = None


@dataclass
class Job:
    status: str = "queued"
    progress: int = 0
    cancelled: bool = False
    details: Json = field(default_factory=dict)
    content: bytes = b""

    def describe(self) -> Json:
        return {"status": self.status, "progress": self.progress, **self.details}


class Model:
    def __init__(self, name: str, device: str) -> None:
        if device == "auto":
            device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self.name = name
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(name, dtype=dtype).to(device)
        self.pipeline.set_progress_bar_config(disable=True)
        self.defaults = {key: value.default for key, value in inspect.signature(self.pipeline).parameters.items()}
        self.makes_video = "num_frames" in self.defaults
        # A video VAE packs this many frames into each latent but the first. Pipelines disagree on what to call it.
        names = "vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor"
        self.stride: int = max(getattr(self.pipeline, name, 1) for name in names)

    def arguments(self, options: Options, **more: object) -> Json:
        """Raises ValueError for what the pipeline would refuse, as far as that shows before it runs."""
        if options.model not in (None, self.name):
            raise ValueError(f"model: this server runs {self.name}")
        wanted = {"prompt", "negative_prompt", "num_inference_steps", "guidance_scale"}
        arguments = options.model_dump(include=wanted, exclude_none=True) | more
        if options.size != "auto":
            arguments["width"], arguments["height"] = map(int, options.size.split("x"))
        if unknown := arguments.keys() - self.defaults.keys():
            raise ValueError(f"{type(self.pipeline).__name__} takes no {', '.join(sorted(unknown))}")
        if missing := [key for key in ("image", "video") if key not in arguments and self.requires(key)]:
            raise ValueError(f"{type(self.pipeline).__name__} needs an input {missing[0]}")
        # A pipeline works out some of its checker's arguments itself. Where that matters, the check waits for the run.
        with contextlib.suppress(AttributeError, TypeError):
            check, known = self.pipeline.check_inputs, self.defaults | arguments
            check(**{key: known.get(key) for key in inspect.signature(check).parameters})
        return arguments

    def requires(self, key: str) -> bool:
        return self.defaults.get(key) is inspect.Parameter.empty

    def generate(self, arguments: Json, seed: int, job: Job) -> list[Any]:
        def step(pipeline: Any, index: int, _timestep: object, tensors: Json) -> Json:
            # The pipeline's own interrupt flag would go on to decode the unfinished latents.
            if job.cancelled:
                raise InterruptedError("cancelled")
            job.progress = min(99, 100 * (index + 1) // getattr(pipeline, "num_timesteps", 100))
            return tensors

        if job.cancelled:
            raise InterruptedError("cancelled")
        job.status = "in_progress"
        hooks = {"callback_on_step_end": step} if "callback_on_step_end" in self.defaults else {}
        output = self.pipeline(**arguments, **hooks, generator=torch.Generator().manual_seed(seed), output_type="pil")
        frames = list(output[0][0] if self.makes_video else output[0])
        # Some pipelines round the size without an error.
        if "width" in arguments and frames[0].size != (arguments["width"], arguments["height"]):
            raise ValueError(f"size: the pipeline rounds it to {frames[0].width}x{frames[0].height}")
        return frames


def encode_mp4(frames: list[Any], fps: int) -> bytes:
    # Moving the index to the front, so that playback starts before the download ends, takes a real file.
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        with av.open(file.name, "w", options={"movflags": "faststart"}) as container:
            width, height = frames[0].size
            stream = container.add_stream("libx264", fps, {"crf": "18"}, width=width, height=height, pix_fmt="yuv420p")
            for frame in frames:
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))
            container.mux(stream.encode(None))
        return Path(file.name).read_bytes()


def describe_error(error: Exception) -> tuple[int, Json]:
    status, message = 400 if isinstance(error, ValueError) else 500, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, message = 400, "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"message": message, "type": kind, "param": None, "code": kind}


def make_app(model: Model, jobs: dict[str, Job], keep_seconds: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    worker = ThreadPoolExecutor(max_workers=1)
    started = int(time.time())

    async def refuse(_request: Request, error: Exception) -> Response:
        status, body = describe_error(error)
        return JSONResponse({"error": body}, status)

    for kind in HTTPException, RequestValidationError, ValueError, Exception:
        app.add_exception_handler(kind, refuse)

    def find(video_id: str) -> Job:
        if video_id not in jobs:
            raise HTTPException(404, f"there is no video {video_id}")
        return jobs[video_id]

    async def health() -> Json:
        return {"status": "ok"}

    async def models() -> Json:
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "diffusers"}
        return {"object": "list", "data": [card]}

    async def create_images(options: ImageOptions, request: Request) -> Json | Response:
        arguments = model.arguments(options, **({"num_frames": 1} if model.makes_video else {}))
        job = Job()

        def draw(index: int) -> Json:
            file = io.BytesIO()
            model.generate(arguments, options.seed + index, job)[0].save(file, options.output_format, quality=95)
            return {"b64_json": base64.b64encode(file.getvalue()).decode()}

        images = asyncio.wrap_future(worker.submit(lambda: [draw(index) for index in range(options.n)]))
        # The body has been read, so the next message is that the client has gone.
        gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([images, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            job.cancelled = True
            gone.cancel()
            images.cancel()
        if images.cancelled():
            return Response(status_code=499)
        return {"created": int(time.time()), "output_format": options.output_format, "data": images.result()}

    async def create_video(options: Annotated[VideoOptions, Form()]) -> Json:
        if not model.makes_video:
            raise ValueError(f"{model.name} makes no videos")
        fps = options.fps or int(model.defaults.get("frame_rate") or 16)
        more: Json = {"frame_rate": fps} if "frame_rate" in model.defaults else {}
        if options.num_frames:
            if (options.num_frames - 1) % model.stride:
                raise ValueError(f"num_frames: must be one more than a multiple of {model.stride}")
            more["num_frames"] = options.num_frames
        elif options.seconds:
            more["num_frames"] = round((options.seconds * fps - 1) / model.stride) * model.stride + 1
        if options.input_reference:
            try:
                file = options.input_reference.file
                more["image"] = await asyncio.to_thread(lambda: Image.open(file).convert("RGB"))
            except (OSError, Image.DecompressionBombError) as error:
                raise ValueError("input_reference: not a readable image") from error
        arguments = model.arguments(options, **more)

        video_id = f"video_{secrets.token_hex(16)}"
        seconds = options.seconds or (more.get("num_frames") or model.defaults["num_frames"] or 0) / fps
        job = jobs[video_id] = Job()
        job.details = {"id": video_id, "object": "video", "model": model.name, "prompt": options.prompt}
        job.details |= {"size": options.size, "seconds": f"{seconds:g}", "created_at": int(time.time()), "error": None}

        def film() -> tuple[list[Any], bytes]:
            frames = model.generate(arguments, options.seed, job)
            return frames, encode_mp4(frames, fps)

        def finish(done: asyncio.Future[tuple[list[Any], bytes]]) -> None:
            try:
                frames, job.content = done.result()
                job.status, job.progress = "completed", 100
                job.details |= {"size": f"{frames[0].width}x{frames[0].height}", "seconds": f"{len(frames) / fps:g}"}
            except Exception as error:
                job.status, job.details["error"] = "failed", describe_error(error)[1]
                if not job.cancelled:
                    logging.exception("%s failed", video_id)
            job.details |= {"completed_at": int(time.time()), "expires_at": int(time.time()) + keep_seconds}
            asyncio.get_running_loop().call_later(keep_seconds, jobs.pop, video_id, None)

        reply = job.describe()
        asyncio.wrap_future(worker.submit(film)).add_done_callback(finish)
        return reply

    async def retrieve_video(video_id: str) -> Json:
        return find(video_id).describe()

    async def download_video(video_id: str, variant: Literal["video"] = "video") -> Response:
        job = find(video_id)
        if job.status != "completed":
            raise HTTPException(404, f"{video_id} has no content: its status is {job.status}")
        return Response(job.content, media_type="video/mp4")

    async def delete_video(video_id: str) -> Json:
        find(video_id).cancelled = True
        del jobs[video_id]
        return {"id": video_id, "object": "video.deleted", "deleted": True}

    app.get("/health")(health)
    app.get("/v1/models")(models)
    app.post("/v1/images/generations", response_model=None)(create_images)
    app.post("/v1/videos")(create_video)
    app.get("/v1/videos/{video_id}")(retrieve_video)
    app.get("/v1/videos/{video_id}/content")(download_video)
    app.delete("/v1/videos/{video_id}")(delete_video)
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a pipeline's folder, or its name on the Hugging Face Hub")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--device", default="auto", help="a PyTorch device, such as cuda:1 or cpu")
    parser.add_argument("--keep-seconds", type=int, default=3600, help="how long a finished video stays")
    args = parser.parse_args()

    jobs: dict[str, Job] = {}
    app = make_app(Model(args.model, args.device), jobs, args.keep_seconds)
    try:
        uvicorn.run(app, host=args.host, port=args.port, access_log=False, timeout_graceful_shutdown=1)
    finally:
        # Python waits for the worker before it exits.
        for job in jobs.values():
            job.cancelled = True


if __name__ == "__main__":
    main()
