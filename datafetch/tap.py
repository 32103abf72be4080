"""The modules that version 0.1 had in this package. See `datafetch.moved`."""

from datafetch.moved import restore_modules

restore_modules(__name__)
