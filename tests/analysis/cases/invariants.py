"""Faults that break what holds for nearly every healthy pipeline, and healthy pipelines that come close."""

import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.analysis.cases.registry import fault, healthy, opencv
from tests.analysis.cases.tokens import Rows, beforehand, instruction, keeping, padded
from tests.analysis.language import bert, causal, exchanges, sentences, seq2seq, transformers, word_table
from tests.analysis.material import IMAGENET, Made, chain, coins, data, new_folder, photos, saved, wines


def rng(seed=0):
    return np.random.default_rng(seed)


def floats(*shape, seed=0):
    return rng(seed).normal(size=shape).astype("float32")


def ragged(count, low, high, *rest, seed=0):
    return [
        floats(length, *rest, seed=1000 * seed + at) for at, length in enumerate(rng(seed).integers(low, high, count))
    ]


def pad_fields(samples):
    return {key: pad_sequence([torch.as_tensor(one[key]) for one in samples], batch_first=True) for key in samples[0]}


# Odd samples


@fault("odd-sample", indices=[9], line=True)
def a_filter_removes_every_point_of_one_cloud(faulty):
    clouds = [cloud + 50 * (faulty and at == 9) for at, cloud in enumerate(ragged(48, 40, 90, 3))]

    def crop(cloud):
        near = cloud[np.abs(cloud).max(axis=1) < 10]  # culprit
        return {"points": torch.from_numpy(near)}

    return data(Rows(clouds, crop), collate_fn=pad_fields)


@fault("odd-sample", indices=[4, 30], line=True)
def two_rows_of_a_table_hold_a_code_for_missing(faulty):
    table = floats(64, 12)
    table[[4, 30], 5] = -9999 if faulty else 0

    def load(at):
        row = table[at]  # culprit
        return torch.from_numpy(row * 2), at % 3

    return data(Rows(range(64), load))


@fault("odd-sample", indices=[3, 17])
def two_stored_pictures_are_centred_and_the_rest_are_not(faulty):
    images = [T.functional.to_tensor(one) for one in photos(48)]
    return data(Rows([(2 * one - 1 if faulty and at in (3, 17) else one, at % 3) for at, one in enumerate(images)]))


@fault("odd-sample", indices=[20])
def one_translation_is_a_whole_paragraph(faulty):
    lengths = rng().integers(10, 60, 80)
    pairs = [
        (torch.randint(5, 99, (size,)), torch.randint(5, 99, (int(size * rng(at).uniform(0.9, 1.3)),)))
        for at, size in enumerate(lengths.tolist())
    ]
    pairs[20] = (pairs[20][0], pairs[20][1].repeat(9 if faulty else 1))
    return data(Rows(pairs), collate_fn=padded)


@healthy
def amounts_and_lengths_with_heavy_tails():
    lengths = (8 + 6 * rng().pareto(1.2, 300)).astype(int).clip(max=900)
    rows = [
        {"x": rng(at).pareto(0.9, size).astype("float32"), "y": rng(at).lognormal(0, 3, 1).astype("float32")}
        for at, size in enumerate(lengths)
    ]
    return data(Rows(rows), collate_fn=pad_fields, batch_size=1)


@healthy
def a_few_pictures_have_no_objects():
    rows = [
        {"image": T.functional.to_tensor(one["image"]), "boxes": torch.from_numpy(one["boxes"])[: at % 20]}
        for at, one in enumerate(coins(48))
    ]
    return data(
        Rows([row | {"labels": torch.ones(len(row["boxes"]), dtype=torch.long)} for row in rows]), collate_fn=list
    )


@healthy
def a_few_users_have_no_history():
    lengths = rng().geometric(0.08, 200) - 1
    return data(Rows([{"items": torch.randint(1, 500, (size,))} for size in lengths.tolist()]), collate_fn=list)


@healthy
def a_rare_augmentation_fills_a_patch_with_noise():
    return data(Made(photos(96), chain(T.ToTensor(), T.RandomErasing(p=0.05, value="random"))))


# Fields that must agree


