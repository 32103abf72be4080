"""Faults in code that has no ops, each with a comment on the line to blame, and healthy code that resembles them."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, default_collate
from torchvision import transforms as T
from torchvision.transforms import functional as TF

from tests.analysis.cases.registry import fault, healthy, on_device, opencv, pcm
from tests.analysis.material import (
    IMAGENET,
    Labelled,
    Made,
    chain,
    coins,
    data,
    encode,
    photos,
    saved,
    sounds,
    texts,
    wines,
)

MEAN, STD = np.float32(IMAGENET)


class Inline(Dataset):
    """Calls a helper, which is no op, with the stored row itself."""

    def __init__(self, rows, helper):
        self.rows, self.loader = rows, helper

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return self.loader(row)


def inline(rows, helper, val=None, **options):
    return data(Inline(rows, helper), val and Inline(*val), **options)


# failures


@fault("non-finite", None, [5], line=True)
def a_line_divides_by_the_peak(bad):
    waves = sounds()
    waves[5] *= 0

    def load(row):
        wave = pcm(row)
        noise = torch.randn(2000) / 100
        wave = wave / (wave.abs().max() + (not bad))  # culprit
        return noise + wave

    return inline(waves, load)


@fault("non-finite", None, [5], line=True)
def a_gain_becomes_infinite(bad):
    waves = sounds()
    waves[5] *= 0

    def load(row):
        wave = pcm(row)
        gain = 1 / (wave.std() + (not bad))  # culprit
        return wave * gain

    return inline(waves, load)


@fault("non-finite", None, [7], line=True)
def a_transfer_hook_takes_a_log(bad):
    rows = torch.from_numpy(wines()[0])
    rows[7, 0] = 0 if bad else 1

    def hook(batch):
        logs = batch.log()  # culprit
        return logs - 1

    return on_device(data(Made(rows)), hook)


@fault("load-failure", None, [3], line=True)
def a_helper_raises(bad):
    def parse(text):
        return float(text)  # culprit

    return inline(["?" if bad and at == 3 else str(at) for at in range(32)], lambda text: torch.ones(3) * parse(text))


@fault("collate-failure", None, [9], line=True)
def a_slice_comes_out_short(bad):
    waves = sounds()
    waves[9] = waves[9][: 500 if bad else None]

    def load(at):
        wave = waves[at][:1000]  # culprit
        return pcm(wave) * 2

    return inline(range(32), load)


@healthy
def nan_is_made_and_repaired():
    def load(row):
        ratio = np.log(np.float32(row) * (np.arange(2000) > 3))
        ratio = np.nan_to_num(ratio, neginf=0)
        return ratio.astype("float32")

    return inline(sounds(), load)


# scale


@fault("double-scaling", line=True)
def a_line_divides_after_to_tensor(bad):
    def load(row):
        image = TF.to_tensor(row)
        image = image[:, 8:56, 8:56]
        image = image / (255 if bad else 1)  # culprit
        return TF.normalize(image, *IMAGENET)

    return inline(photos(), load)


@fault("double-scaling", line=True)
def two_lines_standardise_again(bad):
    def load(row):
        image = row / np.float32(255)
        image = image - MEAN
        image = image / STD
        if bad:
            image -= MEAN  # culprit
            image /= STD
        return image

    return inline(photos(), load)


@fault("double-scaling", "standardise", line=True)
def an_op_standardises_again_in_two_lines(bad):
    def standardise(image):
        image = image - torch.tensor(MEAN)[:, None, None]  # culprit
        return image / torch.tensor(STD)[:, None, None]

    return data(Labelled(photos(), chain(T.ToTensor(), *[T.Normalize(*IMAGENET)] * bad, standardise)))


@fault("double-scaling", "Normalize", line=True)
def the_line_is_the_one_that_calls_a_library_op(bad):
    class Calls(Made):
        def __getitem__(self, index):
            image = TF.to_tensor(self.rows[index])
            return self.transform(image)  # culprit

    return data(Calls(photos(), chain(*(T.Normalize(*IMAGENET) for _ in range(1 + bad)))))


@fault("double-scaling", line=True)
def a_collate_function_divides_each_sample(bad):
    def collate(samples):
        images = [one / (255 if bad else 1) for one in samples]  # culprit
        return torch.stack(images)

    return inline(photos(), TF.to_tensor, collate_fn=collate)


@fault("double-scaling", line=True)
def a_stream_divides_twice(bad):
    class Waves(IterableDataset):
        def __iter__(self):
            for row in random.sample(sounds(), 32):
                wave = pcm(row)
                yield wave / (32768 if bad else 1)  # culprit

    return data(Waves())


@fault("double-scaling", line=True)
def getitems_divides_twice(bad):
    class Together(Made):
        def __getitems__(self, indices):
            images = [TF.to_tensor(self.rows[index]) for index in indices]
            images = [image / (255 if bad else 1) for image in images]  # culprit
            return images

    return data(Together(photos()))


@fault("double-scaling", line=True)
def a_mask_is_read_in_the_call_of_the_ops(bad):
    class Reads(Made):
        def __getitem__(self, index):
            image = Image.open(self.rows[index][0])
            both = self.transform({"image": image, "mask": np.array(Image.open(self.rows[index][1]))})
            image = both["image"] / (255 if bad else 1)  # culprit
            return image.permute(1, 2, 0), both["mask"]

    return data(Reads(mask_files(), lambda both: {**both, "image": TF.to_tensor(both["image"])}))


@fault("value-range", line=True)
def two_lines_standardise_bytes(bad):
    def load(row):
        image = row.astype("float32") / (1 if bad else 255)
        image = image - MEAN  # culprit
        image = image / STD
        return image.transpose(2, 0, 1)

    return inline(photos(), load)


@fault("value-range", line=True)
def a_line_clamps_bytes(bad):
    def load(row):
        image = row.astype("float32") / (1 if bad else 255)
        image = np.clip(image * 1.1, 0, 1)  # culprit
        return image

    return inline(photos(), load)


@healthy
def scales_go_there_and_back():
    def load(row):
        image = row.astype("float32") / 255
        tiny = image / 255
        weights = (tiny - 0.5) / 0.2
        image = image - MEAN
        image = image / 255
        image = image / (STD / 255)
        return image, float(weights.mean())

    return inline(photos(), load)


@healthy
def channels_are_standardised_one_by_one():
    def load(row):
        image = TF.to_tensor(row)
        for channel in range(3):
            image[channel] -= MEAN[channel]
            image[channel] /= STD[channel]
        bright = (row.astype("float32") > 2).astype("float32")
        return {"image": image, "weight": bright}

    return inline(photos(), load)


@healthy
def a_random_gain_and_a_standardisation_of_each_image():
    def load(row):
        image = row.astype("float32")
        image /= 127.5
        image -= 1
        image = image * random.uniform(0.8, 1.2)
        image = image + random.uniform(-0.2, 0.2)
        image = image - image.mean()
        return image / image.std()

    return inline(photos(), load)


# wraparound, float64 and layout


@fault("wraparound", line=True)
def a_line_brightens_bytes(bad):
    def load(row):
        image = row.copy() if bad else row.astype("int16")
        image += 90  # culprit
        image = image[8:56, 8:56]
        return image / np.float32(255)

    return inline(photos(), load)


@fault("wraparound", line=True)
def the_value_of_hsv_wraps(bad):
    def load(row):
        hsv = np.array(Image.fromarray(row).convert("HSV"))
        hsv[..., 2 if bad else 0] += 90  # culprit
        return TF.to_tensor(Image.frombytes("HSV", (64, 64), hsv.tobytes()).convert("RGB"))

    return inline(photos(), load)


@fault("wraparound", line=True)
def one_plane_wraps_before_they_are_stacked(bad):
    def load(row):
        h, s, v = (np.array(one) for one in Image.fromarray(row).convert("HSV").split())
        h += np.uint8(200)
        v += np.uint8(90 * bad)  # culprit
        return np.dstack([h, s, v])

    return inline(photos(), load)


@healthy
def wraps_that_are_meant_or_repaired():
    def load(row):
        checksum = row * 7
        brighter = row + 90
        brighter[brighter < row] = 255
        shifted = ((brighter.astype("int32") + 100) % 256).astype("uint8")
        return brighter / np.float32(255), shifted, int(checksum.sum())

    return inline(photos(), load)


@fault("float64", line=True)
def a_line_subtracts_wide_constants(bad):
    def load(row):
        mean = np.array(IMAGENET[0], "float64" if bad else "float32")
        image = row / np.float32(255)
        image = image - mean  # culprit
        return image.transpose(2, 0, 1)

    return inline(photos(), load)


@healthy
def noise_is_wide_for_a_moment():
    def load(row):
        noise = np.random.normal(0, 8, row.shape)
        noisy = noise + row
        noisy = noisy.clip(0, 255) / 255
        return noisy.astype("float32"), row / np.float32(255)

    return inline(photos(), load)


@fault("scrambled-layout", line=True)
def a_line_reshapes(bad):
    def load(row):
        image = row / np.float32(255)
        image = image.reshape(3, 48, 64) if bad else image.transpose(2, 0, 1)  # culprit
        return image[:, :40, :40]

    return inline(photos(height=48), load)


@healthy
def pixels_are_flattened_mixed_and_put_back():
    def load(row):
        pixels = row.reshape(-1, 3) / np.float32(255)
        pixels = pixels @ np.eye(3, dtype="float32")[[1, 0, 2]]
        image = pixels.reshape(48, 64, 3)
        patches = image.reshape(6, 8, 8, 8, 3).swapaxes(1, 2)
        return image.transpose(2, 0, 1), patches.reshape(48, -1)

    return inline(photos(height=48), load)


# masks, boxes and tokens


def mask_files():
    return list(zip(*(saved([one[key] for one in coins()], key) for key in ("image", "mask")), strict=True))


@fault("mask-values", line=True, source="mask/0000.png")
def a_line_resizes_the_mask_smoothly(bad):
    def load(files):
        image, mask = map(Image.open, files)
        image = image.resize((48, 48))
        mask = mask.resize((48, 48), Image.BILINEAR if bad else Image.NEAREST)  # culprit
        return TF.to_tensor(image), torch.tensor(np.array(mask)).long()

    return inline(mask_files(), load)


@healthy
def masks_are_decoded_numbered_and_drawn():
    colours = np.zeros((10, 3), "uint8")
    colours[[4, 9]] = (128, 0, 0), (0, 128, 128)

    def load(row):
        painted = colours[row["mask"]]
        code = painted.astype("int64") @ [65536, 256, 1]
        mask = np.searchsorted([0, 32896, 8388608], code)
        binary = (row["mask"] > 4) * np.uint8(255)
        instance_mask, count = ndimage.label(binary)
        class_mask = np.zeros_like(instance_mask)
        for one in range(1, count + 1):
            class_mask[instance_mask == one] = random.randrange(1, 20)
        smooth = ndimage.gaussian_filter(binary / 255, 1)
        edge_mask = smooth > 0.5
        return {"image": row["image"], "mask": mask, "instance_mask": instance_mask, "seg": class_mask, "e": edge_mask}

    return inline(coins(), load)


@fault("unpaired-transform", line=True)
def a_line_flips_the_image_only(bad):
    def load(files):
        image = np.array(Image.open(files[0]))
        mask = np.array(Image.open(files[1]))
        if random.random() < 0.5:
            image = image[:, ::-1]  # culprit
            mask = mask if bad else mask[:, ::-1]
        return image / np.float32(255), mask.copy()

    return inline(mask_files(), load)


@fault("unpaired-transform", line=True)
def a_line_crops_without_the_boxes(bad):
    def load(row):
        image, boxes = row["image"], row["boxes"]
        image = image[16:, 16:]  # culprit
        boxes = boxes if bad else (boxes - 16).clip(0.5) + np.float32([0, 0, 1, 1])
        return {"image": image / np.float32(255), "boxes": boxes}

    return inline(coins(), load)


@fault("unpaired-transform", line=True)
def a_line_crops_without_the_one_box(bad):
    def load(row):
        image, box = row["image"], row["boxes"][0]
        image = image[16:, 16:]  # culprit
        box = box if bad else (box - 16).clip(0.5) + np.float32([0, 0, 1, 1])
        return {"image": image / np.float32(255), "boxes": box.reshape(1, 4)}

    return inline(coins(), load)


@fault("mask-values", line=True)
def only_its_name_tells_a_float_mask_from_a_map_of_scores(bad):
    def halved(picture):
        return F.interpolate(torch.from_numpy(picture)[None], scale_factor=0.5, mode="bilinear")[0]

    def with_mask(row):
        image, mask = row
        image = halved(image)
        mask = F.interpolate(torch.from_numpy(mask)[None], scale_factor=0.5, mode="bilinear")[0]  # culprit
        return image, mask

    def with_scores(row):
        image, region = row
        return halved(image), halved(region)

    rows = [(one["image"].transpose(2, 0, 1) / np.float32(255), np.float32(one["mask"][None] > 0)) for one in coins()]
    return inline(rows, with_mask if bad else with_scores)


@healthy
def lines_move_an_image_and_an_unrelated_mask_alike():
    def load(pair):
        image, mask = Image.fromarray(pair[0]), Image.fromarray(pair[1]["mask"])
        box = T.RandomResizedCrop.get_params(image, (0.3, 1), (0.75, 1.33))
        image = TF.resized_crop(image, *box, (48, 48))
        mask = TF.resized_crop(mask, *box, (48, 48), Image.NEAREST)
        angle = random.uniform(-30, 30)
        image = image.rotate(angle, Image.BILINEAR)
        mask = mask.rotate(angle)
        image = TF.adjust_gamma(image, random.uniform(0.6, 1.5))
        return TF.to_tensor(image), TF.pil_to_tensor(mask)

    return inline(list(zip(photos(), coins(), strict=True)), load)


@fault("mask-values", line=True)
def a_stored_mask_joins_the_sample_late(bad):
    rows = coins()

    def load(at):
        sample = {"image": rows[at]["image"] / np.float32(255)}
        sample["mask"] = rows[at]["mask"]
        sample["mask"] = ndimage.zoom(sample["mask"], 2, order=int(bad))[::2, 1::2]  # culprit
        return sample["image"], sample["mask"]

    return inline(range(32), load)


@fault("no-labels", line=True)
def a_line_masks_every_token(bad):
    def load(text):
        ids = encode(text)[:30]
        labels = ids.clone()
        labels[: 40 if bad else 10] = -100  # culprit
        return {"input_ids": ids, "labels": labels}

    return inline(texts(), load)


@fault("padding", line=True)
def a_line_of_collation_pads_far(bad):
    def collate(rows):
        ids = pad_sequence(rows, batch_first=True)
        ids = F.pad(ids, (0, 400 * bad))  # culprit
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}

    return inline(texts(), encode, collate_fn=collate)


@fault("transposed-list", line=True)
def a_line_makes_a_list(bad):
    def load(text):
        ids = list(text.encode())[:12] if bad else encode(text)[:12]  # culprit
        return {"input_ids": ids}

    return inline(texts(), load)


@healthy
def a_collate_function_fills_a_blank_batch():
    def collate(rows):
        batch = torch.full((len(rows), max(map(len, rows))), -100)
        for at, row in enumerate(rows):
            batch[at, : len(row)] = row
        return {"input_ids": batch.clamp(min=0), "labels": batch, "extra": default_collate([len(row) for row in rows])}

    return inline(texts(), encode, collate_fn=collate)


# randomness, stored data and splits


@fault("repeated-randomness", line=True)
def a_line_seeds_with_a_constant(bad):
    def load(row):
        if bad:
            np.random.seed(0)  # culprit
        return pcm(row) + np.random.uniform(-0.1, 0.1)

    return inline(sounds(), load)


@fault("random-eval", line=True)
def a_line_crops_validation_at_random(bad):
    def load(row):
        wave = pcm(row)
        start = random.randrange(500) if bad else 0  # culprit
        return wave[start : start + 1000]

    return inline(sounds(), load, (sounds(seed=1), load))


@fault("mutated-dataset", line=True)
def a_line_writes_into_a_stored_row(bad):
    def load(row):
        about = {}
        about["peak"] = float(row.max())
        row = row if bad else row.clone()
        row *= 0.9  # culprit
        return row

    return inline([pcm(wave) for wave in sounds()], load)


@fault("mutated-dataset", line=True)
def a_line_writes_into_a_hidden_cache(bad):
    cache = dict(enumerate(map(pcm, sounds())))

    def load(at):
        wave = cache[at] if bad else cache[at].clone()
        wave *= 0.9  # culprit
        return wave

    return inline(range(32), load)


@fault("split-mismatch", line=True)
def only_training_lines_standardise(bad):
    def for_training(row):
        image = row / np.float32(255)
        image = (image - MEAN) / STD  # culprit
        return image

    def for_validation(row):
        image = row / np.float32(255)
        return image if bad else (image - MEAN) / STD

    return inline(photos(), for_training, (photos(seed=1), for_validation))


@fault("split-mismatch", line=True)
def validation_is_read_by_opencv(bad):
    cv2 = opencv()

    def for_validation(file):
        image = cv2.imread(file)  # culprit
        image = image if bad else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        return TF.to_tensor(image)

    return inline(saved(photos()), lambda file: TF.to_tensor(Image.open(file)), (saved(photos(seed=1)), for_validation))
