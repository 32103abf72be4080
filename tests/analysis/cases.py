"""Faults, each with a healthy twin, and healthy pipelines that resemble faults."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from sklearn.preprocessing import LabelEncoder
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset, default_collate, get_worker_info
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.analysis.material import (
    IMAGENET,
    Keywords,
    Labelled,
    Made,
    chain,
    coins,
    data,
    encode,
    pairs,
    photos,
    sounds,
    texts,
    wines,
)

FAULTS, HEALTHY = [], []


def fault(code, op=None, indices=None):
    return lambda build: FAULTS.append(pytest.param(build, code, op, indices, id=build.__name__)) or build


def healthy(build):
    HEALTHY.append(pytest.param(build, id=build.__name__))
    return build


def albumentations():
    """Its containers, and MONAI's, seed themselves from fresh entropy unless they are told otherwise."""
    module = pytest.importorskip("albumentations")
    return SimpleNamespace(**{**vars(module), "Compose": functools.partial(module.Compose, seed=1)})


def monai():
    module = pytest.importorskip("monai.transforms")
    return SimpleNamespace(**{**vars(module), "Compose": lambda ops: module.Compose(ops).set_random_state(1)})


def pcm(wave):
    return torch.from_numpy(wave).float() / 32768


def on_device(module, hook):
    module.on_after_batch_transfer = lambda batch, dataloader_idx: hook(batch)
    return module


def typed(sample):
    kinds = {
        "image": lambda image: tv_tensors.Image(Image.fromarray(image)),
        "mask": lambda mask: tv_tensors.Mask(mask.copy()),
        "boxes": lambda boxes: tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(64, 64)),
    }
    return {key: kinds[key](value) for key, value in sample.items()}


# non-finite


@fault("non-finite", "log", [5])
def silence_meets_a_log(bad):
    waves = sounds()
    waves[5] = waves[5] * (not bad)
    return data(Labelled(waves, chain(pcm, lambda wave: wave.reshape(20, -1).square().mean(1), torch.log, torch.neg)))


@fault("non-finite", None, [3, 9])
def a_table_has_holes(bad):
    rows, labels = wines()
    rows[[3, 9], 2] = np.nan if bad else 2
    return data(TensorDataset(torch.from_numpy(rows), torch.from_numpy(labels)))


@fault("non-finite", None, [7])
def the_device_divides_by_a_blank(bad):
    images = photos()
    images[7] *= not bad
    module = data(Labelled(images, T.ToTensor()))
    return on_device(module, lambda batch: [batch[0] / batch[0].amax((1, 2, 3), keepdim=True), batch[1]])


@fault("non-finite", "half", [11])
def half_precision_overflows(bad):
    rows = list(torch.from_numpy(wines()[0]))
    rows[11] = rows[11] * (1000 if bad else 1)
    return data(Made(rows, chain(torch.Tensor.half, torch.abs)))


@healthy
def additive_attention_masks_and_metadata():
    def prepare(text):
        ids = encode(text)[:30]
        causal = torch.full((30, 30), -torch.inf).triu(1)
        return {"input_ids": ids, "causal": causal, "size": [30, 1], "weight": 0.5, "meta": {"score": float("nan")}}

    return data(Made(texts(), prepare))


@healthy
def holes_are_filled_on_the_device():
    rows = torch.from_numpy(wines()[0])
    rows[::9, 3] = torch.nan
    return on_device(data(Made(rows)), torch.nan_to_num)


# scale


@fault("double-scaling", "Normalize")
def albumentations_normalises_floats(bad):
    A = albumentations()
    return data(Keywords([{"image": one} for one in photos()], A.Compose([*[A.ToFloat()] * bad, A.Normalize()])))


@fault("double-scaling", "Normalize")
def two_different_normalisations(bad):
    ops = [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5] * 3, [0.5] * 3),
        v2.RandomHorizontalFlip(),
    ]
    return data(Labelled(photos(), v2.Compose([*ops, *[v2.Normalize(*IMAGENET)] * bad])))


