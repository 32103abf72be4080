"""Faults in how files are paired, read and caught, in results that are lost, and in samples that repeat."""

import functools
import multiprocessing
import os
import random
import zipfile

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, WeightedRandomSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as TF
from torchvision.transforms import v2

from tests.analysis.cases.inline import MEAN, STD, inline
from tests.analysis.cases.order import Lines, shuffled
from tests.analysis.cases.registry import albumentations, fault, healthy, opencv, pcm
from tests.analysis.material import IMAGENET, Labelled, Made, chain, coins, data, new_folder, photos, saved, sounds


def tensor_of(file):
    return TF.to_tensor(Image.open(file))


def tensors_of(files):
    return [tensor_of(file) for file in files]


# mispaired-files


def images_and_masks(image_name="img_{}.png", mask_name="{:04}_seg.png"):
    rows = coins()
    masks = [(one["mask"] > 0) * np.uint8(255) for one in rows]
    return saved([one["image"] for one in rows], "images", image_name), saved(masks, "truth", mask_name)


@fault("mispaired-files")
def numbers_are_sorted_as_text(bad):
    images, masks = images_and_masks()
    return inline(list(zip(sorted(images) if bad else images, masks, strict=True)), tensors_of)


@fault("mispaired-files")
def one_missing_mask_shifts_the_rest(bad):
    images, masks = images_and_masks()
    del masks[20], images[-1 if bad else 20]
    return inline(list(zip(images, masks, strict=True)), tensors_of)


@fault("mispaired-files")
def blurred_and_sharp_photos_are_listed_apart(bad):
    blurred = [np.array(Image.fromarray(one).filter(ImageFilter.BLUR)) for one in photos()]
    low, high = saved(blurred, "a"), saved(photos(), "b")
    return inline(list(zip(low, shuffled(high) if bad else high, strict=True)), tensors_of)


@fault("mispaired-files", line=True)
def clips_meet_other_transcripts(bad):
    folder = new_folder()
    for at, wave in enumerate(sounds()):
        np.save(folder / f"speaker{at % 4}-{at}.npy", wave)
        (folder / f"speaker{at % 4}-{at}.txt").write_text(f"Sentence {at}")
    clips, words = (sorted(folder.glob(pattern)) for pattern in ("*.npy", "*.txt"))

    def load(files):
        wave = pcm(np.load(files[0]))
        text = files[1].read_text()  # culprit
        return wave, text

    return inline(list(zip(clips, shuffled(words) if bad else words, strict=True)), load)


@healthy
def masks_count_from_one():
    images, masks = images_and_masks("{}.png", "{}.png")
    renamed = [mask.replace(f"{at}.png", f"m{at + 1}.png") for at, mask in enumerate(masks)]
    list(map(os.rename, masks, renamed))
    return inline(list(zip(images, renamed, strict=True)), tensors_of)


@healthy
def two_domains_share_their_numbers():
    return inline(list(zip(saved(photos(), "a"), shuffled(saved(photos(seed=1), "b")), strict=True)), tensors_of)


@healthy
def a_second_pair_is_pasted_in():
    pairs = list(zip(*images_and_masks(), strict=True))
    return inline([(*one, *other) for one, other in zip(pairs, pairs[5:] + pairs[:5], strict=True)], tensors_of)


# channel-order


@fault("channel-order", line=True)
def bgr_is_cropped_flipped_and_standardised_inline(bad):
    cv2 = opencv()

    def load(file):
        image = cv2.imread(file)  # culprit
        image = image if bad else image[:, :, ::-1]
        image = image[8:40, 20:60]
        image = image[:, ::-1] / np.float32(255)
        image -= MEAN
        return (image / STD).transpose(2, 0, 1)

    return inline(saved(photos()), load)


