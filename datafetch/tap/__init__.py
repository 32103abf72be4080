"""See inside loaders, datamodules and ops. Workers import this layer, so it never imports Lightning."""

from datafetch.compiled import search_first

__path__[:0] = search_first("tap")