@fault("double-scaling")
def the_device_normalises_again(bad):
    module = data(Labelled(photos(), chain(T.ToTensor(), *[T.Normalize(*IMAGENET)] * bad)))
    return on_device(module, lambda batch: [T.functional.normalize(batch[0], *IMAGENET), batch[1]])


@fault("double-scaling", "Scaler")
def a_table_is_standardised_twice(bad):
    rows = wines()[0]

    class Scaler:
        def __call__(self, row):
            return (row - rows.mean(0)) / rows.std(0)

    return data(Labelled(rows, chain(*[Scaler() for _ in range(1 + bad)])))


@fault("double-scaling", "again")
def audio_is_scaled_twice(bad):
    def again(wave):
        return wave / (32768 if bad else 2)

    return data(Labelled(sounds(), chain(pcm, again)))


@fault("double-scaling")
def getitem_divides_after_to_tensor(bad):
    return data(Labelled(photos(), make=lambda image: T.functional.to_tensor(image) / (255 if bad else 1)))


@fault("double-scaling")
def getitem_divides_behind_its_ops(bad):
    class Divides(Made):
        def __getitem__(self, index):
            return {"image": super().__getitem__(index) / (255 if bad else 1), "label": index % 2}

    return data(Divides(photos(), chain(T.ToTensor(), T.RandomCrop(48))))


@fault("value-range", "ColorJitter")
def a_colour_op_clamps_bytes(bad):
    ops = v2.ToImage(), v2.ToDtype(torch.float32, scale=not bad), v2.ColorJitter(0.2, 0.2), v2.Normalize(*IMAGENET)
    return data(Labelled(photos(), v2.Compose(ops)))


@fault("value-range", "centre")
def an_own_op_centres_bytes(bad):
    def centre(image):
        return image * 2 - 1

    return data(Labelled(photos(), chain(lambda image: image.astype("float32") / (1 if bad else 255), centre)))


def preprocess(image):
    image = F.interpolate(torch.as_tensor(image).permute(2, 0, 1)[None].float(), 32)[0]
    return T.functional.normalize(image / 255, *IMAGENET)


@fault("double-scaling", "preprocess")
def a_processor_that_does_it_all_gets_floats(bad):
    return data(Labelled(photos(), chain(lambda image: image / np.float32(255 if bad else 1), preprocess)))


@fault("value-range")
def getitem_normalises_bytes(bad):
    return data(Labelled(photos(), make=lambda image: preprocess(image * np.float32(255 if bad else 1))))


@fault("value-range", "ColorJitter")
def a_colour_op_follows_normalisation(bad):
    ops = T.ColorJitter(0.3, 0.3), T.Normalize(*IMAGENET)
    return data(Labelled(photos(), chain(T.ToTensor(), *ops[:: -1 if bad else 1])))


@fault("double-scaling", "standardise")
def a_table_was_stored_standardised(bad):
    rows = wines()[0]

    def standardise(row):
        return (row - rows.mean(0)) / rows.std(0)

    return data(Labelled(standardise(rows) if bad else rows, standardise))


@healthy
def heavy_noise_is_clamped():
    return data(Labelled(photos(), chain(T.ToTensor(), lambda x: x + torch.randn_like(x), lambda x: x.clamp(0, 1))))


@healthy
def bytes_meet_constants_for_bytes():
    ops = v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([123.7, 116.3, 103.5], [58.4, 57.1, 57.4])
    return data(Labelled(photos(), v2.Compose(ops)), Labelled(photos(seed=1), v2.Compose(ops)))


@healthy
def scaling_in_steps_and_back():
    steps = T.ToTensor(), lambda x: x - 0.5, lambda x: x / 0.5, lambda x: (x + 1) / 2, T.Normalize(*IMAGENET)
    return data(Labelled(photos(), chain(*steps, lambda x: x * random.uniform(0.8, 1.2) + random.uniform(-0.2, 0.2))))


