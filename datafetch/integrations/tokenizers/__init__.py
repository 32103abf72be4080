"""Find a pipeline's tokenizers and copy their vocabularies.

No tokenizer is ever called to encode: that would change a fast one's padding and truncation, and turn off its
parallelism in workers that are forked later.
"""
