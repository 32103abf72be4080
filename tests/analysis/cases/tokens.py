"""Faults in token ids, their labels and their masks, and in pairs."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from tests.analysis.cases.registry import fault, healthy
from tests.analysis.language import bert, causal, exchanges, sentences, seq2seq, transformers, word_table
from tests.analysis.material import data, photos, sounds


class Rows(Dataset):
    """Makes each sample with a function that is no op, so that only its statements are seen."""

    def __init__(self, rows, make=None, **held):
        self.rows, self.loader = rows, make
        vars(self).update(held)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return self.loader(row) if self.loader else row


def beforehand(rows, make):
    return Rows([dict(make(row)) for row in rows])


def copying(tokenizer):
    return transformers().DataCollatorForLanguageModeling(tokenizer, mlm=False)


def keeping(tokenizer):
    return transformers().DataCollatorForSeq2Seq(tokenizer)


def padding(tokenizer):
    return transformers().DataCollatorWithPadding(tokenizer)


def padded(samples, value=0):
    return tuple(pad_sequence(rows, batch_first=True, padding_value=value) for rows in zip(*samples, strict=True))


def instruction(tokenizer, row, limit=None):
    prompt = tokenizer(row["prompt"] + "\nAnswer:")["input_ids"]
    answer = [*tokenizer(" " + row["answer"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    return {"input_ids": (prompt + answer)[:limit], "labels": ([-100] * len(prompt) + answer)[:limit]}


def chat(tokenizer, row):
    turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["answer"]}]
    prompt = tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    return prompt, tokenizer.apply_chat_template(turns, tokenize=False)


def blocks(tokenizer, width=32):
    stream = [token for text in sentences(96) for token in tokenizer(text + "</s>")["input_ids"]]
    return torch.tensor(stream[: len(stream) // width * width]).view(-1, width)[:32]


# shifted-labels


@fault("shifted-labels")
def the_collator_shifts_padded_labels(bad):
    tokenizer = causal(side="left")

    def collate(rows):
        batch = dict(keeping(tokenizer)(rows))
        if bad:
            batch["labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        return batch

    return data(beforehand(exchanges(), lambda row: instruction(tokenizer, row)), collate_fn=collate)


@fault("shifted-labels")
def targets_are_shifted_twice(bad):
    tokenizer = causal()
    return data(Rows(blocks(tokenizer), lambda ids: (ids[:-2], ids[2:] if bad else ids[1:-1]), tokenizer=tokenizer))


@fault("shifted-labels")
def the_decoder_is_fed_its_labels(bad):
    tokenizer = seq2seq()

    def collate(rows):
        batch = dict(tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt"))
        ids = tokenizer([row["answer"] for row in rows], padding=True, return_tensors="pt")["input_ids"]
        batch["decoder_input_ids"] = ids if bad else F.pad(ids[:, :-1], (1, 0), value=tokenizer.pad_token_id)
        return batch | {"labels": ids.masked_fill(ids == tokenizer.pad_token_id, -100)}

    return data(Rows(exchanges()), collate_fn=collate)


@healthy
def shifted_targets_are_padded_for_an_ignore_index():
    table = word_table()

    def encode(text):
        ids = torch.tensor([2, *map(table.get, text.split()), 3])
        return ids[:-1], ids[1:]

    return data(Rows(sentences(), encode), collate_fn=padded)


@healthy
def tokens_and_labels_are_shifted_with_a_loss_mask():
    rows = blocks(causal())
    return data(Rows(rows, lambda ids: {"tokens": ids[:-1], "labels": ids[1:], "loss_mask": (ids[:-1] != 2).float()}))


# doubled-token


@fault("doubled-token")
def a_template_is_tokenised_with_special_tokens(bad):
    tokenizer = causal("<s> $A", pad="</s>", side="left")
    rows = beforehand(exchanges(), lambda row: tokenizer(chat(tokenizer, row)[1], add_special_tokens=bad))
    return data(rows, collate_fn=padding(tokenizer))


@fault("doubled-token")
def the_end_token_is_written_out_as_well(bad):
    tokenizer = seq2seq()

    def encode(row):
        return {**tokenizer(row["prompt"]), "labels": tokenizer(row["answer"] + "</s>" * bad)["input_ids"]}

    return data(beforehand(exchanges(), encode), collate_fn=keeping(tokenizer))


@fault("doubled-token")
def prompt_and_answer_each_get_a_start_token(bad):
    tokenizer = causal("<s> $A")

    def encode(row):
        prompt, answer = tokenizer(row["prompt"]), tokenizer(row["answer"] + "</s>", add_special_tokens=bad)
        labels = [-100] * len(prompt["input_ids"]) + answer["input_ids"]
        return {"input_ids": prompt["input_ids"] + answer["input_ids"], "labels": labels}

    return data(beforehand(exchanges(), encode), collate_fn=keeping(tokenizer))


@fault("doubled-token")
def a_table_of_words_gets_two_starts(bad):
    table = word_table()
    rows = Rows(sentences(), lambda text: (torch.tensor([2] * (1 + bad) + [*map(table.get, text.split()), 3]),))
    return data(rows, collate_fn=padded)


@fault("doubled-token")
def two_starts_with_no_tokenizer_in_reach(bad):
    tokenizer = bert()
    options = {"padding": "max_length", "max_length": 48, "return_tensors": "pt"}
    encoded = tokenizer(["[CLS] " * bad + text for text in sentences()], **options)
    return data(Rows([{key: rows[at] for key, rows in encoded.items()} for at in range(32)]))


@healthy
def padding_with_the_end_token_has_no_mask():
    tokenizer = causal(pad="</s>")
    rows = Rows(sentences(), lambda text: (torch.tensor(tokenizer(text + "</s>")["input_ids"]),))
    return data(rows, collate_fn=lambda samples: padded(samples, 2))


@healthy
def a_pair_has_two_separators():
    tokenizer = causal("<s> $A </s>")
    rows = beforehand(exchanges(), lambda row: {**tokenizer(f"{row['prompt']}</s></s>{row['answer']}"), "label": 1})
    return data(rows, collate_fn=padding(tokenizer))


# masked-end


@fault("masked-end")
def the_pad_token_is_the_end_token(bad):
    tokenizer = causal(pad="</s>" if bad else "<pad>", side="left")
    return data(beforehand(sentences(), lambda text: tokenizer(text + "</s>")), collate_fn=copying(tokenizer))


@fault("masked-end")
def packed_blocks_lose_their_separators(bad):
    tokenizer = causal(pad="</s>" if bad else "<pad>")
    return data(Rows([{"input_ids": ids.tolist()} for ids in blocks(tokenizer)]), collate_fn=copying(tokenizer))


@fault("masked-end")
def both_masks_are_made_from_the_pad_id(bad):
    tokenizer = causal(pad="</s>")

    def collate(rows):
        ids = pad_sequence(rows, batch_first=True, padding_value=2)
        real = ids != 2 if bad else pad_sequence([row >= 0 for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(~real, -100)}

    return data(Rows(sentences(), lambda text: torch.tensor(tokenizer(text + "</s>")["input_ids"])), collate_fn=collate)


@fault("masked-end")
def the_assistant_span_stops_before_the_end_of_its_turn(bad):
    tokenizer = causal()

    def encode(row):
        prompt, ids = (tokenizer(text)["input_ids"] for text in chat(tokenizer, row))
        return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) : -1 - bad] + [-100] * (1 + bad)}

    return data(beforehand(exchanges(), encode), collate_fn=keeping(tokenizer))


@healthy
def flattened_samples_mask_their_first_tokens():
    tokenizer = causal(pad="</s>")
    rows = beforehand(sentences(), lambda text: tokenizer(f"</s>{text}</s>"))
    return data(rows, collate_fn=transformers().DataCollatorWithFlattening(return_seq_idx=True))


# wrong-loss-mask


@fault("wrong-loss-mask")
def labels_copy_the_padding(bad):
    tokenizer = causal(pad="</s>")

    def encode(text):
        sample = tokenizer(text + "</s>", padding="max_length", max_length=48, return_tensors="pt")
        labels = sample["input_ids"] if bad else sample["input_ids"].masked_fill(sample["attention_mask"] == 0, -100)
        return {key: rows[0] for key, rows in {**sample, "labels": labels}.items()}

    return data(Rows(sentences(), encode))


@fault("wrong-loss-mask")
def a_decoders_labels_keep_their_padding(bad):
    tokenizer = seq2seq()

    def encode(row):
        labels = tokenizer(row["answer"], padding="max_length" if bad else False, max_length=48)["input_ids"]
        return {**tokenizer(row["prompt"]), "labels": labels}

    return data(beforehand(exchanges(), encode), collate_fn=keeping(tokenizer))


@fault("wrong-loss-mask")
def labels_are_padded_on_the_other_side(bad):
    tokenizer = causal(side="left")

    def collate(rows):
        batch = tokenizer.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        labels = [torch.tensor(row["labels"]) for row in rows]
        return {**batch, "labels": pad_sequence(labels, True, -100, "right" if bad else "left")}

    return data(beforehand(exchanges(), lambda row: instruction(tokenizer, row)), collate_fn=collate)


@fault("wrong-loss-mask")
def the_collator_copies_over_the_labels(bad):
    tokenizer = causal()

    def collate(rows):
        return (
            copying(tokenizer)([{"input_ids": row["input_ids"]} for row in rows]) if bad else keeping(tokenizer)(rows)
        )

    return data(beforehand(exchanges(), lambda row: instruction(tokenizer, row)), collate_fn=collate)


@fault("wrong-loss-mask")
def the_prompt_is_measured_with_an_end_token(bad):
    tokenizer = causal("<s> $A </s>")

    def encode(row):
        ids = tokenizer(f"Task: {row['prompt']}\nAnswer: {row['answer']}")["input_ids"]
        length = len(tokenizer(f"Task: {row['prompt']}\nAnswer:")["input_ids"]) - (not bad)
        return {"input_ids": ids, "labels": [-100] * length + ids[length:]}

    return data(Rows(exchanges(), encode), collate_fn=keeping(tokenizer))


@fault("wrong-loss-mask")
def left_padding_is_forgotten_in_samples_that_were_tokenised_beforehand(bad):
    tokenizer = causal(side="left")

    def collate(rows):
        batch = tokenizer.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        positions = torch.arange(batch["input_ids"].shape[1]) + 1 if bad else batch["attention_mask"].cumsum(1)
        is_prompt = positions <= torch.tensor([[row["prompt_length"]] for row in rows])
        return {**batch, "labels": batch["input_ids"].masked_fill(is_prompt | (batch["attention_mask"] == 0), -100)}

    samples = [instruction(tokenizer, row) for row in exchanges()]
    rows = [{"input_ids": one["input_ids"], "prompt_length": one["labels"].count(-100)} for one in samples]
    return data(Rows(rows), collate_fn=collate)


@fault("wrong-loss-mask")
def the_loss_mask_is_inverted(bad):
    tokenizer = causal()

    def encode(row):
        ids, labels = map(torch.tensor, instruction(tokenizer, row).values())
        return ids, ids.masked_fill((labels < 0) != bad, -100)

    def collate(samples):
        return padded(samples, 3)[0], padded(samples, -100)[1]

    return data(Rows(exchanges(), encode), collate_fn=collate)


@fault("wrong-loss-mask")
def labels_are_copied_after_the_masking(bad):
    tokenizer = bert()

    def collate(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        chosen = (torch.rand(batch["input_ids"].shape) < 0.2) & (batch["input_ids"] > 4)
        masked = batch["input_ids"].masked_fill(chosen, tokenizer.mask_token_id)
        return {
            **batch,
            "input_ids": masked,
            "labels": (masked if bad else batch["input_ids"]).masked_fill(~chosen, -100),
        }

    return data(Rows(sentences()), collate_fn=collate)


@fault("wrong-loss-mask")
def a_causal_model_gets_the_answer_alone_as_labels(bad):
    tokenizer = causal() if bad else seq2seq()

    def encode(row):
        ids, labels = (tokenizer(text, padding="max_length", truncation=True, max_length=32) for text in row.values())
        is_real = torch.tensor(labels["attention_mask"]) > 0
        labels = torch.tensor(labels["input_ids"]).masked_fill(~is_real, -100)
        return {**{key: torch.tensor(one) for key, one in ids.items()}, "labels": labels}

    return data(Rows(exchanges(), encode))


@healthy
def the_librarys_masked_language_modelling():
    tokenizer = bert()
    return data(
        beforehand(sentences(), tokenizer), collate_fn=transformers().DataCollatorForLanguageModeling(tokenizer)
    )


@healthy
def tags_are_padded_by_the_librarys_collator():
    tokenizer = bert()

    def encode(text):
        ids = tokenizer(text)["input_ids"]
        return {"input_ids": ids, "labels": [-100, *(token % 5 for token in ids[1:-1]), -100]}

    return data(
        beforehand(sentences(), encode), collate_fn=transformers().DataCollatorForTokenClassification(tokenizer)
    )


@healthy
def a_translation_pads_both_sides_for_an_ignore_index():
    table = word_table()

    def encode(row):
        return tuple(torch.tensor([2, *map(table.get, text.split()), 3]) for text in row.values())

    return data(Rows(exchanges(), encode), collate_fn=padded)


@healthy
def every_assistant_turn_is_trained():
    tokenizer = causal(side="left")

    def encode(rows):
        turns = [instruction(tokenizer, row) for row in rows]
        return {key: [token for turn in turns for token in turn[key]] for key in turns[0]}

    return data(Rows(list(zip(exchanges(), exchanges()[::-1], strict=True)), encode), collate_fn=keeping(tokenizer))


# no-labels and wraparound


@fault("no-labels", indices=[0, 8, 16, 24])
def long_prompts_leave_no_room_for_some_answers(bad):
    tokenizer, rows = causal(), exchanges()
    for row in rows[::8]:
        row["prompt"] = " ".join([row["prompt"]] * 4)[:250]
    return data(
        beforehand(rows, lambda row: instruction(tokenizer, row, 56 if bad else 110)), collate_fn=keeping(tokenizer)
    )


@fault("wraparound")
def token_ids_were_stored_as_signed_shorts(bad):
    stored = (blocks(causal()).numpy() * 33).astype("int16" if bad else "uint16")
    return data(
        Rows(stored, lambda ids: (torch.tensor(ids[:-1].astype("int64")), torch.tensor(ids[1:].astype("int64"))))
    )


@fault("wraparound")
def a_large_vocabulary_is_stored_as_unsigned_shorts(bad):
    stored = (blocks(causal()).numpy() * 60).astype("uint16" if bad else "uint32")
    vocabulary = {f"word{at}": at for at in range(90_000)}
    return data(Rows(stored, lambda ids: {"input_ids": torch.tensor(ids.astype("int64"))}, vocabulary=vocabulary))


@healthy
def sound_is_predicted_one_sample_ahead():
    return data(Rows(sounds(), lambda wave: (torch.tensor(wave[:-1]).long(), torch.tensor(wave[1:]).long())))


# truncation


@fault("truncation")
def most_answers_were_cut_beforehand(bad):
    tokenizer = causal()
    rows = beforehand(exchanges(), lambda row: instruction(tokenizer, row, 40 if bad else 52))
    return data(rows, collate_fn=keeping(tokenizer))


@fault("truncation")
def every_answer_was_cut_beforehand(bad):
    tokenizer = causal()
    long = [row | {"answer": " ".join([row["answer"]] * 4)} for row in exchanges(16)]
    rows = beforehand(long, lambda row: instruction(tokenizer, row, 48 if bad else None))
    return data(rows, collate_fn=keeping(tokenizer))


@fault("truncation")
def every_review_is_cut_by_the_collator(bad):
    tokenizer = bert()

    def collate(samples):
        texts, labels = zip(*samples, strict=True)
        options = {"padding": True, "truncation": True, "max_length": 16 if bad else 128, "return_tensors": "pt"}
        return tokenizer(list(texts), **options), torch.tensor(labels)

    return data(Rows([(" ".join(row.values()), at % 2) for at, row in enumerate(exchanges())]), collate_fn=collate)


@fault("truncation")
def summaries_are_cut_and_closed(bad):
    tokenizer = seq2seq()

    def encode(row):
        labels = tokenizer(row["answer"], truncation=True, max_length=16 if bad else 64)["input_ids"]
        return {**tokenizer(row["prompt"]), "labels": labels}

    return data(beforehand(exchanges(), encode), collate_fn=keeping(tokenizer))


@fault("truncation")
def words_are_sliced_to_a_length(bad):
    table = word_table()

    def encode(text):
        ids = [table[word] for word in text.split()]
        ids = ids[: 8 if bad else 24]
        return torch.tensor(ids + [0] * ((8 if bad else 24) - len(ids))), len(text) % 2

    return data(Rows(sentences(), encode))


@healthy
def long_prompts_lose_their_start():
    tokenizer = causal()
    rows = beforehand(exchanges(), lambda row: {key: ids[-40:] for key, ids in instruction(tokenizer, row).items()})
    return data(rows, collate_fn=keeping(tokenizer))


@healthy
def each_document_is_split_into_chunks():
    tokenizer = causal()
    documents = [tokenizer(" ".join(sentences(6, 6 * at)) + "</s>")["input_ids"] for at in range(8)]
    rows = [{"input_ids": ids[at : at + 24]} for ids in documents for at in range(0, len(ids) - 4, 24)]
    return data(Rows(rows), collate_fn=copying(tokenizer))


@healthy
def windows_are_cropped_from_long_documents():
    tokenizer = causal()

    def crop(text):
        ids = torch.tensor(tokenizer(text)["input_ids"])
        start = int(torch.randint(len(ids) - 33, ()))
        return ids[start : start + 32], ids[start + 1 : start + 33]

    return data(Rows([" ".join(sentences(6, at)) for at in range(32)], crop))


# model-mismatch has its cases in tests/analysis/test_model_mismatch.py, since they need a model.

# identical-pair


@fault("identical-pair", indices=[5])
def one_preference_has_the_same_answer_twice(bad):
    rows = [{"chosen": row["prompt"], "rejected": row["answer"]} for row in exchanges()]
    rows[5]["rejected"] = rows[5]["chosen" if bad else "rejected"]
    return data(Rows(rows))


@fault("identical-pair")
def the_collator_cuts_off_where_the_answers_differ(bad):
    tokenizer = causal()

    def collate(rows):
        texts = [row["prompt"] + row[side] for side in ("chosen", "rejected") for row in rows]
        return tokenizer(texts, padding=True, truncation=True, max_length=32 if bad else 256, return_tensors="pt")

    prompts = [" ".join(sentences(4, at)) if at % 8 == 0 else text[:20] for at, text in enumerate(sentences())]
    rows = [{"prompt": prompt, "chosen": " Yes, it is.", "rejected": " No."} for prompt in prompts]
    return data(Rows(rows), collate_fn=collate)


@fault("identical-pair")
def noise_is_added_in_place(bad):
    def degrade(photo):
        first = torch.from_numpy(photo / np.float32(255)).permute(2, 0, 1)
        second = first if bad else first.clone()
        second += 0.1 * torch.randn_like(second)
        return second, first

    return data(Rows(photos(), degrade))


@fault("identical-pair")
def the_noisy_wave_is_the_clean_one(bad):
    def mix(seed):
        wave = torch.sin(torch.arange(2000) / (3 + seed)) * 0.5
        return {"noisy": wave + (0 if bad else 0.1) * torch.randn(2000), "clean": wave}

    return data(Rows(range(32), mix))


@healthy
def an_autoencoder_jitters_its_input():
    def jitter(photo):
        image = torch.from_numpy(photo / np.float32(255)).permute(2, 0, 1)
        image *= 1 - 0.1 * torch.rand(())
        target = image.clone()
        return image, target

    return data(Rows(photos(), jitter))


@healthy
def half_of_the_waves_are_left_clean():
    def mix(seed):
        wave = torch.sin(torch.arange(2000) / (3 + seed)) * 0.5
        return {"noisy": wave + seed % 2 * 0.1 * torch.randn(2000), "clean": wave}

    return data(Rows(range(32), mix))
