import importlib.util
import sys

import pytest
from torch.utils.data import DataLoader

import datafetch
from datafetch.values.containers import is_in_memory
from datafetch.values.packages import is_from, is_user_code, package_of

SOURCE = """
class Double:
    def __call__(self, row):
        return row * 2

class Rows:
    def __init__(self):
        self.steps = [Double()]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.steps[0](index)
"""


def imported(folder, name, monkeypatch, *, is_registered=True):
    path = folder.joinpath(*name.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    if is_registered:
        monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("is_registered", [True, False])
@pytest.mark.parametrize(
    "name", ["datasets", "datasets.coco", "timm", "monai.mine", "transformers.mine", "torch_utils"]
)
def test_a_local_module_is_the_users_whatever_its_name(tmp_path, monkeypatch, name, is_registered):
    module = imported(tmp_path, name, monkeypatch, is_registered=is_registered)
    assert package_of(module.Rows) == ""
    assert not is_registered or is_user_code(name)
    assert "Double (steps.0)" in {record.op for record in datafetch.peek(DataLoader(module.Rows(), 2)).records}


@pytest.mark.parametrize("prefix", ["", "third_party."])
def test_a_checkout_or_a_vendored_copy_of_a_library_is_the_library(tmp_path, monkeypatch, prefix):
    module = imported(tmp_path, f"{prefix}timm.data.auto_augment", monkeypatch)
    assert package_of(module.Double) == "timm"
    assert is_from(module.Double, "timm.data")
    assert not is_from(module.Double, "timm.dat")


@pytest.mark.parametrize("name", ["pandas.mine", "transformers.mine"])
def test_a_container_of_a_local_namesake_may_be_lazy(tmp_path, monkeypatch, name):
    assert not is_in_memory(imported(tmp_path, name, monkeypatch).Rows)