@healthy
def an_audio_front_end():
    def spectrogram(wave):
        return torch.stft(wave, 128, window=torch.hann_window(128), return_complex=True).abs().add(1e-5).log()[None]

    def augment(wave):
        return wave.roll(random.randrange(200)) * random.uniform(0.5, 1) + 0.01 * torch.randn_like(wave)

    finish = spectrogram, T.Normalize(-2.0, 1.5)
    return data(Labelled(sounds(), chain(pcm, augment, *finish)), Labelled(sounds(seed=1), chain(pcm, *finish)))


# wraparound and float64


@fault("wraparound", "louder")
def gain_overflows_16_bits(bad):
    def louder(wave):
        return wave * np.int16(2) if bad else np.clip(wave * 2.0, -32768, 32767).astype("int16")

    return data(Labelled(sounds(), chain(louder, pcm)))


@fault("wraparound", "noise")
def noise_is_cast_unclipped(bad):
    def noise(image):
        noisy = image + np.random.normal(0, 20, image.shape)
        return (noisy.astype("int32") if bad else noisy.clip(0, 255)).astype("uint8")

    return data(Labelled(photos(), chain(noise, T.ToTensor())))


@fault("wraparound", "contrast")
def a_random_gain_wraps(bad):
    def contrast(image):
        scaled = torch.from_numpy(image).permute(2, 0, 1) * random.uniform(1.1, 1.6)
        return (scaled.int() if bad else scaled.clamp(0, 255)).byte() / 255

    return data(Labelled(photos(), contrast))


@fault("wraparound", "narrow")
def token_ids_are_narrowed(bad):
    def narrow(ids):
        return ids.to(torch.int16 if bad else torch.int32)

    return data(Made(texts(), chain(lambda text: encode(text)[:30] * 400, narrow)))


@fault("wraparound", "gradient")
def bytes_are_subtracted_from_bytes(bad):
    def gradient(image):
        image = image if bad else image.astype("int16")
        return image - np.roll(image, 1, 1)

    return data(Labelled(photos(), chain(gradient, np.float32)))


@fault("wraparound", "energy")
def samples_are_squared(bad):
    def energy(wave):
        return (wave if bad else np.float32(wave)) ** 2

    return data(Labelled(sounds(), chain(energy, np.float32)))


@fault("wraparound", "to_bytes")
def bytes_are_scaled_up_again(bad):
    def to_bytes(image):
        return image * 255 if bad else 255 - image

    return data(Labelled(photos(), chain(to_bytes, T.ToTensor())))


@healthy
def hues_and_hard_contrast():
    def harden(image):
        return (255 / (1 + np.exp((128.0 - np.asarray(image)) / 6))).round().astype("uint8")

    return data(Labelled(photos(), chain(Image.fromarray, lambda image: image.convert("HSV"), harden, T.ToTensor())))


@healthy
def every_automatic_augmentation():
    ops = v2.RandAugment(3), v2.TrivialAugmentWide(), v2.RandomSolarize(240), v2.RandomPosterize(2), v2.RandomInvert()
    more = (
        v2.RandomEqualize(),
        v2.JPEG((10, 60)),
        v2.RandomChannelPermutation(),
        v2.RandomErasing(),
        v2.RandomVerticalFlip(),
    )
    return data(Labelled(photos(64), v2.Compose([v2.ToImage(), *ops, *more, v2.ToDtype(torch.float32, scale=True)])))


@fault("float64", "subtract")
def numpy_constants_widen(bad):
    def subtract(sample):
        return {**sample, "image": sample["image"] - np.array(IMAGENET[0], "float64" if bad else "float32")}

    return data(Made([{"image": one / np.float32(255), "weight": 0.5} for one in photos()], subtract))