class Columns(Dataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


@fault("misaligned-fields")
def rows_are_filtered_and_their_labels_are_not(faulty):
    table, labels, kept = floats(120, 6), rng(1).integers(0, 5, 120), rng(2).random(120) < 0.9
    return data(Columns(table[kept], (labels if faulty else labels[kept]).tolist()))


@healthy
def a_list_of_indices_picks_the_first_rows():
    class Picked(Dataset):
        def __init__(self):
            self.table, self.indices = floats(120, 6), list(range(96))

        def __len__(self):
            return len(self.indices)

        def __getitem__(self, index):
            return self.table[self.indices[index]]

    return data(Picked())


@healthy
def a_series_is_one_longer_than_its_next_values():
    series = floats(97, 4)

    class Next(Columns):
        def __len__(self):
            return len(self.labels)

    return data(Next(series, series[1:]))


@fault("misaligned-fields", line=True)
def points_are_filtered_and_their_classes_are_not(faulty):
    def load(cloud):
        labels = (cloud[:, 0] > 0).astype("int64")
        kept = cloud[:, 2] > -1
        points = cloud[kept]  # culprit
        return {"points": points, "labels": labels if faulty else labels[kept]}

    return data(Rows(ragged(48, 60, 120, 3), load), collate_fn=pad_fields)


@fault("misaligned-fields", indices=[6])
def one_mask_is_turned_against_its_photo(faulty):
    rows = [{"image": one["image"][:, :48].copy(), "mask": one["mask"][:, :48].copy()} for one in coins()]
    rows[6]["mask"] = rows[6]["mask"].T.copy() if faulty else rows[6]["mask"]
    return data(Rows(rows), batch_size=1)


@healthy
def labels_are_taken_at_every_fourth_frame():
    def load(frames):
        labels = (frames[:, 0] > 0).astype("int64")
        return {"features": frames, "labels": labels[::4]}

    return data(Rows(ragged(48, 60, 120, 5), load), collate_fn=pad_fields)


@fault("misaligned-fields")
def a_text_collator_meets_samples_with_sound(faulty):
    words = bert()
    rows = [{"audio": floats(2000, seed=at) / 9, **words(text)} for at, text in enumerate(sentences())]

    def collate(samples):
        batch = dict(words.pad([{"input_ids": one["input_ids"]} for one in samples], return_tensors="pt"))
        return batch if faulty else batch | {"input_values": default_collate([one["audio"] for one in samples])}

    return data(Rows(rows, tokenizer=words), collate_fn=collate)


@fault("misaligned-fields")
def tags_of_words_are_padded_to_the_length_of_the_pieces(faulty):
    words = bert()

    def encode(text):
        tags, row = [len(word) % 3 for word in text.split()], words(text.split(), is_split_into_words=True)
        places = row.word_ids()
        firsts = [
            -100 if at is None or at == before else tags[at]
            for before, at in zip([None, *places], places, strict=False)
        ]
        return {**row, "labels": [-100, *tags] + [-100] * (len(places) - len(tags) - 1) if faulty else firsts}

    return data(beforehand(sentences(), encode), collate_fn=transformers().DataCollatorForTokenClassification(words))


@fault("misaligned-fields", line=True)
def a_packed_row_is_numbered_straight_through(faulty):
    words = causal()

    def collate(samples):
        ids = torch.cat([torch.tensor(one) for one in samples])[None]
        positions = torch.cat([torch.arange(len(one)) for one in samples])[None]
        if faulty:
            positions = torch.arange(ids.shape[1])[None]  # culprit
        return {"input_ids": ids, "position_ids": positions, "labels": ids.clone()}

    return data(Rows([words(text + "</s>")["input_ids"] for text in sentences()], tokenizer=words), collate_fn=collate)


def with_pictures(limit=None, masks=True):
    words = causal()
    words.add_special_tokens({"additional_special_tokens": ["<|image_pad|>"]})
    place = words.convert_tokens_to_ids("<|image_pad|>")

    def encode(at):
        ids = words(" ".join(sentences(1 + 3 * (at % 8 == 0), at))[: 200 if at % 8 == 0 else 40])["input_ids"]
        ids = [*ids[:50], *[place] * 40, *words("It is so.</s>")["input_ids"]][:limit]
        return {"input_ids": ids, "labels": [-100 if masks and one == place else one for one in ids]}

    return data(beforehand(range(32), encode), collate_fn=keeping(words))


@fault("misaligned-fields")
def a_limit_cuts_into_the_placeholders_of_a_picture(faulty):
    return with_pictures(limit=75 if faulty else None)


@fault("wrong-loss-mask")
def placeholders_of_a_picture_count_in_the_loss(faulty):
    return with_pictures(masks=not faulty)


# Tokens


@fault("unknown-tokens", line=True)
def a_table_of_words_meets_upper_case(faulty):
    table = word_table()

    def encode(text):
        words = (text.upper() if faulty else text).split()
        ids = [table.get(word, 1) for word in words]  # culprit
        return {"input_ids": torch.tensor(ids)}

    return data(Rows(sentences(48), encode, vocab=table), collate_fn=pad_fields)


@fault("unknown-tokens")
def the_template_is_that_of_another_model(faulty):
    words = causal()
    end = "<|eot_id|>" if faulty else "<|im_end|>"
    return data(beforehand(sentences(), lambda text: words(f"{text}{end}")), collate_fn=keeping(words))


@healthy
def roles_are_marked_in_plain_text():
    words = causal()
    rows = beforehand(exchanges(), lambda row: words(f"<|user|>{row['prompt']}</s><|assistant|>{row['answer']}</s>"))
    return data(rows, collate_fn=keeping(words))


@healthy
def the_commonest_tag_has_the_id_of_the_unknown_word():
    table = word_table()
    rows = [{"input_ids": [table[word] for word in text.split()], "tags": [1] * 9 + [2]} for text in sentences(48)]
    return data(Rows(rows, vocab=table), collate_fn=pad_fields)


@healthy
def a_mask_of_its_own_keeps_the_padding_out_of_the_loss():
    words = causal()

    def collate(texts):
        batch = words([text + "</s>" for text in texts], padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].clone(), "target_mask": batch["attention_mask"].float()}

    return data(Rows(sentences()), collate_fn=collate)


