"""Takes the place of SGLang's kernels, which are released for GPUs only. SGLang imports them even when it computes with
plain PyTorch. Any name can be imported from here, and calling it fails."""

import importlib.machinery
import sys

import torch

__path__ = []


class Absent(type):
    def __getattr__(cls, name):
        return __getattr__(name)

    def __call__(cls, *_arguments, **_keywords):
        raise NotImplementedError(f"{cls.__name__} of sgl_kernel needs a GPU")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Absent(name, (), {})


class Submodules:
    def find_spec(self, name, _path, _target=None):
        if name.startswith(f"{__name__}."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, _spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def seeded_noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The one kernel that a request with a seed needs. Any noise that follows from the seed and position will do."""
    rows = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = [torch.Generator().manual_seed(hash(row)) for row in rows]
    return torch.stack([torch.randint(2**32, columns.shape, generator=each) for each in generators])