@fault("channel-order", line=True)
def rgb_is_converted_once_too_often(bad):
    cv2, A = opencv(), albumentations()

    class Converts(Made):
        def __getitem__(self, index):
            image = np.array(Image.open(self.rows[index]))
            image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if bad else image  # culprit
            return self.transform(image=image)["image"]

    return data(Converts(saved(photos()), A.Compose([A.RandomCrop(48, 48), A.Normalize()])))


@fault("channel-order", line=True)
def rgb_meets_the_means_of_caffe(bad):
    def load(file):
        image = np.float32(Image.open(file))  # culprit
        return (image if bad else image[..., ::-1]) - np.float32([103.939, 116.779, 123.68])

    return inline(saved(photos()), load)


@healthy
def bgr_is_converted_in_passing_or_meets_its_own_statistics():
    cv2 = opencv()

    def fused(file):
        image = cv2.imread(file)
        image = cv2.resize(image[4:36, 20:60, ::-1], (64, 64))
        return (image / np.float32(255) - MEAN) / STD

    def halves(file):
        return (cv2.imread(file) / np.float32(255) - 0.5) / 0.25

    files = saved(photos(48))
    return data(ConcatDataset([Made(files[:24], make=fused), Made(files[24:], make=halves)]))


# clipped-values


def deep_photos(factor):
    return [(one.mean(2) * factor).astype("uint16") for one in photos()]


@fault("clipped-values")
def image_folder_reads_twelve_bits(bad):
    root = new_folder()
    saved(deep_photos(16) if bad else photos(), root=root)
    return data(ImageFolder(root, chain(T.Resize(32), T.ToTensor())))


@fault("clipped-values", None, [6], line=True)
def one_scan_of_many_has_sixteen_bits(bad):
    images = [one[..., 0].copy() for one in photos()]
    images[6] = deep_photos(257)[6] if bad else images[6]

    def load(file):
        image = Image.open(file)
        image = image.convert("L")  # culprit
        return TF.to_tensor(image)

    return inline(saved(images), load)


@fault("clipped-values", line=True)
def samples_of_sixteen_bits_are_clamped_to_one(bad):
    def load(row):
        wave = torch.from_numpy(row) / (1 if bad else 32768)
        wave = wave.clamp(-1, 1)  # culprit
        return {"audio": wave}

    return inline(sounds(), load)


@fault("clipped-values", line=True)
def floats_are_cast_to_bytes_unscaled(bad):
    def load(row):
        image = row / 256
        image = (image * (1 if bad else 255)).astype("uint8")  # culprit
        return TF.to_tensor(image)

    return inline(photos(), load)


@healthy
def sixteen_bits_are_scaled_windowed_and_thresholded():
    def load(file):
        stored = np.array(Image.open(file))
        scaled = (stored >> 8).astype("uint8")
        window = (stored.clip(9000, 20000) - 9000) / np.float32(11000)
        bright = (stored > 300).astype("uint8") * 255
        return {"image": scaled, "second_image": window, "third_image": bright}

    return inline(saved(deep_photos(257)), load)


# discarded-result


@fault("discarded-result", line=True)
def a_resize_is_not_assigned(bad):
    def load(row):
        image = Image.fromarray(row)
        image.resize((32, 32) if bad else image.size)  # culprit
        return TF.to_tensor(image)

    return inline(photos(), load)


@fault("discarded-result", line=True)
def a_text_is_not_lowered(bad):
    def load(text):
        text.lower() if bad else None  # culprit
        return text

    return inline([f"Sample {at}" for at in range(32)], load)


@fault("discarded-result", line=True)
def an_ops_dict_is_dropped(bad):
    A = albumentations()

    class Drops(Made):
        def __getitem__(self, index):
            image = self.rows[index]
            if bad:
                self.transform(image=image)  # culprit
            return TF.to_tensor(image)

    return data(Drops(photos(), A.Compose([A.HorizontalFlip()])))