@fault("float64")
def getitem_divides_bytes(bad):
    return data(Labelled(photos(), make=lambda image: image / (255.0 if bad else np.float32(255))))


@healthy
def float64_on_the_way_only():
    return data(Labelled(photos(), chain(lambda image: image / 255.0, T.ToTensor(), torch.Tensor.float)))


# layout


@fault("scrambled-layout", "to_tensor")
def a_reshape_that_also_scales(bad):
    def to_tensor(image):
        tensor = torch.from_numpy(image) / 255
        return tensor.view(3, 48, 64) if bad else tensor.permute(2, 0, 1)

    return data(Labelled(photos(height=48), chain(to_tensor, T.CenterCrop(40))))


@fault("scrambled-layout", "time_first")
def a_spectrogram_is_reshaped(bad):
    def time_first(spectrum):
        return spectrum.reshape(spectrum.shape[::-1]) if bad else spectrum.T

    return data(Labelled(sounds(), chain(pcm, lambda wave: torch.fft.rfft(wave.reshape(20, 100)).abs(), time_first)))


@fault("scrambled-layout")
def getitem_reshapes(bad):
    return data(Labelled(photos(), make=lambda image: image.reshape(3, 64, 64) if bad else image.transpose(2, 0, 1)))


@fault("scrambled-layout")
def collation_reshapes(bad):
    def collate(samples):
        images = default_collate(samples) / 255
        return images.view(-1, 3, 64, 64) if bad else images.permute(0, 3, 1, 2)

    return data(Made(photos()), collate_fn=collate)


@healthy
def flat_rows_become_images_and_patches():
    rows = [one.transpose(2, 0, 1).ravel() for one in photos()]
    return data(
        Labelled(
            rows,
            chain(
                lambda row: torch.tensor(row).view(3, 64, 64),
                lambda x: x.unfold(1, 8, 8).unfold(2, 8, 8).reshape(3, 64, 64),
            ),
        )
    )


# masks and boxes


@fault("mask-values", "ToTensor")
def to_tensor_rescales_the_mask(bad):
    class Segmentation(Made):
        def __getitem__(self, index):
            image, mask = (Image.fromarray(self.rows[index][key]) for key in ("image", "mask"))
            return self.transform(image), self.target_transform(mask).long()

    dataset = Segmentation(coins(), chain(T.Resize(48), T.ToTensor()))
    dataset.target_transform = chain(T.Resize(48, Image.NEAREST), T.ToTensor() if bad else T.PILToTensor())
    return data(dataset)


@fault("mask-values")
def getitem_rescales_the_mask(bad):
    def make(sample):
        image, mask = Image.fromarray(sample["image"]), Image.fromarray(sample["mask"])
        return T.functional.to_tensor(image), (T.functional.to_tensor if bad else T.functional.pil_to_tensor)(mask)

    return data(Made(coins(), make=make))


@fault("mask-values", "Resized")
def monai_interpolates_labels(bad):
    M = monai()
    rows = [{"image": one["image"][None, ..., 0] / np.float32(255), "label": one["mask"][None]} for one in coins()]
    resize = M.Resized(["image", "label"], (48, 48), mode=["bilinear", "bilinear" if bad else "nearest"])
    return data(Made(rows, M.Compose([resize, M.RandFlipd(["image", "label"], 0.5)])))


@fault("mask-values", "Rotate")
def albumentations_rotates_masks_smoothly(bad):
    A = albumentations()
    return data(Keywords(pairs("mask"), A.Compose([A.Rotate(30, p=1)], mask_interpolation=int(bad))))


@healthy
def masks_are_relabelled_filled_and_scaled_back():
    def binary(sample):
        return {**sample, "edge_mask": T.functional.to_tensor((sample["mask"].numpy() > 0).astype("uint8") * 255)}

    def there(sample):
        return {**sample, "mask": sample["mask"] / 255}

    def back(sample):
        return {**sample, "mask": torch.bucketize((sample["mask"] * 255).round(), torch.tensor([1, 5, 10]))}

    rotate = v2.RandomRotation(25, fill={tv_tensors.Mask: 255, "others": 0})
    return data(Made(pairs("mask"), chain(rotate, binary, there, back), typed))


