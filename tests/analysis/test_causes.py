"""Each slow pipeline spends nearly all of its time on its fault, so these are no tests of speed."""

import json
import linecache

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, signal
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.transforms import v2

import datafetch
from datafetch.api.peek import timed
from tests.analysis.cases.tokens import Rows
from tests.analysis.material import Made, photos
from tests.support import printed


def numbers(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def an_index_is_parsed_for_each_sample(slow, folder):
    path = folder / "index.json"
    path.write_text(json.dumps({str(at): [at, at + 1.5] for at in range(5000)}))
    once = json.loads(path.read_text())

    def load(at):
        if not slow:
            return np.array(once[str(at)])
        with open(path) as file:
            index = json.load(file)  # culprit
        return np.array(index[str(at)])

    return Rows(range(48), load)


def a_file_is_read_whole_within_one_expression(slow, folder):
    np.savetxt(path := folder / "table.txt", table := numbers(500, 8))

    def load(at):
        return np.loadtxt(path)[at] if slow else table[at]  # culprit

    return Rows(range(48), load)


def a_window_is_designed_for_each_sample(slow, _):
    once = signal.windows.dpss(2000, 2.5)

    def load(wave):
        window = signal.windows.dpss(2000, 2.5) if slow else once  # culprit
        return wave * window

    return Rows(numbers(48, 2000), load)


def a_whole_recording_is_filtered_for_one_window(slow, _):
    def load(wave):
        start = np.random.randint(50_000)
        wave = wave if slow else wave[start : start + 2000]
        smooth = ndimage.gaussian_filter1d(wave, 6)  # culprit
        return smooth[start : start + 2000] if slow else smooth

    return Rows(numbers(32, 60_000), load)


def an_archive_unpacks_all_rows_for_one(slow, folder):
    np.savez_compressed(folder / "rows.npz", rows=numbers(2000, 32))
    store = np.load(folder / "rows.npz")
    store = store if slow else dict(store)

    def load(at):
        return store["rows"][at].astype("float16")  # culprit

    return Rows(range(48), load)


def a_large_photo_is_decoded_for_a_thumbnail(slow, folder):
    for at, photo in enumerate(photos(24)):
        Image.fromarray(photo).resize((1024, 1024)).save(folder / f"{at}.jpg")

    def load(path):
        image = Image.open(path)
        if not slow:
            image.draft("RGB", (96, 96))
        pixels = np.array(image)  # culprit
        return pixels[:: len(pixels) // 128, :: len(pixels) // 128].copy()

    return Rows(sorted(folder.glob("*.jpg")), load)


def a_blur_comes_before_the_crop(slow, _):
    steps = [v2.GaussianBlur(9), v2.RandomCrop(48)][:: 1 if slow else -1]
    return Made([torch.from_numpy(one).permute(2, 0, 1).repeat(1, 4, 4) for one in photos(24)], v2.Compose(steps))


def an_array_goes_through_a_list(slow, _):
    def load(frames):
        return torch.tensor(frames.tolist()) if slow else torch.from_numpy(frames)  # culprit

    return Rows(numbers(32, 200, 80), load)


def a_frame_is_read_by_rows(slow, _):
    frame = pytest.importorskip("pandas").DataFrame(numbers(64, 12)).assign(site="north")

    class Table(Dataset):
        def __init__(self):
            self.table = frame if slow else frame.drop(columns="site").to_numpy(copy=True)

        def __len__(self):
            return len(self.table)

        def __getitem__(self, index):
            if slow:
                return self.table.iloc[index].drop("site").to_numpy("float32")  # culprit
            return self.table[index]

    return Table()


CAUSES = {
    an_index_is_parsed_for_each_sample: "repeated-work",
    a_file_is_read_whole_within_one_expression: "repeated-work",
    a_window_is_designed_for_each_sample: "repeated-work",
    a_whole_recording_is_filtered_for_one_window: "wasted-work",
    an_archive_unpacks_all_rows_for_one: "wasted-work",
    a_large_photo_is_decoded_for_a_thumbnail: "wasted-work",
    a_blur_comes_before_the_crop: "wasted-work",
    an_array_goes_through_a_list: "slow-copy",
    a_frame_is_read_by_rows: "row-by-row",
}


def profile(dataset):
    return timed(DataLoader(dataset, 4, shuffle=True), None, 50).profile()


def warnings_of(dataset):
    return [one for one in profile(dataset).findings if one.severity == "warning"]


@pytest.mark.parametrize("build", CAUSES)
def test_the_cause_is_named_at_its_line_and_its_repair_is_not(build, tmp_path):
    (finding,) = warnings_of(build(True, tmp_path))
    file, _, number = finding.line.rpartition(":")
    assert finding.code == CAUSES[build]
    assert "# culprit" in linecache.getline(file, int(number)) or finding.op.startswith("GaussianBlur")
    assert warnings_of(build(False, tmp_path)) == []


def a_median_filter(frames):
    return torch.from_numpy(ndimage.median_filter(frames, 5))


def mel_bands(frames):
    spectrum = np.abs(np.fft.rfft(np.tile(frames, 8)))
    return spectrum @ np.ones((spectrum.shape[1], 16))


def many_crops(frames):
    smooth = ndimage.gaussian_filter(frames, 3)
    crops = []
    for top in range(0, 200, 10):
        crop = smooth[top : top + 10]
        crops.append(crop)
    return np.stack(crops)


@pytest.mark.parametrize("load", [a_median_filter, mel_bands, many_crops])
def test_work_that_is_slow_but_needed_has_no_cause(load):
    assert profile(Rows(numbers(24, 200, 80), load)).findings == []


def test_quick_rows_are_only_a_hint_and_the_profile_shows_it():
    found = profile(TensorDataset(torch.from_numpy(numbers(64, 8))))
    assert [one.code for one in found.findings] == ["row-by-row"]
    assert "__getitems__" in printed(found)
    assert json.loads(json.dumps(found.to_dict()))["findings"][0]["code"] == "row-by-row"


def test_a_slow_line_never_fails_a_scan(tmp_path):
    assert datafetch.scan(DataLoader(an_array_goes_through_a_list(True, tmp_path), 4, shuffle=True)).check() == []
