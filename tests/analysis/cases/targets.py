"""Faults in masks, boxes, labels and token lists."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.analysis.cases.registry import albumentations, fault, healthy, monai, on_device, pcm, typed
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
    boxes = torch.tensor([[0.1, 0.2, 0.5, 0.6], [0.3, 0.1, 0.9, 0.4], [0.6, 0.5, 0.8, 0.9]])
    rows = [(image, {"labels": list(range(8)), "boxes": boxes[: at % 4]}) for at, image in enumerate(photos())]
    return data(Made(rows), collate_fn=lambda samples: tuple(zip(*samples, strict=True)))


@healthy
def mixup_and_cutmix():
    mix = v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)])
    return data(
        Labelled(photos(), chain(T.ToTensor(), T.Normalize(*IMAGENET))),
        collate_fn=lambda samples: mix(*default_collate(samples)),
    )
