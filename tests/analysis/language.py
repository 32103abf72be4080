"""Small real tokenizers, trained on the spot, and texts for them."""

import copy
import functools

import pytest

from tests.analysis.material import texts

TEMPLATE = (
    "{{ bos_token }}{% for one in messages %}<|im_start|>{{ one.role }}\n{{ one.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def transformers():
    return pytest.importorskip("transformers")


def sentences(count=32, skip=0):
    return [f"{text}." for text in texts(400, 40, 110) if text[0].isupper()][skip : skip + count]


def exchanges(count=32):
    pairs = zip(sentences(count), sentences(count, count), strict=True)
    return [{"prompt": prompt, "answer": answer} for prompt, answer in pairs]


@functools.cache
def _trained(kind):
    tokenizers = pytest.importorskip("tokenizers")
    if kind == "wordpiece":
        model, special = tokenizers.BertWordPieceTokenizer(), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    else:
        model = tokenizers.ByteLevelBPETokenizer() if kind == "bytes" else tokenizers.SentencePieceBPETokenizer()
        special = ["<unk>", "<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>"]
    model.train_from_iterator(sentences(400), 1500, special_tokens=special, show_progress=False)
    return tokenizers.Tokenizer.from_str(model.to_str())


def _wrapped(kind, template, **options):
    inner = copy.deepcopy(_trained(kind))
    special = [(token, inner.token_to_id(token)) for token in template.split() if token != "$A"]
    inner.post_processor = pytest.importorskip("tokenizers").processors.TemplateProcessing(template, None, special)
    return transformers().PreTrainedTokenizerFast(tokenizer_object=inner, **options)


def causal(template="$A", pad="<pad>", side="right", kind="bytes"):
    """A tokenizer like GPT-2's or, with the template "<s> $A", like Llama's."""
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": pad}
    return _wrapped(kind, template, padding_side=side, chat_template=TEMPLATE, **tokens)


def seq2seq():
    return causal("$A </s>", kind="pieces")


def bert():
    tokens = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    return _wrapped("wordpiece", "[CLS] $A [SEP]", **tokens)


def word_table():
    words = sorted({word for text in sentences(64) for word in text.split()})
    return {word: at for at, word in enumerate(["<pad>", "<unk>", "<sos>", "<eos>", *words])}
