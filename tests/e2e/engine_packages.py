"""Runs chosen modules of the engines' released wheels, without installing them or what they depend on."""

import builtins
import copy
import importlib.util
import sys
import types
import zipfile
from unittest.mock import MagicMock

import pydantic
import pydantic_core
from harness import ROOT, skip

INSTALLED = {"msgspec", "openai", "pydantic", "pydantic_core", "regex", "typing_extensions", "zmq"}
VOCABULARY_SIZE = 49152


class Placeholder(type):
    """Whatever is imported from a module that is not run. It serves as a type, and no value is of that type."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return placeholder(name)

    def __getitem__(cls, _arguments):
        return cls

    def __call__(cls, *_arguments, **_keywords):
        return MagicMock()


def placeholder(name):
    def schema(kind, _source, _handler):
        return pydantic_core.core_schema.is_instance_schema(kind)

    return Placeholder(name, (), {"__get_pydantic_core_schema__": classmethod(schema)})


class Wheel:
    """Runs the modules whose names start with one of `real`. They stay apart from those of any other wheel."""

    def __init__(self, release, real):
        path = next((ROOT / ".cache/wheels").glob(f"{release}-*.whl"), None)
        if path is None or not all(map(importlib.util.find_spec, INSTALLED)):
            skip(f"{release} needs scripts/fetch-engine-wheels.sh and the packages of scripts/requirements/engines.txt")
        self.archive, self.real, self.modules = zipfile.ZipFile(path), tuple(real), {}
        self.prefix = release.replace(".", "_")

    def __getitem__(self, name):
        if name in self.modules:
            return self.modules[name]
        module = self.modules[name] = types.ModuleType(f"{self.prefix}.{name}")
        source = self.source_of(name)
        if source is None:
            module.__getattr__ = lambda member: self.member_of(name, member)
            return module
        # Dataclasses, msgspec and pydantic look a class's module up there.
        sys.modules[module.__name__] = module
        module.__builtins__ = {**vars(builtins), "__import__": self.import_from}
        module.__package__ = name if source.endswith("__init__.py") else name.rpartition(".")[0]
        exec(compile(self.archive.read(source), source, "exec"), vars(module))
        return module

    def source_of(self, name):
        stem = name.replace(".", "/")
        files = (f"{stem}.py", f"{stem}/__init__.py") if name.startswith(self.real) else ()
        return next((file for file in files if file in self.archive.NameToInfo), None)

    def member_of(self, name, member):
        if member.startswith("__"):
            raise AttributeError(member)
        return self[f"{name}.{member}"] if self.source_of(f"{name}.{member}") else placeholder(member)

    def import_from(self, name, scope=None, _locals=None, members=(), level=0):
        if level > 0:
            name = importlib.util.resolve_name("." * level + name, scope["__package__"])
        top = name.partition(".")[0]
        if top in INSTALLED or top in sys.stdlib_module_names:
            return __import__(name, fromlist=members)
        return self[name if members else top]


class Vllm:
    """`read` parses a body as the server does, and fails on a field that the server would ignore."""

    kind = "vllm"

    def __init__(self, version):
        self.version = version
        modules = [
            "distributed.kv_events",
            "renderers.chat_utils",
            "entrypoints.generate.base.protocol",
            "entrypoints.openai.chat_completion.protocol",
            "entrypoints.openai.completion.protocol",
            "entrypoints.openai.utils",
            "entrypoints.serve.engine.protocol",
            "envs",
            "exceptions",
            "sampling_params",
            "utils.collection_utils",
            "v1.serial_utils",
        ]
        self.wheel = Wheel(f"vllm-{version}", [f"vllm.{name}" for name in modules])
        self.events = self.wheel["vllm.distributed.kv_events"]

    def read(self, path, body):
        """Returns the request, and the sampling parameters that the engine makes of it."""
        if path == "/v1/completions":
            kind = self.wheel["vllm.entrypoints.openai.completion.protocol"].CompletionRequest
        else:
            assert path == "/v1/chat/completions"
            kind = self.wheel["vllm.entrypoints.openai.chat_completion.protocol"].ChatCompletionRequest
        request = parsed(kind, body)
        return request, request.to_sampling_params(request.max_tokens, {})

    def stored(self, hashes, parent, tokens, size, salt=None):
        extras = salt and [(salt,), *[None] * (len(hashes) - 1)]
        return self.events.BlockStored(hashes, parent, tokens, size, None, "GPU", None, extras)

    def removed(self, hashes):
        return self.events.BlockRemoved(hashes, "GPU")


class Sglang:
    kind = "sglang"

    def __init__(self, version):
        self.version = version
        modules = [
            "api.v1.api_types",
            "srt.disaggregation.kv_events",
            "srt.entrypoints.api_contract",
            "srt.entrypoints.openai.protocol",
            "srt.environ",
            "srt.lora.lora_registry",
            "srt.managers.io_struct",
            "srt.sampling.sampling_params",
            "srt.utils.field_validators",
        ]
        self.wheel = Wheel(f"sglang-{version}", [f"sglang.{name}" for name in modules])
        self.events = self.wheel["sglang.srt.disaggregation.kv_events"]

    def read(self, path, body):
        if path == "/generate":
            if self.wheel.source_of(contract := "sglang.srt.entrypoints.api_contract"):
                error = self.wheel[contract].generate_contract_error(body)
                assert error is None, error
            request = parsed(self.wheel["sglang.srt.managers.io_struct"].GenerateReqInput, body)
            fields = request.sampling_params
        else:
            assert path == "/v1/chat/completions"
            request = parsed(self.wheel["sglang.srt.entrypoints.openai.protocol"].ChatCompletionRequest, body)
            fields = request.to_sampling_params([], {})
        sampling = self.wheel["sglang.srt.sampling.sampling_params"].SamplingParams(**fields)
        sampling.verify(VOCABULARY_SIZE)
        return request, sampling

    def read_abort(self, body):
        return parsed(self.wheel["sglang.srt.managers.io_struct"].AbortReq, body)

    def stored(self, hashes, parent, tokens, size, salt=None):
        return self.events.BlockStored(hashes, parent, tokens, size, None, **({"cache_salt": salt} if salt else {}))

    def removed(self, hashes):
        return self.events.BlockRemoved(hashes)


def parsed(kind, body):
    if hasattr(kind, "__struct_fields__"):
        return kind(**body)
    return pydantic.TypeAdapter(kind).validate_python(copy.deepcopy(body), extra="forbid")
