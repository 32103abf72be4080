"""Every Python example of the manual runs, with the names that it leaves to the reader."""

import re
import sys

import lightning
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from tests.support import ROOT
from tests.training import module_of, trainer
from tools import api_page

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 4))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, photos, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "photos").symlink_to(photos)
    dataset, model = (
        ImageFolder(photos, T.Compose([T.CenterCrop(8), T.ToTensor(), T.Normalize(0.5, 0.5)])),
        Classifier(),
    )
    loader = DataLoader(dataset, 8, shuffle=True)
    names = {"datafetch": datafetch, "lightning": lightning, "sys": sys, "loader": loader, "model": model}
    names |= {"datamodule": module_of(train=loader, val=DataLoader(dataset, 8)), "trainer": trainer()}
    names |= {
        "DataLoader": DataLoader,
        "criterion": torch.nn.CrossEntropyLoss(),
        "optimizer": model.configure_optimizers(),
    }
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if file := re.match(r"# (\w+\.py)\n", example):
            (tmp_path / file[1]).write_text(example)
        else:
            exec(example, names)


def test_every_public_name_has_a_docstring():
    undocumented = [
        name if entry.name == name else f"{name}.{entry.name}"
        for items in api_page.sections().values()
        for name, item in items.items()
        for entry in api_page.entries(name, item)
        if not entry.doc
    ]
    assert undocumented == []


def test_the_api_page_is_current():
    is_current = api_page.PATH.read_text(encoding="utf-8") == api_page.page()
    assert is_current, "docs/api.md is out of date. Run `make docs`, or `python -m tools.api_page`."