@healthy
def a_mask_of_its_own_takes_over_from_the_samples_labels():
    words = causal()

    def collate(samples):
        batch = keeping(words)(samples)
        return {**batch, "labels": batch["input_ids"].clone(), "mask": batch["labels"] != -100}

    return data(beforehand(exchanges(), lambda row: instruction(words, row)), collate_fn=collate)


def negated(dtype, in_collator):
    rows = [np.where(np.arange(32) < 12, -1, 1) * (30000 * rng(at).random(32) ** 3 + 3) for at in range(32)]

    def split(ids):
        tokens = abs(ids)
        return {"input_ids": tokens, "loss_mask": ids > 0}

    rows = [torch.from_numpy(row.astype(dtype)) for row in rows]
    if in_collator:
        return data(
            Rows([{"input_ids": row} for row in rows]),
            collate_fn=lambda some: split(default_collate(some)["input_ids"]),
        )
    return data(Rows(rows, split))


@healthy
def prompt_ids_are_negated_and_the_collator_takes_their_absolute_value():
    return negated("int64", True)


@healthy
def prompt_ids_are_stored_negated_in_16_bits():
    return negated("int16", False)


@fault("truncation")
def every_target_was_cut_to_one_length_beforehand(faulty):
    words = seq2seq()

    def encode(row):
        labels = words(row["answer"], truncation=True, max_length=10 if faulty else 99)["input_ids"]
        return {**words(row["prompt"]), "labels": labels}

    return data(beforehand(exchanges(), encode), collate_fn=keeping(words))


@fault("masked-end")
def a_vocabulary_has_marks_that_no_caption_gets(faulty):
    table = word_table()
    rows = [(text if faulty else f"<sos> {text} <eos>").split() for text in sentences(48)]

    def shifted(words):
        ids = torch.tensor([table[word] for word in words])
        return ids[:-1], ids[1:]

    return data(Rows(rows, shifted, vocab=table), collate_fn=padded)


