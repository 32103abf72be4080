"""Records, and the budgeted store that holds them."""

from datafetch.compiled import search_first

__path__[:0] = search_first("records")