@healthy
def a_mask_becomes_a_distance_map():
    def distances(sample):
        return {"image": sample["image"], "target": ndimage.distance_transform_edt(sample["mask"]).astype("float32")}

    return data(Made(pairs("mask"), distances))


def separately(op):
    class Separately(Made):
        def __getitem__(self, index):
            sample = typed(self.rows[index])
            if self.bad:
                return self.transform(sample["image"]), self.transform(sample["mask"])
            return self.transform(sample["image"], sample["mask"])

    def build(bad):
        dataset = Separately(coins(), v2.Compose([op]))
        dataset.bad = bad
        return data(dataset)

    build.__name__ = f"two_calls_of_{type(op).__name__}"
    return fault("unpaired-transform", type(op).__name__)(build)


for one in (v2.RandomVerticalFlip(), v2.RandomCrop(44), v2.RandomRotation(40), v2.RandomResizedCrop(48, (0.3, 0.8))):
    separately(one)


@fault("unpaired-transform", "RandomHorizontalFlip")
def the_mask_never_meets_the_ops(bad):
    class ImageOnly(Made):
        def __getitem__(self, index):
            return self.transform(self.rows[index]["image"]), torch.tensor(self.rows[index]["mask"])

    return data(ImageOnly(coins(), chain(T.ToTensor(), T.ColorJitter(0.4, 0.4), T.RandomHorizontalFlip(0.5 * bad))))


@fault("unpaired-transform", "RandRotate90d")
def monai_forgets_a_key(bad):
    M = monai()
    rows = [{"image": one["image"][None, ..., 0] / np.float32(255), "seg": one["mask"][None]} for one in coins()]
    return data(
        Made(rows, M.Compose([M.RandRotate90d(["image", "seg"][: 2 - bad], 0.7), M.RandGaussianNoised("image", 1)]))
    )


@fault("unpaired-transform", "RandomHorizontalFlip")
def boxes_are_plain_tensors(bad):
    def make(sample):
        return {**typed(sample), **({"boxes": torch.tensor(sample["boxes"])} if bad else {})}

    return data(Made(pairs("boxes"), v2.Compose([v2.RandomHorizontalFlip()]), make))


@fault("unpaired-transform", "shrink")
def boxes_miss_a_resize(bad):
    def shrink(sample):
        return {"image": sample["image"][::2, ::2].copy(), "boxes": sample["boxes"] / (1 if bad else 2)}

    return data(Made(pairs("boxes"), shrink))


@fault("unpaired-transform", "shift")
def an_own_op_shifts_the_image_only(bad):
    def shift(sample):
        amount = random.randrange(8, 16)
        return {key: np.roll(value, amount, 1) if key == "image" or not bad else value for key, value in sample.items()}

    return data(Made(pairs("mask"), shift))


@fault("unpaired-transform")
def the_device_flips_images_only(bad):
    return on_device(
        data(Made(pairs("mask"))),
        lambda batch: {"image": batch["image"].flip(1), "mask": batch["mask"] if bad else batch["mask"].flip(1)},
    )


@healthy
def v2_moves_everything_together():
    ops = (
        v2.RandomZoomOut(side_range=(1, 1.5)),
        v2.RandomHorizontalFlip(),
        v2.RandomAffine(20, (0.1, 0.1)),
        v2.Resize((48, 48)),
    )
    colour = v2.RandomPhotometricDistort(), v2.RandomSolarize(128), v2.GaussianBlur(5), v2.RandomPerspective(0.3)
    return data(Made(coins(), v2.Compose([*ops, *colour]), typed))


