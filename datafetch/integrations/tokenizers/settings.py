"""Put back the padding and truncation that each call of a fast transformers tokenizer leaves in its backend."""

from __future__ import annotations

from collections.abc import Callable

from datafetch.integrations.tokenizers.reading import library_of
from datafetch.values.reach import attributes_of


def settings_restorer(obj: object) -> Callable[[], None] | None:
    """A function that restores the settings as they are now, if the object is such a tokenizer."""
    backend = attributes_of(obj).get("_tokenizer")
    if backend is None or library_of(obj) != "transformers" or library_of(backend) != "tokenizers":
        return None
    padding, truncation = backend.padding, backend.truncation

    def restore() -> None:
        if backend.padding != padding:
            backend.enable_padding(**padding) if padding else backend.no_padding()
        if backend.truncation != truncation:
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()

    return restore
