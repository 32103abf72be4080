"""Pretrained models for the few tests that need one. All others run with the hub switched off."""

import os
import subprocess
import sys

import pytest

_DOWNLOAD = "import sys, huggingface_hub as hub; [hub.hf_hub_download(sys.argv[1], name) for name in sys.argv[2:]]"


def downloaded(repository, *files):
    """Put some files of a model into the cache, unless they are there, and return the model's name."""
    hub = pytest.importorskip("huggingface_hub")
    if not all(isinstance(hub.try_to_load_from_cache(repository, name), str) for name in files):
        # The library reads the switch once, as it is imported.
        online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
        subprocess.run([sys.executable, "-c", _DOWNLOAD, repository, *files], env=online, check=True)
    return repository
