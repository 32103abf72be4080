import json
import os
import shutil
import subprocess
import sysconfig

import pytest

from datafetch import compiled
from tests.support import ROOT, python

needs_compiled = pytest.mark.skipif(not compiled.folder_in_use(), reason="the C extension is not in use")

DESCRIBE = """
import numpy, datafetch
from datafetch import compiled

print(compiled.folder_in_use(), datafetch.describe(numpy.arange(9999, dtype="float32")).fields[0].max)
"""
RECORD = """
import json, sys, torch, datafetch
from datafetch import compiled
from torchvision import datasets, transforms as T

ops = [T.RandomResizedCrop(64), T.RandomApply([T.ColorJitter(0.5)]), T.ToTensor(), T.Normalize(0.5, 0.2)]
loader = torch.utils.data.DataLoader(datasets.ImageFolder(sys.argv[1], T.Compose(ops)), 8, shuffle=True)
loader = datafetch.wrap(loader)
torch.manual_seed(0)
with loader.data_fetcher.enable("stats"):
    list(loader)
records = [record.to_dict() for record in loader.data_fetcher.capture.records]
print(json.dumps([bool(compiled.folder_in_use()), records]))
"""


def has_compiler():
    """Whether the compiler that setuptools would call runs."""
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC")
    return subprocess.run(f"{compiler} --version", shell=True, capture_output=True, check=False).returncode == 0


@pytest.mark.skipif("DATAFETCH_PURE_PYTHON" in os.environ or not has_compiler(), reason="nothing is compiled")
def test_the_install_built_the_extension():
    assert compiled.folder_in_use() == ROOT / "datafetch", "Run `make test`, which builds it."


@pytest.mark.parametrize("content", [None, b"", b"not a library" * 100], ids=["missing", "empty", "broken"])
def test_numpy_does_the_work_where_the_extension_does_not_load(tmp_path, content):
    ignore = shutil.ignore_patterns("__pycache__", "_kernels.*")
    package = shutil.copytree(ROOT / "datafetch", tmp_path / "datafetch", ignore=ignore)
    if content is not None:
        (package / "_kernels.abi3.so").write_bytes(content)
    # An editable install would find the checkout's extension, so site-packages is searched without its .pth files.
    path = os.pathsep.join([str(tmp_path), sysconfig.get_path("platlib")])
    result = python("-S", "-c", DESCRIBE, cwd=tmp_path, env={"PYTHONPATH": path})
    assert (result.stdout, result.stderr) == ("None 9998.0\n", "")


@needs_compiled
def test_the_extension_and_numpy_record_the_same(photos):
    runs = [json.loads(python("-c", RECORD, photos, env={"DATAFETCH_PURE_PYTHON": pure}).stdout) for pure in "01"]
    (fast_is_compiled, fast), (pure_is_compiled, pure) = runs
    assert (fast_is_compiled, pure_is_compiled) == (True, False)
    assert len(fast) == len(pure) > 150
    for one, other in zip(fast, pure, strict=True):
        fields, others = (record.pop("summary")["fields"] for record in (one, other))
        assert one | {"duration": 0} == other | {"duration": 0}
        for field, twin in zip(fields, others, strict=True):
            for name in ("mean", "std"):
                assert field.pop(name, 0) == pytest.approx(twin.pop(name, 0), rel=1e-4, abs=1e-5)
            assert field == twin