@fault("discarded-result", line=True)
def an_ops_result_goes_to_a_misspelt_name(bad):
    class Misspells(Made):
        def __getitem__(self, index):
            image = TF.to_tensor(self.rows[index])
            img = self.transform(image)  # culprit
            if bad:
                return image
            return img

    return data(Misspells(photos(), T.RandomCrop(48)))


@fault("discarded-result", line=True)
def each_op_of_a_loop_starts_afresh(bad):
    class Loops(Made):
        def __getitem__(self, index):
            out = image = TF.to_tensor(self.rows[index])
            for op in self.transform:
                if bad:
                    out = op(image)  # culprit
                    continue
                out = op(out)
            return out

    return data(Loops(photos(), [T.RandomCrop(48), T.Resize(32)]))


@healthy
def bare_calls_that_work_in_place_or_keep_their_result():
    cv2 = opencv()

    class Calls(Made):
        def remember(self, index, image):
            self.small[index] = image[::2, ::2].copy()
            return self.small[index]

        def __getitem__(self, index):
            image = self.rows[index].copy()
            cv2.rectangle(image, (2, 2), (9, 9), (255, 0, 0))
            self.remember(index, image)
            tensor = TF.to_tensor(image)
            tensor.clamp_(0, 1)
            tensor.contiguous()
            self.scratch.copy_(tensor * 2)
            torch.mul(tensor, 3, out=self.scratch)
            weak = self.transform(tensor)  # noqa: F841
            return self.target_transform(tensor)

    dataset = Calls(photos(), T.RandomCrop(48))
    dataset.small, dataset.scratch, dataset.target_transform = {}, torch.zeros(3, 64, 64), T.RandomCrop(40)
    return data(dataset)


# swallowed-error


def broken(bad):
    files = saved(photos())
    for file in files[4::9] if bad else ():
        os.truncate(file, 100)
    return files


@fault("swallowed-error", None, [4, 13, 22, 31], line=True, source="0004.png")
def the_next_sample_stands_in(bad):
    class Recurses(Made):
        def __getitem__(self, index):
            try:
                image = Image.open(self.rows[index]).convert("RGB")
            except OSError:
                return self[(index + 1) % len(self)]  # culprit
            return self.transform(image)

    return data(Recurses(broken(bad), chain(T.RandomCrop(48), T.ToTensor())))


@fault("swallowed-error", None, [4, 13, 22, 31], line=True)
def a_black_image_stands_in(bad):
    def load(file):
        try:
            image = Image.open(file).convert("RGB")
        except Exception as error:
            str(error)
            image = Image.new("RGB", (64, 64))  # culprit
        return TF.to_tensor(image), 1

    return inline(broken(bad), load)


@fault("swallowed-error", None, [4, 13, 22, 31], line=True)
def the_first_file_stands_in(bad):
    files = broken(bad)

    def load(file):
        try:
            return tensor_of(file)
        except OSError:
            return tensor_of(files[0])  # culprit

    return inline(files, load)


@healthy
def retries_other_endings_and_missing_masks():
    attempts = []

    def flaky(file):
        attempts.append(file)
        if len(attempts) % 3 == 0:
            raise TimeoutError
        return tensor_of(file)

    def load(file):
        for ending in (".jpg", ".png", ".png"):
            try:
                image = flaky(file.replace(".png", ending))
                break
            except OSError:
                continue
        try:
            mask = tensor_of(f"{file}.mask")
        except FileNotFoundError:
            mask = torch.zeros(1, 64, 64)
        return {"image": image, "mask": mask}

    return inline(saved(photos()), load)


# shared-handle


class Packed(Dataset):
    """Reads its rows with a function, and turns whatever it gets into a sound sample."""

    def __init__(self, read):
        self.loader = read

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.loader(index)
        return torch.arange(4.0) + index


def packed_file():
    path = new_folder() / "rows.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for at in range(64):
            archive.writestr(str(at), bytes(20_000))
    return path