@fault("no-labels", line=True)
def a_slice_past_the_end_leaves_nothing_to_predict(faulty):
    def window(at):
        series, start = floats(30, seed=at), 30 if faulty and at % 5 == 0 else 20
        ahead = series[start : start + 8]  # culprit
        future, counted = np.zeros(8, "float32"), np.zeros(8, "float32")
        future[: len(ahead)], counted[: len(ahead)] = ahead, 1
        return {"past": series[:20], "y": future, "loss_mask": counted}

    return data(Rows(range(40), window))


# Speech


def spoken(make, letters_per_second=12):
    letters = {token: at for at, token in enumerate(["<pad>", "<unk>", *"abcdefghijklmnopqrstuvwxyz "])}

    def load(at):
        seconds = 0.5 + at / 40
        labels = rng(at).integers(2, len(letters), int(seconds * letters_per_second))
        wave = floats(int(16000 * seconds), seed=at) / 9
        return {"input_values": make(wave), "labels": labels}

    def collate(samples):
        labels = pad_sequence([torch.as_tensor(one["labels"]) for one in samples], True, -100)
        return {"input_values": pad_fields(samples)["input_values"], "labels": labels}

    return data(Rows(range(32), load, vocab=letters), collate_fn=collate)


@fault("truncation", line=True)
def sound_is_cut_and_its_transcript_is_not(faulty):
    def limited(wave):
        return wave[: 12000 if faulty else 99000]  # culprit

    return spoken(limited)


@fault("model-mismatch")
def transcripts_have_more_letters_than_ctc_has_frames(faulty):
    return spoken(lambda wave: wave, 70 if faulty else 12)


# Targets


@fault("target-leak")
def the_action_is_a_copy_of_the_state(faulty):
    states = floats(65, 6)
    rows = [
        {"camera": T.functional.to_tensor(image), "state": states[at], "action": 2 * states[at + (not faulty)]}
        for at, image in enumerate(photos(64))
    ]
    return data(Rows(rows))


@fault("target-leak")
def a_table_of_single_numbers_has_the_price_twice(faulty):
    table = floats(80, 4)
    return data(Rows([{"rooms": a, "area": b, "fee": 0.03 * (d if faulty else c), "price": d} for a, b, c, d in table]))


@healthy
def the_target_of_diffusion_is_the_noise():
    def noised(image):
        noise = torch.randn(4, 8, 8)
        return {"image": T.functional.to_tensor(image), "jolt": noise, "target": noise.clone()}

    return data(Rows(photos(48), noised))


@healthy
def a_forecaster_gets_its_target_among_the_inputs_and_again_apart():
    rows = [({"past": row[:24], "decoder_target": row[24:]}, (row[24:].copy(), 1.0)) for row in floats(64, 30)]
    return data(Rows(rows))


@healthy
def an_autoencoder_also_gets_a_condition():
    return data(Rows([{"x": row, "condition": row[:3] > 0, "target": row.copy()} for row in floats(64, 12)]))


@fault("discarded-result", line=True)
def the_mask_is_made_from_the_photo_by_a_slip(faulty):
    def load(row):
        image = row["image"]
        mask = row["mask"]
        if not faulty:
            return {"image": np.flip(image, 1).copy(), "target": np.flip(mask, 1).copy()}
        mask = np.flip(image[..., 0], 1).copy()  # culprit
        return {"image": np.flip(image, 1).copy(), "target": mask}

    return data(Rows(coins(), load))


@healthy
def a_stored_target_gives_way_to_a_copy_of_the_input():
    def load(row):
        image = row["image"]
        target = row["mask"]
        target = image.copy()
        return image, target

    return data(Rows(coins(), load))


@fault("wraparound", line=True)
def an_ignore_index_is_written_into_booleans(faulty):
    def load(row):
        target = row["mask"] > 0 if faulty else (row["mask"] > 0).astype("int64")
        target[:6] = -100  # culprit
        return {"image": row["image"], "mask": target.astype("int64")}

    return data(Rows(coins(), load))


