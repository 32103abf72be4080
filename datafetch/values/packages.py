"""Tell which library a class or function belongs to, by where its code lives.

A name is not enough: many projects have a `datasets.py` or a `torch_utils.py` of their own.
"""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType
from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = (_OURS, "<frozen ", sysconfig.get_path("stdlib") + os.sep)
# A file or folder that only the real library has. It tells a checkout or a vendored copy from a namesake.
_LANDMARKS = {
    "accelerate": "accelerator.py",
    "albumentations": "core/composition.py",
    "datasets": "arrow_dataset.py",
    "deepspeed": "runtime/engine.py",
    "grain": "_src",
    "kornia": "augmentation/container",
    "lightning": "fabric/fabric.py",
    "monai": "transforms/compose.py",
    "numba": "core/dispatcher.py",
    "omegaconf": "dictconfig.py",
    "pandas": "core/frame.py",
    "peft": "peft_model.py",
    "tensordict": "tensorclass.py",
    "timm": "data/auto_augment.py",
    "tokenizers": "implementations",
    "torch": "nn/modules/module.py",
    "torch_geometric": "data/hetero_data.py",
    "torchaudio": "compliance/kaldi.py",
    "torchdata": "stateful_dataloader",
    "torchvision": "transforms/autoaugment.py",
    "transformers": "tokenization_utils_base.py",
    "trl": "trainer/sft_trainer.py",
    "webdataset": "shardlists.py",
}


def package_of(code: Any) -> str:
    """The top-level package of the library that defines a class or function, or "" for the user's own."""
    return _library_module(code).partition(".")[0]


def is_from(code: Any, *packages: str) -> bool:
    """Whether one of these packages, such as "torch" or "torch.nn", defines a class or function."""
    return f"{_library_module(code)}.".startswith(tuple(f"{package}." for package in packages))


def is_user_code(module: str | None) -> bool:
    """Whether a module is neither ours, nor of the standard library, nor of an installed or a known library."""
    return not _name_in_library(str(module), _file_of(str(module)))


@functools.lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    """Whether a file is outside the standard library, the installed packages and datafetch."""
    return not file.startswith(_INSTALLED) and {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def is_our_file(file: str) -> bool:
    return file.startswith(_OURS)


def _library_module(code: Any) -> str:
    # A search asks about the classes of thousands of objects. A metaclass may leave its classes without a hash.
    return _cached_module(code) if isinstance(code, type) and type(code).__hash__ is not None else _module_of(code)


def _module_of(code: Any) -> str:
    module = str(getattr(code, "__module__", ""))
    # A function's own globals come first, as `sys.modules` may have another module under their name.
    for member in list(vars(code).values()) if isinstance(code, type) else [code]:
        if type(member) is FunctionType and member.__globals__.get("__name__") == module:
            return _name_in_library(module, member.__globals__.get("__file__"))
    return _name_in_library(module, _file_of(module))


_cached_module = functools.lru_cache(maxsize=1024)(_module_of)


def _file_of(module: str) -> str | None:
    """The file of a module or, for one inside a C extension, that of its package."""
    for name in (module, module.partition(".")[0]):
        # This wakes no lazy module.
        with suppress(AttributeError, KeyError):
            if file := object.__getattribute__(sys.modules[name], "__dict__")["__file__"]:
                return str(file)
    return None


@functools.lru_cache(maxsize=4096)
def _name_in_library(module: str, file: str | None) -> str:
    """A module's dotted name from its library's top-level package on, or "" if it is in no library."""
    parts = module.split(".")
    if file is None:
        return module if parts[0] in sys.stdlib_module_names else ""
    for folder in PurePath(file).parents:
        is_named_so = folder.name in _LANDMARKS and folder.name in parts
        if is_named_so and os.path.exists(folder / _LANDMARKS[folder.name]):
            return ".".join(parts[parts.index(folder.name) :])
    return "" if is_users_file(file) else module
