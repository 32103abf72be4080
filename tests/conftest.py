import gc
import logging
import multiprocessing
import os
import sys

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Most tests give their workers local functions. From Python 3.14 on, the default start method cannot pass those on.
if sys.platform == "linux":
    multiprocessing.set_start_method("fork", force=True)

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    # Or else each full collection, in every forked worker too, walks all that the libraries have imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    from tests.support import seed

    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    seed()
    yield
    # `seed_everything` leaves these behind, and they would give all ranks of a later test one seed.
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
    # An iterator that a traceback holds is collected during some later test, and torch then waits ten seconds.
    if multiprocessing.active_children():
        for found in gc.get_objects():
            if "MultiProcessingDataLoaderIter" in type(found).__name__:
                found._shutdown_workers()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """An ImageFolder of 24 real JPEGs in four classes."""
    from datafetch.cli.demo import write_photos

    root = tmp_path_factory.mktemp("photos")
    write_photos(root, per_class=6)
    return root
