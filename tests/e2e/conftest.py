import os
import signal
import tempfile
from pathlib import Path

import pytest
from harness import AGGREGATED, DISAGGREGATED, EMBEDDING_MODEL, MODEL, VISION_MODEL, Server, skip

pytest_plugins = ["kube", "seaweed"]


def pytest_configure(config):
    if not os.environ.get("DYNAMO_SNAPSHOT_DIR"):
        snapshots = tempfile.TemporaryDirectory(prefix="dynamo-snapshots-")
        config.add_cleanup(snapshots.cleanup)
        os.environ["DYNAMO_SNAPSHOT_DIR"] = snapshots.name
    # Under nohup or in a background job these are ignored, which programs inherit. A handler is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def cached_folder(model):
    """A model's folder in the Hugging Face cache."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
    repository = Path(os.environ.get("HF_HUB_CACHE") or Path(home) / "hub") / f"models--{model.replace('/', '--')}"
    weights = next(repository.glob("snapshots/*/model.safetensors"), None)
    if weights is None:
        skip(f"{model} is not in the Hugging Face cache")
    return weights.parent


@pytest.fixture(scope="session")
def real_model():
    return cached_folder(MODEL)


@pytest.fixture(scope="session")
def real_vision_model():
    return cached_folder(VISION_MODEL)


@pytest.fixture(scope="session")
def real_embedding_model():
    return cached_folder(EMBEDDING_MODEL)


@pytest.fixture(scope="session")
def aggregated(real_model):
    with Server(AGGREGATED) as server:
        yield server


@pytest.fixture(scope="session")
def disaggregated(real_model):
    with Server(DISAGGREGATED) as server:
        yield server


@pytest.fixture(params=["aggregated", "disaggregated"])
def shipped(request):
    """Each of the shipped graphs, as it is."""
    return request.getfixturevalue(request.param)