@fault("shared-handle")
def an_archive_is_opened_before_the_fork(bad):
    path = packed_file()
    archive_of = functools.cache(lambda process: zipfile.ZipFile(path))
    archive_of(os.getpid())
    process = os.getpid() if bad else None
    return data(Packed(lambda at: archive_of(process or os.getpid()).fp.seek(20_000 * at + 9)), num_workers=2)


@healthy
def one_handle_is_read_by_position():
    file = packed_file().open("rb")
    return data(Packed(lambda at: os.pread(file.fileno(), 100, 100 * at)), num_workers=2)


@healthy
def one_handle_is_read_under_a_lock():
    file, lock = packed_file().open("rb", buffering=0), multiprocessing.Lock()

    def read(at):
        with lock:
            file.seek(100 * at)
            file.read(100)

    dataset = Packed(read)
    dataset.lock = lock
    return data(dataset, num_workers=2)


# duplicated-samples and fixed-order


@fault("duplicated-samples")
def every_index_gives_the_last_row(bad):
    waves = sounds()
    return inline(range(32), lambda at: pcm(waves[-1 if bad else at]))


@fault("duplicated-samples")
def each_worker_has_its_own_iterator(bad):
    waves = sounds(64)
    rows = iter(waves * 3)
    return inline(range(64), lambda at: pcm(next(rows) if bad else waves[at]), num_workers=2)


@fault("duplicated-samples")
def a_closure_gives_each_part_the_last_gain(bad):
    parts = [Labelled(sounds(), make=lambda row, own=gain: pcm(row) * (gain if bad else own)) for gain in (0.5, 1)]  # noqa: B023
    return data(ConcatDataset(parts))


@fault("duplicated-samples")
def copies_have_other_labels(bad):
    waves = sounds(48)
    return data(Labelled(waves[:16] * 3 if bad else waves, pcm))


@fault("duplicated-samples")
def a_stream_runs_twice(bad):
    return data(Lines(lambda lines, _: shuffled(lines) + lines * bad))


@healthy
def a_set_is_given_twice_to_two_workers():
    waves = Labelled(sounds(), pcm)
    return data(ConcatDataset([waves, waves]), num_workers=2)


@healthy
def a_sampler_and_copied_rows_balance_the_classes():
    rows = [(pcm(wave), int(at < 8)) for at, wave in enumerate(sounds())]
    return data(Made(rows + rows[:8] * 2), sampler=WeightedRandomSampler([1] * 48, 96))


@healthy
def a_queue_of_patches_ignores_its_index():
    class Queue(Made):
        def __getitem__(self, _):
            return pcm(random.choice(self.rows))[random.randrange(500) :][:1000]

    return data(Queue(sounds()), shuffle=False)


@healthy
def an_index_only_counts_random_draws():
    waves = sounds(200)
    return inline(range(32), lambda _: pcm(random.choice(waves)), shuffle=False)


@fault("fixed-order")
def random_crops_come_in_a_fixed_order(bad):
    return inline(sounds(), lambda row: pcm(row[random.randrange(500) :][:1000]), shuffle=not bad)


@healthy
def photometric_distortion_wraps_nothing():
    ops = (
        v2.ToImage(),
        v2.RandomPhotometricDistort(p=0.8),
        v2.ToDtype(torch.float32, scale=True),
        T.Normalize(*IMAGENET),
    )
    images = [np.dstack([one[..., 0]] * 3) for one in photos(64)]
    for image in images:
        image[10:30, 20:40] = 0, 255, 0
    return data(Labelled(images, v2.Compose(ops)))


class Skips(IterableDataset):
    def __init__(self, files):
        self.files = files

    def __iter__(self):
        for file in shuffled(self.files):
            try:
                image = tensor_of(file)
            except OSError:
                continue
            yield image


@healthy
def a_stream_skips_a_few_broken_files():
    return data(Skips(broken(True)))