@healthy
def albumentations_moves_everything_together():
    A = albumentations()
    ops = (
        A.RandomCrop(56, 56),
        A.D4(),
        A.ElasticTransform(),
        A.CoarseDropout(),
        A.GaussNoise(),
        A.InvertImg(),
        A.Normalize(),
    )
    rows = [{"image": one["image"], "mask": one["mask"], "bboxes": one["boxes"]} for one in coins()]
    return data(Keywords(rows, A.Compose(ops, A.BboxParams("pascal_voc"))), collate_fn=list)


@healthy
def image_and_mask_share_a_seed():
    class Seeded(Made):
        def __getitem__(self, index):
            seed, moved = random.randrange(2**31), []
            for value in typed(self.rows[index]).values():
                torch.manual_seed(seed)
                moved.append(self.transform(value))
            return moved

    return data(
        Seeded(pairs("mask"), v2.Compose([v2.RandomCrop(48), v2.RandomHorizontalFlip(), v2.RandomRotation(20)]))
    )


# text


@fault("no-labels")
def the_collator_masks_everything(bad):
    def collate(rows):
        ids = pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "labels": ids.masked_fill(ids < (1000 if bad else 1), -100)}

    return data(Made(texts(), encode), collate_fn=collate)


@fault("no-labels", "remap")
def every_pixel_is_void(bad):
    def remap(sample):
        known = {1: 0, 2: 1} if bad else {0: 0, 4: 1, 9: 2}
        return {**sample, "mask": np.vectorize(lambda one: known.get(one, 255))(sample["mask"])}

    return data(Made(pairs("mask"), remap))


@healthy
def masked_language_modelling():
    def collate(rows):
        ids = pad_sequence(rows, batch_first=True)
        chosen = (torch.rand(ids.shape) < 0.15) & (ids > 0)
        return {
            "input_ids": ids.masked_fill(chosen, 1),
            "attention_mask": (ids > 0).long(),
            "labels": ids.masked_fill(~chosen, -100),
        }

    return data(Made(texts()[:32], encode), Made(texts()[32:], encode), collate_fn=collate)


@healthy
def only_the_last_token_is_labelled():
    def last(text):
        ids = encode(text)[:200]
        return {"input_ids": ids, "labels": torch.where(torch.arange(200) == 199, ids, -100)}

    return data(Made(texts(24, 200, 400), last))


@fault("padding", "pad")
def samples_are_padded_on_the_left(bad):
    def pad(ids):
        return F.pad(ids, ((512 if bad else 60) - len(ids), 0), value=50256)

    return data(Labelled(texts(), chain(encode, pad)))


@fault("padding")
def one_long_clip_in_each_batch(bad):
    def collate(waves):
        waves[0] = waves[0].repeat(10 if bad else 1)
        return pad_sequence(waves, batch_first=True)

    return data(Made(sounds(), pcm), collate_fn=collate)


@healthy
def sparse_rows_are_no_padding():
    return data(Made(texts(), lambda text: torch.bincount(encode(text), minlength=1000).float()))


@fault("transposed-list")
def token_lists_meet_default_collation(bad):
    return data(Made(texts(), lambda text: {"input_ids": encode(text)[:8].tolist() if bad else encode(text)[:8]}))


@fault("transposed-list")
def captions_come_out_transposed(bad):
    rows = [
        {"image": image, "captions": [text] * 5 if bad else text}
        for image, text in zip(photos(), texts(), strict=False)
    ]
    return data(Made(rows))


@healthy
def ragged_targets_and_kept_lists():
    rows = [(image, {"labels": list(range(8)), "boxes": torch.rand(at % 4, 4)}) for at, image in enumerate(photos())]
    return data(Made(rows), collate_fn=lambda samples: tuple(zip(*samples, strict=True)))


@healthy
def mixup_and_cutmix():
    mix = v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)])
    return data(
        Labelled(photos(), chain(T.ToTensor(), T.Normalize(*IMAGENET))),
        collate_fn=lambda samples: mix(*default_collate(samples)),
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