def flow_of(values):
    def load(at):
        flow = torch.tensor(values, dtype=torch.float32)[torch.arange(64) * 3 // 64].T[..., None].repeat(1, 1, 64)
        image = T.functional.to_tensor(photos(32)[at])
        return tuple(F.interpolate(one[None], size=(45, 45), mode="bilinear")[0] for one in (image, flow))

    return data(Rows(range(32), load))


@healthy
def a_flow_of_whole_pixels_is_interpolated():
    return flow_of([[-4, 2], [0, 0], [3, -6]])


@healthy
def a_flow_that_only_moves_forwards_is_interpolated():
    return flow_of([[4, 2], [0, 0], [3, 7]])


# Pictures and files


@fault("channel-order", line=True)
def opencv_pixels_are_made_grey_as_rgb(faulty):
    cv2 = opencv()

    def load(path):
        pixels = cv2.imread(path)
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY if faulty else cv2.COLOR_BGR2GRAY)  # culprit
        return T.functional.to_tensor(grey)

    return data(Rows(saved(photos()), load))


def two_files(faulty, spoil, load):
    root = new_folder()
    first, second = saved(photos(), "left", root=root), saved(photos(seed=1), "right", root=root)
    if faulty:
        spoil(first[5], second[5])
    return data(Rows(list(zip(first, second, strict=True)), load))


def open_both(paths):
    left = Image.open(paths[0])
    right = Image.open(paths[1])
    one = T.functional.normalize(T.functional.to_tensor(left), *IMAGENET)
    other = T.functional.normalize(T.functional.to_tensor(right), *IMAGENET)
    return one, other


@fault("load-failure", indices=[5], source="right/0005.png")
def the_second_of_two_files_is_grey(faulty):
    return two_files(faulty, lambda _, path: Image.open(path).convert("L").save(path), open_both)


@fault("load-failure", indices=[5], source="left/0005.png")
def the_first_of_two_files_is_grey(faulty):
    return two_files(faulty, lambda path, _: Image.open(path).convert("L").save(path), open_both)


@fault("load-failure", indices=[5], source="right/0005.png")
def the_second_of_two_files_is_missing(faulty):
    return two_files(faulty, lambda _, path: os.remove(path), open_both)


@healthy
def one_transform_is_called_for_a_photo_and_then_for_a_drawing():
    class Panels(Made):
        def __getitem__(self, index):
            photo, drawing = map(Image.fromarray, self.rows[index])
            return self.transform(photo), self.transform(drawing)

    drawings = [np.where(one > 128, 235, 0).astype("uint8") + one % 20 for one in photos(seed=1)]
    return data(
        Panels(list(zip(photos(), drawings, strict=True)), chain(T.Resize(64), T.ToTensor(), T.Normalize(0.5, 0.5)))
    )


@fault("double-scaling")
def pictures_beside_tokens_end_at_one_level(faulty):
    words = bert()
    rows = [
        {
            **words(text, padding="max_length", max_length=48, return_tensors="np"),
            "pixel_values": T.functional.to_tensor(image) / (255 if faulty else 1),
        }
        for text, image in zip(sentences(), photos(), strict=True)
    ]
    return data(Rows(rows))


@healthy
def a_crop_from_the_corner_leaves_the_numbers_of_the_boxes_alone():
    def load(row):
        image = tv_tensors.Image(torch.from_numpy(row["image"]).permute(2, 0, 1))
        boxes = tv_tensors.BoundingBoxes(row["boxes"] / 2, format="XYXY", canvas_size=(64, 64))
        return v2.functional.crop(image, 0, 0, 48, 56), {"boxes": v2.functional.crop(boxes, 0, 0, 48, 56)}

    return data(Rows(coins(), load), collate_fn=list)


# Splits


@fault("split-mismatch", line=True)
def only_training_vectors_have_length_one(faulty):
    def scaled(row):
        vector = row / np.linalg.norm(row)  # culprit
        return vector, 0

    def held_out(row):
        return (row / 8, 0) if faulty else scaled(row)

    return data(Rows(floats(64, 64), scaled), Rows(floats(32, 64, seed=1), held_out))


