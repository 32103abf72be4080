"""Tables, series and sound, splits that are related, and samples that are never reached."""

import tempfile
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import signal
from scipy.io import wavfile
from sklearn.datasets import load_digits, load_wine
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset, Subset

from tests.analysis.cases.registry import fault, healthy
from tests.analysis.material import Made, data, photos
from tests.training import module_of


def split_at_random(dataset):
    return data(*loading.random_split(dataset, [0.75, 0.25], torch.Generator().manual_seed(0)), batch_size=16)


def split_in_order(dataset, gap=0):
    end = len(dataset) * 3 // 4
    return data(Subset(dataset, range(end)), Subset(dataset, range(end + gap, len(dataset))), batch_size=16)


def split(dataset, faulty, gap=0):
    return split_at_random(dataset) if faulty else split_in_order(dataset, gap)


def table(features, targets):
    return data(loading.TensorDataset(torch.tensor(np.float32(features)), torch.tensor(targets)), batch_size=16)


def wines():
    features, classes = load_wine(return_X_y=True)
    return features[::4], classes[::4]


def walk(length, channels=1):
    return np.random.default_rng(0).normal(size=(length, channels)).cumsum(axis=0).astype("float32")


class Windows(Dataset):
    def __init__(self, series, width=16, stride=1, ahead=1):
        self.series, self.width, self.stride, self.ahead = series, width, stride, ahead

    def __len__(self):
        return (len(self.series) - self.width - 1) // self.stride + 1

    def __getitem__(self, index):
        start = index * self.stride
        return self.series[start : start + self.width], self.series[start + self.width - 1 + self.ahead, :1]


@fault("split-mismatch")
def each_split_of_a_table_is_standardised_by_itself(faulty):
    train, val = wines()[0][::2], wines()[0][1::2]
    pairs = (train, train), (val, val if faulty else train)
    return data(*(Made(list(np.float32((part - by.mean(axis=0)) / by.std(axis=0)))) for part, by in pairs))


@fault("split-mismatch")
def each_period_of_a_series_is_scaled_to_its_own_range(faulty):
    train, val = np.split(np.float32(np.random.default_rng(0).normal(size=(100, 3))), [56])
    pairs = (train, train), (val, val if faulty else train)
    return data(*(Windows((part - by.min(axis=0)) / np.ptp(by, axis=0), 8) for part, by in pairs))


@fault("target-leak")
def the_class_column_stays_among_the_features(faulty):
    features, classes = wines()
    return table(np.column_stack([features, *[(classes - 1) / 0.8] * faulty]), classes)


@fault("target-leak")
def the_class_is_one_hot_among_the_features(faulty):
    features, classes = wines()
    return table(np.column_stack([features, np.eye(3)[classes if faulty else np.arange(len(classes)) % 3]]), classes)


@fault("target-leak")
def the_target_is_the_logarithm_of_a_feature(faulty):
    features, _ = wines()
    return table(features if faulty else features[:, :-1], np.float32(np.log1p(features[:, -1])))


@fault("target-leak")
def a_window_ends_on_its_target(faulty):
    return data(Windows(walk(64, 3), ahead=0 if faulty else 1))


@healthy
def a_lagged_total_predicts_the_total():
    totals = np.random.default_rng(0).uniform(1, 2, 60).cumsum()
    return table(np.column_stack([totals[:-1], walk(59, 3)]), np.float32(totals[1:]))


@healthy
def a_sine_is_forecast():
    return data(Windows(np.float32(np.sin(np.arange(64) * np.pi / 8))[:, None]))


@healthy
def an_autoencoder_has_its_input_as_target():
    return table(wines()[0], np.float32(wines()[0]))


@fault("group-leak")
def windows_are_split_at_random(faulty):
    return split(Windows(walk(80, 2)), faulty)


@fault("group-leak")
def half_overlapping_windows_with_channels_first_are_split_at_random(faulty):
    series = np.random.default_rng(0).normal(size=(3, 65 * 32)).astype("float32")
    return split(Made([(series[:, 32 * at : 32 * at + 64], at % 3) for at in range(64)]), faulty)


