import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import datafetch
from datafetch.render.report.box_formats import settled_formats, with_formats
from datafetch.render.report.parts import parts_of
from datafetch.render.report.pictures import BOX_COLOUR, picture_of
from datafetch.values.fields.roles import Kind
from tests.analysis.cases import detection
from tests.support import printed


class Table(Dataset):
    def __init__(self):
        self.feature_columns = ["age", "[bold]weight", "height"]
        self.rows = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], index // 5


@pytest.mark.parametrize("budget", ["64MB", "20kB"])
def test_the_table_gives_class_counts_and_column_names(budget, tmp_path):
    capture = datafetch.scan(DataLoader(Table(), 4), batches=3, budget=budget)
    capture.save(tmp_path / "scan.db")
    for text in printed(capture), printed(datafetch.load(tmp_path / "scan.db")):
        assert text.count("columns age, [bold]weight, height") == 1
        assert "classes 0: " in text
    assert "classes 0: 5, 1: 5, 2: 2" in printed(datafetch.peek(DataLoader(Table(), 12)))


def test_boxes_that_fit_two_formats_are_drawn_as_the_other_samples_say():
    def sample(box):
        image = np.zeros((64, 64, 3), "uint8")
        return parts_of([(("image",), image, Kind.IMAGE), (("bbox",), np.float32([box]), Kind.BOXES)])

    samples = [sample([4, 4, 20, 20]), sample([30, 40, 10, 10])]
    image, boxes = with_formats(samples[0], settled_formats(samples))
    picture = picture_of(image, boxes=[boxes], side=64)
    assert "bbox taken to be xywh" in picture.captions
    assert np.argwhere((np.asarray(picture.image) == BOX_COLOUR).all(axis=2)).max() * 64 // picture.image.width == 24


def test_the_report_draws_relative_centres(tmp_path):
    def make(image, boxes):
        return {"image": detection.pixels(image), "boxes": torch.from_numpy(detection.centres(boxes))}

    datafetch.peek(detection.detections(make)).export(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "taken to be relative cxcywh" in page
    assert "xyxy" not in page