@healthy
def training_clouds_are_centred_and_then_jittered():
    def centred(cloud):
        return cloud - cloud.mean(axis=0)

    def jittered(cloud):
        return centred(cloud) + np.float32(random.uniform(0.1, 0.2))

    return data(Rows(floats(48, 64, 3), jittered), Rows(floats(24, 64, 3, seed=1), centred))


@fault("split-mismatch")
def only_training_texts_get_the_instruction(faulty):
    words = causal()

    def rows(texts, opening):
        return beforehand(texts, lambda text: words(f"{opening}{text}</s>"))

    opening = "Below is an instruction. "
    return data(
        rows(sentences(), opening), rows(sentences(16, 40), "" if faulty else opening), collate_fn=keeping(words)
    )


@healthy
def held_out_prompts_have_no_answer_and_no_end():
    words, rows = causal(), exchanges(48)
    train = beforehand(rows[:32], lambda row: instruction(words, row))
    return data(train, beforehand(rows[32:], lambda row: words(row["prompt"] + "\nAnswer:")), collate_fn=keeping(words))


@healthy
def an_op_that_rescales_has_a_chance_in_training_and_none_in_validation():
    def steps(chance):
        return chain(T.ToTensor(), v2.RandomInvert(p=chance), v2.RandomSolarize(0.2, p=chance), T.Normalize(*IMAGENET))

    return data(Made(photos(48), steps(0.95)), Made(photos(seed=1), steps(0)))


@fault("split-mismatch", "Normalize")
def the_op_that_is_missing_is_blamed_and_not_one_with_another_chance(faulty):
    train = chain(T.ToTensor(), v2.RandomInvert(p=0.99), T.Normalize(*IMAGENET))
    val = chain(T.ToTensor(), v2.RandomInvert(p=0), *[T.Normalize(*IMAGENET)] * (not faulty))
    return data(Made(photos(48), train), Made(photos(seed=1), val))


def blocks(documents, width=64):
    ids = np.concatenate(documents)
    return Rows(
        [{"input_ids": row, "labels": row.copy()} for row in ids[: len(ids) // width * width].reshape(-1, width)]
    )


@fault("split-leak")
def held_out_documents_were_packed_into_training_too(faulty):
    documents = [rng(at).integers(5, 30000, 90 + at) for at in range(80)]
    return data(blocks(documents[:60]), blocks(documents[3:60:3] if faulty else documents[60:]))


@healthy
def every_document_begins_with_the_same_licence():
    licence = rng(999).integers(5, 30000, 40)
    documents = [np.concatenate([licence, rng(at).integers(5, 30000, 60 + at)]) for at in range(80)]
    return data(blocks(documents[:60]), blocks(documents[60:]))


@healthy
def a_history_is_held_out_by_its_last_item():
    histories = rng().integers(1, 5000, (64, 50))
    train, val = (
        [{"input_ids": one[at : at + 40], "targets": one[at + 1 : at + 41]} for one in histories] for at in (0, 1)
    )
    return data(Rows(train), Rows(val))


def mixture(**options):
    datasets = pytest.importorskip("datasets")
    table, labels = wines()
    rows = [
        {"x": row / table.max(axis=0), "label": int(label)}
        for row, label in zip(table, rng().permutation(labels), strict=True)
    ]
    parts = [datasets.Dataset.from_list(some).with_format("torch") for some in (rows[:14], rows[14:])]
    return datasets.interleave_datasets(parts, **options) if options else datasets.concatenate_datasets(parts)


@fault("dropped-samples")
def a_mixture_ends_with_its_small_source(faulty):
    return data(mixture(stopping_strategy="first_exhausted") if faulty else mixture())


@healthy
def a_part_of_a_shuffled_table_is_selected():
    return data(mixture().shuffle(seed=0).select(range(40)))


@healthy
def a_stream_is_shuffled_anew_by_its_own_set_epoch():
    return data(mixture().to_iterable_dataset(4).shuffle(seed=0, buffer_size=64))
