"""Faults in the numbers: NaN, scale, overflow, width and layout."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import TensorDataset, default_collate
from torchvision import transforms as T
from torchvision.transforms import v2

from tests.analysis.cases.registry import albumentations, fault, healthy, on_device, pcm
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
