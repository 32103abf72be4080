"""Faults of randomness, of order, and between splits."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.preprocessing import LabelEncoder
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info
from torchvision import transforms as T

from tests.analysis.cases.registry import albumentations, fault, healthy, monai, on_device, pcm
from tests.analysis.material import (
    IMAGENET,
    Keywords,
    Labelled,
    Made,
    chain,
    data,
    encode,
    photos,
    sounds,
    texts,
    wines,
)

# randomness and order


def add_noise(wave):
    return wave + torch.from_numpy(np.random.normal(0, 0.01, len(wave))).float()


@fault("repeated-randomness", "add_noise")
def worker_init_fn_seeds_by_id(bad):
    seed = (lambda worker: np.random.seed(worker)) if bad else (lambda _: np.random.seed(torch.initial_seed() % 2**32))
    return data(Labelled(sounds(), chain(pcm, add_noise)), num_workers=2, worker_init_fn=seed)


@fault("repeated-randomness", "RandomCrop")
def albumentations_is_copied_to_workers(bad):
    A = albumentations()

    def seed(worker):
        get_worker_info().dataset.transform.set_random_seed(get_worker_info().seed % 2**32)

    dataset = Keywords([{"image": one} for one in photos()], A.Compose([A.RandomCrop(32, 32), A.HorizontalFlip()]))
    return data(dataset, num_workers=2, worker_init_fn=None if bad else seed)


@fault("repeated-randomness", "add_noise")
def getitem_seeds_by_index(bad):
    class Seeds(Made):
        def __getitem__(self, index):
            if bad:
                np.random.seed(index)
            return super().__getitem__(index)

    return data(Seeds(sounds(), chain(pcm, add_noise)))


@healthy
def fixed_albumentations_in_workers():
    A = albumentations()
    ops = A.Compose([A.Resize(32, 32), A.CenterCrop(24, 24), A.Normalize()])
    return data(*(Keywords([{"image": one} for one in photos(seed=seed)], ops) for seed in (0, 1)), num_workers=2)


class Lines(IterableDataset):
    def __init__(self, order, transform=encode):
        self.order, self.lines, self.transform = order, texts(64), transform

    def __iter__(self):
        return (self.transform(line[:20]) for line in self.order(self.lines, get_worker_info()))


def shuffled(lines):
    return random.sample(lines, len(lines))


@fault("duplicated-samples")
def workers_shard_after_shuffling(bad):
    def order(lines, worker):
        return shuffled(lines)[worker.id :: 2] if bad else shuffled(lines[worker.id :: 2])

    return data(Lines(order), num_workers=2)


@healthy
def a_stream_samples_with_replacement():
    return data(Lines(lambda lines, _: random.choices(lines, k=64)), num_workers=2)


@fault("fixed-order")
def a_stream_shuffles_with_a_constant(bad):
    return data(Lines(lambda lines, _: random.Random(0).sample(lines, 64) if bad else shuffled(lines)))


@fault("fixed-order")
def nobody_shuffles(bad):
    return data(Labelled(sounds(), pcm), shuffle=not bad)


@fault("sorted-labels")
def a_small_shuffle_buffer(bad):
    rows, labels = wines()

    class Buffered(IterableDataset):
        def __iter__(self):
            order = np.argsort(np.arange(len(rows)) + np.random.uniform(0, 10 if bad else 10_000, len(rows)))
            return ({"features": rows[at], "label": int(labels[at])} for at in order)

    return data(Buffered())


def sorted_as(form, make):
    def build(bad):
        rows = [make(row, text, int(label)) for row, label, text in zip(*wines(), texts(178, 30, 200), strict=True)]
        return data(Made(rows), shuffle=not bad)

    build.__name__ = f"classes_are_sorted_as_{form}"
    return fault("sorted-labels")(build)


sorted_as("one_hot_rows", lambda row, text, label: (row, torch.eye(3)[label]))
sorted_as("floats", lambda row, text, label: (row, torch.tensor([float(label)])))
sorted_as("the_last_of_three", lambda row, text, label: (row, row > 1, label))
sorted_as("the_first_of_two", lambda row, text, label: (label, text))


@healthy
def rare_classes_and_length_buckets():
    rows = sorted(((encode(text), len(text.encode())) for text in texts(96)), key=lambda row: row[1])

    class Buckets:
        def __iter__(self):
            return iter(shuffled([list(range(at, at + 8)) for at in range(0, 96, 8)]))

    return data(Made(rows), batch_sampler=Buckets(), batch_size=1, shuffle=False, collate_fn=list)


# the dataset and its splits


@fault("mutated-dataset", "centre")
def an_op_edits_a_stored_row(bad):
    def centre(row):
        return row.sub_(1) if bad else row - 1

    return data(Subset(Labelled(torch.from_numpy(wines()[0]), centre), range(0, 170, 2)), num_workers=2)


@fault("mutated-dataset")
def getitem_edits_a_stored_dict(bad):
    class Edits(Made):
        def __getitem__(self, index):
            sample = self.rows[index] if bad else dict(self.rows[index])
            sample["audio"] = sample["audio"] * 0.9
            return sample

    return data(Edits([{"audio": pcm(wave)} for wave in sounds()]))


@fault("mutated-dataset", "mul_")
def an_op_edits_a_hidden_cache(bad):
    cache, waves = {}, sounds()

    def load(at):
        wave = cache.setdefault(at, pcm(waves[at]))
        return wave if bad else wave.clone()

    def mul_(wave):
        return wave.mul_(0.9)

    return data(Made(range(32), mul_, load))


@healthy
def a_cache_fills_up():
    class Caches(Made):
        def __getitem__(self, index):
            if self.cache[index] is None:
                self.cache[index] = pcm(self.rows[index])
            self.visits[index] += 1
            return self.transform(self.cache[index].clone())

    dataset = Caches(sounds(), torch.Tensor.neg_)
    dataset.cache, dataset.visits = [None] * 32, np.zeros(32)
    return data(dataset)


@fault("random-eval", "add_noise")
def validation_gets_noise(bad):
    return data(Labelled(sounds(), chain(pcm, add_noise)), Labelled(sounds(seed=1), chain(pcm, *[add_noise] * bad)))


@fault("random-eval")
def getitem_crops_validation_at_random(bad):
    def crop(wave):
        return pcm(wave)[random.randrange(500) :][:1000]

    return data(Labelled(sounds(), make=crop), Labelled(sounds(seed=1), make=crop if bad else pcm))


@fault("random-eval")
def the_device_augments_every_split(bad):
    module = data(Labelled(sounds(), pcm), Labelled(sounds(seed=1), pcm))
    return on_device(module, lambda batch: [F.dropout(batch[0], 0.1, bad or module.trainer.training), batch[1]])


@fault("random-eval", "drop_words")
def validation_loses_words(bad):
    def drop_words(text):
        return " ".join(word for word in text.split() if random.random() > 0.1)

    lines = texts(96)
    return data(Labelled(lines[:48], drop_words), Labelled(lines[48:], drop_words if bad else str.strip))


@healthy
def samples_are_lone_numbers():
    rows = [(at, at * 7 % 40, at % 5 / 2) for at in range(120)]
    return data(Made(rows[:80]), Made(rows[80:]))


@healthy
def validation_noise_is_seeded_by_index():
    class Denoising(Made):
        def __getitem__(self, index):
            noise = torch.randn(2000, generator=torch.Generator().manual_seed(index))
            return self.transform(self.rows[index]) + 0.01 * noise

    return data(Made(sounds(), chain(pcm, add_noise)), Denoising(sounds(seed=1), pcm))


@fault("split-mismatch", "Normalize")
def splits_use_other_constants(bad):
    def ops(*constants):
        return chain(T.ToTensor(), T.Normalize(*constants))

    return data(Labelled(photos(), ops(*IMAGENET)), Labelled(photos(seed=1), ops(0.5, 0.5) if bad else ops(*IMAGENET)))


@fault("split-mismatch", "first")
def validation_keeps_channels_last(bad):
    def first(image):
        return image.transpose(2, 0, 1)

    return data(
        Labelled(photos(), chain(np.float32, first)), Labelled(photos(seed=1), chain(np.float32, *[first] * (not bad)))
    )


@fault("split-mismatch", "to_bgr")
def only_training_is_bgr(bad):
    def to_bgr(image):
        return image[..., ::-1].copy()

    return data(
        Labelled(photos(), chain(to_bgr, T.ToTensor())),
        Labelled(photos(seed=1), chain(*[to_bgr] * (not bad), T.ToTensor())),
    )


@fault("split-mismatch")
def a_table_is_scaled_for_training_only(bad):
    rows = wines()[0]
    scaled = (rows - rows.mean(0)) / rows.std(0)
    return data(Labelled(scaled[::2]), Labelled((rows if bad else scaled)[1::2]))


@healthy
def validation_has_other_sizes_and_crops():
    finish = chain(T.ToTensor(), T.Normalize(*IMAGENET))
    train = chain(T.ToPILImage(), T.RandomResizedCrop(32), T.ColorJitter(0.8, 0.8, 0.8), T.RandomGrayscale(), finish)
    val = chain(T.ToPILImage(), T.FiveCrop(48), lambda crops: torch.stack([finish(crop) for crop in crops]))
    return data(Labelled(photos(), train), Labelled(photos(seed=1), val))


@fault("split-leak", None, [0, 1])
def augmented_twins_with_other_labels(bad):
    lines = texts(64)
    rows = [
        {"text": line, "label": at % 2, "id": at} for at, line in enumerate(lines[:32] + lines[30 if bad else 32 :])
    ]
    return data(
        Made(rows[:32], lambda row: encode(row["text"])[random.randrange(5) :][:20]),
        Made(rows[32:], lambda row: encode(row["text"])[:20]),
    )


@healthy
def few_distinct_rows_and_blank_samples():
    rows = torch.randint(0, 2, (200, 5)).float()
    return data(Labelled(rows[:150]), Labelled(rows[150:]))


@fault("class-map")
def each_split_builds_its_own_vocabulary(bad):
    def part(seed, names):
        dataset = Labelled(sounds(seed=seed), pcm)
        dataset.label2id = {name: at for at, name in enumerate(names)}
        return ConcatDataset([dataset])

    return data(part(0, ["yes", "no", "up", "down"]), part(1, ["no", "yes", "up"] if bad else ["yes", "no", "up"]))


def numbered_by(attach):
    def build(bad):
        names = ["go", "no", "up"], ["go", "up"] if bad else ["go", "no"]
        return data(*(attach(sounds(seed=seed), some) for seed, some in enumerate(names)))

    build.__name__ = f"classes_are_numbered_by_{attach.__name__}"
    return fault("class-map")(build)


@numbered_by
def a_dict(waves, names):
    dataset = Labelled(waves, pcm)
    dataset.class_counts = {name: at + len(names) % 2 for at, name in enumerate(names)}
    dataset.stoi = {name: at for at, name in enumerate(names)}
    return dataset


@numbered_by
def a_label_encoder(waves, names):
    dataset = Labelled(waves, pcm)
    dataset.encoder = LabelEncoder().fit(names)
    return dataset


@numbered_by
def an_op(waves, names):
    rows = [{"audio": pcm(wave), "label": names[at % len(names)]} for at, wave in enumerate(waves)]
    return Made(rows, lambda row: {**row, "label": names.index(row["label"])})


@fault("collate-failure", "trim", [13])
def an_op_leaves_one_clip_short(bad):
    waves = [wave[: 1500 + 10 * at] for at, wave in enumerate(sounds())]
    waves[13] = waves[13][: 700 if bad else None]

    def trim(wave):
        return wave[:1000]

    return data(Labelled(waves, chain(pcm, trim, torch.neg)))


@fault("collate-failure", None, [4, 21])
def two_rows_lack_a_key(bad):
    rows = [{"x": row, **({} if bad and at in (4, 21) else {"y": 1})} for at, row in enumerate(wines()[0][:32])]
    return data(Made(rows), shuffle=True)


@fault("collate-failure")
def nobody_pads(bad):
    return data(Made(texts(), encode), collate_fn=None if bad else pad_sequence)


@fault("load-failure", "encode", [2, 3, 30])
def some_texts_are_missing(bad):
    lines = [None if bad and at in (2, 3, 30) else text[:20] for at, text in enumerate(texts())]
    return data(Made(lines, encode), num_workers=2)


@fault("load-failure", "Flipd", [6])
def monai_wraps_an_ops_error(bad):
    M = monai()
    rows = [{"picture" if bad and at == 6 else "image": one} for at, one in enumerate(photos())]
    return data(Made(rows, M.Compose([M.Flipd("image", 0)])))