@healthy
def a_short_validation_period_looks_far_back():
    return split_in_order(Windows(walk(110), width=48))


@healthy
def windows_share_only_their_calendar():
    series = np.column_stack([walk(150), np.arange(150) % 24, np.arange(150) % 7]).astype("float32")
    return split_in_order(Windows(series, stride=2), gap=8)


def as_input(image):
    return torch.from_numpy(image.copy()).permute(2, 0, 1) / 255


@fault("group-leak")
def frames_of_clips_are_split_at_random(faulty):
    clips = photos(12, height=72, width=72)
    return split(Made([as_input(clip[at : at + 64, at // 2 :][:, :64]) for clip in clips for at in range(5)]), faulty)


@fault("group-leak")
def flipped_and_dimmed_copies_are_made_before_the_split(faulty):
    copies = [copy for one in photos(20) for copy in (one, one[:, ::-1], np.rot90(one) // 2)]
    return split(Made(list(map(as_input, copies))), faulty)


@fault("group-leak")
def jittered_rows_are_made_before_the_split(faulty):
    features = np.random.default_rng(1).permutation(wines()[0])[:32].repeat(3, axis=0)
    features += np.random.default_rng(0).normal(size=features.shape) * features.std(axis=0) / 20
    return split(Made(list(np.float32(features))), faulty)


@healthy
def digits_resemble_each_other():
    digits = load_digits()
    return split_at_random(Made(list(zip(np.float32(digits.images[:160, None] / 16), digits.target, strict=False))))


@healthy
def drawn_squares_resemble_each_other():
    rng = np.random.default_rng(0)
    images = np.float32(rng.normal(0, 0.1, (128, 1, 32, 32)))
    for image, (top, left) in zip(images, rng.integers(22, size=(128, 2)), strict=True):
        image[:, top : top + 10, left : left + 10] += 1
    return split_at_random(Made(list(images)))


@healthy
def each_class_is_a_tight_cluster():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(12, 16))
    return split_at_random(
        Made([(np.float32(centres[at % 12] + rng.normal(0, 0.05, 16)), at % 12) for at in range(72)])
    )


class Visits(Dataset):
    def __init__(self, column):
        features = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
        self.frame = pytest.importorskip("pandas").DataFrame({"features": list(features), column: np.arange(48) // 4})

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return self.frame["features"].iloc[index], index % 2


@fault("group-leak")
def patients_are_known_only_to_the_table(faulty):
    return split(Visits("PatientID"), faulty)


@healthy
def a_recommender_knows_its_users():
    return split_at_random(Visits("user_id"))


class Files(Dataset):
    def __init__(self, count):
        self.folder = tempfile.TemporaryDirectory()
        self.paths = [Path(self.folder.name) / f"{at}.wav" for at in range(count)]

    def __len__(self):
        return len(self.paths)


class Clips(Files):
    def __init__(self, rates, read, **attributes):
        super().__init__(12)
        vars(self).update(attributes, read=read)
        for at, path in enumerate(self.paths):
            rate, rng = rates[at % len(rates)], np.random.default_rng(at)
            hum = np.sin(np.arange(rate // 4) / rate * 2 * np.pi * rng.uniform(150, 300)) + rng.normal(
                0, 0.02, rate // 4
            )
            wavfile.write(path, rate, np.int16(hum * 20_000))

    def __getitem__(self, index):
        sound = self.read(self.paths[index])
        return torch.tensor(sound[:2000] / 32768, dtype=torch.float32)


@fault("sample-rate", indices=[2, 5, 8, 11])
def clips_of_two_rates_are_cut_to_one_length(faulty):
    def read(path):
        with wave.open(str(path)) as file:
            rate, sound = file.getframerate(), np.frombuffer(file.readframes(10**6), "<i2")
        return sound if faulty else signal.resample_poly(np.float32(sound), 16_000, rate)

    return data(Clips((16_000, 16_000, 44_100), read))


@fault("sample-rate")
def clips_are_not_at_the_rate_that_the_dataset_says(faulty):
    return data(Clips((8000,), lambda path: wavfile.read(path)[1][:2000], sample_rate=16_000 if faulty else 8000))


@fault("sample-rate", indices=[2, 5, 8, 11])
def all_clips_are_resampled_by_one_factor(faulty):
    def read(path):
        rate, sound = wavfile.read(path)
        return signal.resample_poly(np.float32(sound), 16_000, 48_000 if faulty else rate)

    return data(Clips((48_000, 48_000, 32_000), read))


@fault("sample-rate", indices=[2, 5, 8, 11])
def flac_clips_of_two_rates(faulty):
    soundfile = pytest.importorskip("soundfile")

    def read(path):
        sound, rate = soundfile.read(path, dtype="int16")
        return sound if faulty else signal.resample_poly(np.float32(sound), 16_000, rate)

    clips = Clips((16_000, 16_000, 44_100), read)
    for at, path in enumerate(clips.paths):
        clips.paths[at] = path.with_suffix(".flac")
        soundfile.write(clips.paths[at], *soundfile.read(path))
    return data(clips)


@healthy
def one_statement_resamples_and_cuts():
    def read(path):
        rate, sound = wavfile.read(path)
        return signal.resample_poly(np.float32(sound), 16_000, rate)[:2000]

    return data(Clips((16_000, 8000, 48_000), read, sample_rate=16_000))


class Counted(Dataset):
    def __init__(self, length, **attributes):
        self.features, self.measure = np.float32(wines()[0]), length
        vars(self).update(attributes)

    def __len__(self):
        return self.measure(self)

    def __getitem__(self, index):
        return torch.from_numpy(self.features[index] / 1000)


@fault("dropped-samples")
def the_length_counts_batches(faulty):
    return data(Counted(lambda self: len(self.features) // (8 if faulty else 1)))


@fault("dropped-samples")
def the_length_counts_columns(faulty):
    return data(Counted(lambda self: self.features.shape[1 if faulty else 0]))


@healthy
def the_length_is_limited_for_a_quick_run():
    return data(Counted(lambda self: self.max_samples, max_samples=13))


def rows(count=40, seed=0):
    return Made(list(np.random.default_rng(seed).normal(size=(count, 4)).astype("float32")))


@fault("dropped-samples", indices=list(range(3, 40)))
def a_sampler_has_a_weight_for_each_class(faulty):
    return data(rows(), sampler=loading.WeightedRandomSampler([1, 2, 3] if faulty else [1, 2] * 20, 40))


@fault("dropped-samples", indices=[16, 17, 18, 19])
def validation_drops_its_last_batch(faulty):
    return module_of(
        train=DataLoader(rows(42), 8, shuffle=True, drop_last=True), val=DataLoader(rows(20, 1), 8, drop_last=faulty)
    )


@fault("dropped-samples")
def validation_is_smaller_than_a_batch(faulty):
    return module_of(train=DataLoader(rows(), 8, shuffle=True), val=DataLoader(rows(5, 1), 8, drop_last=faulty))


@fault("dropped-samples", indices=list(range(10, 40)))
def a_sampler_of_ones_own_shuffles_the_batch_numbers(faulty):
    class Shuffled(loading.Sampler):
        def __iter__(self):
            return iter(torch.randperm(10 if faulty else 40).tolist())

    return data(rows(), sampler=Shuffled(), batch_size=4)


@healthy
def splits_are_samplers_of_one_dataset():
    dataset = rows()
    return module_of(
        train=DataLoader(dataset, 8, sampler=loading.SubsetRandomSampler(range(30))),
        val=DataLoader(dataset, 8, sampler=range(30, 36)),
    )


@healthy
def each_epoch_draws_a_part():
    return data(rows(), sampler=loading.RandomSampler(range(40), num_samples=16))


class Sharded(loading.IterableDataset):
    def __init__(self, times):
        self.rows, self.times = rows().rows, times

    def __iter__(self):
        worker, mine = loading.get_worker_info(), self.rows
        for _ in range(self.times):
            mine = mine[worker.id :: worker.num_workers]
        return (mine[at] for at in torch.randperm(len(mine)))


@fault("dropped-samples")
def a_stream_is_sharded_twice(faulty):
    return data(Sharded(1 + faulty), num_workers=2)
