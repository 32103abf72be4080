import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import datafetch
from datafetch.integrations.tokenizers.finding import find_vocabularies
from datafetch.integrations.tokenizers.reading import vocabulary_of
from tests.analysis.language import bert, causal, sentences, seq2seq, transformers
from tests.downloads import downloaded


@pytest.fixture(scope="module")
def gpt2():
    name = downloaded("distilbert/distilgpt2", "config.json", "tokenizer.json", "tokenizer_config.json")
    return transformers().AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")


def answers(tokenizer, *texts):
    prompt = tokenizer("Say it:")["input_ids"]
    ends = [tokenizer(text + tokenizer.eos_token)["input_ids"] for text in texts]
    rows = [{"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids} for ids in ends]
    return DataLoader(rows, len(rows), collate_fn=transformers().DataCollatorForSeq2Seq(tokenizer))


def test_rows_are_shown_as_text_and_a_small_file_reads_the_same(gpt2, tmp_path):
    capture = datafetch.peek(answers(gpt2, " <b>日本\x1b[0m", " one two" * 100 + " last"))
    shown = str(capture)
    for line in ("ignored  Say it:", r"trained  <b>日本\x1b[0m<|endoftext|>", "padding  <|endoftext|> ×", "% trained"):
        assert line in shown
    assert " tokens … " in " ".join(shown.split())
    assert "last<|endoftext|>" in shown
    capture.save(tmp_path / "a.db")
    assert str(datafetch.load(tmp_path / "a.db")) == shown
    assert (tmp_path / "a.db").stat().st_size < 100_000
    capture.export(tmp_path / "a.html")
    assert '<span class="df-is-trained">&lt;b&gt;日本' in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_a_live_file_holds_the_texts(tmp_path):
    loader = datafetch.wrap(answers(causal(), " the value"))
    with loader.data_fetcher.enable(to=tmp_path / "a.db"):
        list(loader)
    assert "trained  the value</s>" in str(datafetch.load(tmp_path / "a.db"))


def test_finding_a_tokenizer_leaves_it_as_it_was():
    tokenizer = causal()
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=5)
    before = pickle.dumps(tokenizer)
    (vocabulary,) = find_vocabularies(lambda rows: tokenizer.pad(rows), None)
    assert (vocabulary.pad, vocabulary.ends[0]) == (tokenizer.pad_token_id, tokenizer.eos_token_id)
    assert pickle.dumps(tokenizer) == before


def test_a_peek_puts_back_the_settings_that_the_collator_changes():
    tokenizer = causal()
    before = tokenizer.backend_tokenizer.to_str()
    options = {"padding": True, "truncation": True, "max_length": 5, "return_tensors": "pt"}
    datafetch.peek(DataLoader(["a", "b c"], 2, collate_fn=lambda texts: tokenizer(texts, **options)))
    assert tokenizer.backend_tokenizer.to_str() == before


def test_every_text_is_spelt_as_it_was(gpt2):
    vocabulary = vocabulary_of(gpt2)

    @given(st.text("a Z.\n\x00\x7f\xa0\xadéĠ▁日😀"))
    def check(text):
        assert b"".join(map(vocabulary.text_of, gpt2(text)["input_ids"])).decode() == text

    check()


@pytest.mark.parametrize(("make", "text"), [(bert, " [CLS] the unbinding [SEP]"), (seq2seq, " the unbinding</s>")])
def test_word_pieces_are_joined(make, text):
    tokenizer = make()
    assert b"".join(map(vocabulary_of(tokenizer).text_of, tokenizer("the unbinding")["input_ids"])).decode() == text


def with_tiktoken():
    ranks = {bytes([at]): at for at in range(256)} | {b"th": 256, b"the": 257}
    special = {"<|endoftext|>": 258}
    encoding = pytest.importorskip("tiktoken").Encoding(
        "bytes", pat_str=r"\s?\S+", mergeable_ranks=ranks, special_tokens=special
    )
    return lambda text, ends: encoding.encode(text) + [encoding.eot_token] * ends, "<|endoftext|>"


def with_sentencepiece():
    sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    options = {"vocab_size": 500, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences(400)), model_writer=model, **options)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return lambda text, ends: processor.encode(text) + [processor.eos_id()] * ends, "</s>"


@pytest.mark.parametrize("make", [with_tiktoken, with_sentencepiece])
@pytest.mark.parametrize(("ends", "codes"), [(1, []), (2, ["doubled-token"])])
def test_tokenizers_of_other_libraries_are_found_and_read(make, ends, codes, tmp_path):
    encode, end = make()

    def collate(texts):
        return {"input_ids": torch.tensor([encode(text, ends) for text in texts])}

    texts = [f"{text[:20].strip()} 日本" for text in sentences(12)]
    capture = datafetch.scan(DataLoader(texts, 1, shuffle=True, collate_fn=collate))
    assert [one.code for one in capture.check()] == codes
    assert f" 日本{end}" in str(capture)
    capture.save(tmp_path / "a.db")
    assert str(datafetch.load(tmp_path / "a.db")) == str(capture)


def test_a_tokenizer_that_is_given_after_a_scan_rejudges_and_says_so(capsys):
    rows = [{"input_ids": torch.tensor([1, 1, 2 + at, 3, 4, 5])} for at in range(3)]
    capture, table = datafetch.scan(DataLoader(rows, 3, shuffle=True)), ["<pad>", "<s>", "an", "old", "red", "fox"]
    assert list(capture.check()) == []
    assert "Pass tokenizer=" in str(capture)
    findings = capture.check(tokenizer=table)
    assert [one.code for one in findings] == ["doubled-token"]
    assert any("only the kept samples" in note for note in findings.notes)
    capture.show(tokenizer=table)
    assert "<s> <s> an old red fox" in capsys.readouterr().out
    with pytest.raises(TypeError, match="needs a decode"):
        capture.show(tokenizer="gpt2")
