"""Walk, summarise and copy nested values. Nothing here imports torch or PIL before the user has."""

from datafetch.compiled import search_first

__path__[:0] = search_first("values")
