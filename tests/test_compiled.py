import json
import os
import shutil

import pytest

from datafetch import compiled
from tests.support import ROOT, python

needs_compiled = pytest.mark.skipif(not compiled.folder_in_use(), reason="the compiled modules are not in use")

WHERE = "import datafetch.values.walk as walk; print(walk.__file__.rpartition('.')[2])"
FIRST = """
import importlib, os, sys, torch

for name in sys.argv[1:]:
    if not os.fork():
        importlib.import_module(f"datafetch.{name}")
        os._exit(0)
    assert os.wait()[1] == 0, name
"""
RECORD = """
import json, sys, torch, datafetch
from torchvision import datasets, transforms as T

ops = [T.RandomResizedCrop(64), T.RandomApply([T.ColorJitter(0.5)]), T.ToTensor(), T.Normalize(0.5, 0.2)]
loader = torch.utils.data.DataLoader(datasets.ImageFolder(sys.argv[1], T.Compose(ops)), 8, shuffle=True)
loader = datafetch.wrap(loader)
for level in ("light", "stats"):
    torch.manual_seed(0)
    with loader.data_fetcher.enable(level):
        list(loader)
logs = [(log.prints, log.finite, repr(log.generators["torch"])) for log in loader.data_fetcher._store.logs]
records = [record.to_dict() for record in loader.data_fetcher.capture.records]
print(json.dumps([datafetch.recording.recorder.__file__, logs, records]))
"""


@pytest.mark.skipif("DATAFETCH_PURE_PYTHON" in os.environ or not shutil.which("cc"), reason="nothing is compiled")
def test_the_install_compiled_the_sources_as_they_are_now():
    assert compiled.folder_in_use(), "Run `make test`, which compiles them again."


@needs_compiled
def test_an_edited_source_is_not_shadowed_and_half_a_build_is_not_used(tmp_path):
    package = shutil.copytree(ROOT / "datafetch", tmp_path / "datafetch", ignore=shutil.ignore_patterns("__pycache__"))

    def suffix():
        return python("-c", WHERE, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}).stdout.strip()

    assert suffix() != "py"
    for name in ("tap/recorder.py", "values/native_grid.pxi"):
        source = (package / name).read_bytes()
        (package / name).write_bytes(source + b"\n")
        assert suffix() == "py"
        (package / name).write_bytes(source)
    next(package.glob("_built_*/tap/fetch.*")).unlink()
    assert suffix() == "py"


@needs_compiled
def test_each_compiled_module_can_be_the_first_to_be_imported():
    """They import each other for their types too, which the import linter cannot see."""
    result = python("-c", FIRST, *(module.replace("/", ".") for module in (*compiled.MODULES, "tap/swap")))
    assert result.returncode == 0, result.stderr


@needs_compiled
def test_compiled_and_pure_python_record_the_same(photos):
    runs = [json.loads(python("-c", RECORD, photos, env={"DATAFETCH_PURE_PYTHON": pure}).stdout) for pure in "01"]
    (fast_file, fast_logs, fast), (pure_file, pure_logs, pure) = runs
    assert (fast_file.endswith(".py"), pure_file.endswith(".py")) == (False, True)
    assert fast_logs == pure_logs
    assert len(fast) == len(pure) > 300
    for one, other in zip(fast, pure, strict=True):
        fields, others = (record.pop("summary")["fields"] for record in (one, other))
        assert one | {"duration": 0} == other | {"duration": 0}
        for field, twin in zip(fields, others, strict=True):
            for name in ("mean", "std"):
                assert field.pop(name, 0) == pytest.approx(twin.pop(name, 0), rel=1e-4, abs=1e-5)
            assert field == twin
