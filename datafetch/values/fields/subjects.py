"""Recognise the names of subjects: the patients, speakers or videos of which a dataset holds several samples each."""

from __future__ import annotations

import re
from functools import lru_cache

from datafetch.values.fields.roles import has_word, words_of
from datafetch.values.statistics import text_fingerprint

# A model is meant to work on new ones of these, so they belong in one split.
UNITS = ("patient", "subject", "participant", "lesion", "study", "case", "slide", "video", "recording")
# So do these, unless the task is about them, as it is in speech synthesis.
PERSONS = ("speaker", "actor", "writer", "driver", "person")
# These are shared by design as often as by mistake.
GROUPS = ("group", "session", "scene", "user")
# Capture files refer to these by position.
NOUNS = (*UNITS, *PERSONS, *GROUPS)
_SHORT_FORMS = {"sub": "subject", "subj": "subject", "spk": "speaker", "vid": "video", "pat": "patient"}
_NUMBERINGS = ("id", "idx", "index", "uid", "no", "nr", "num", "number", "name", "code")
_IN_A_PATH = re.compile(
    rf"(?<![a-z])({'|'.join([*UNITS, *PERSONS, *_SHORT_FORMS])})[-_ ]?(?:id)?[-_ ]?\d+", re.IGNORECASE
)


@lru_cache(maxsize=1024)
def subject_noun(name: str) -> str | None:
    """`patient` for a key or column such as `PatientID` or `patients`, but not for `patient_age`."""
    words = [_SHORT_FORMS.get(word, word) for word in words_of(name) if not has_word(word, _NUMBERINGS)]
    return next((noun for noun in NOUNS if words and has_word(words[-1], (noun,))), None)


def subject_number(name: str, value: object) -> int:
    """A 32-bit hash of the subject under a key or column. It is 0 for what names none, as a topic or a file does."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str):
        is_id = any(map(str.isdigit, value)) or has_word(name, _NUMBERINGS) or subject_noun(name) in PERSONS
        return text_fingerprint(value) >> 32 | 1 if value and is_id else 0
    return text_fingerprint(str(value)) >> 32 | 1 if type(value) is int and value >= 0 else 0


def subject_in_path(path: str) -> tuple[str, str, str] | None:
    """The noun, the subject and the rest of a path such as `scans/patient07/slice3.png`. The last subject counts."""
    matches = list(_IN_A_PATH.finditer(path))
    if not matches:
        return None
    word = matches[-1][1].lower()
    return _SHORT_FORMS.get(word, word), matches[-1][0].lower(), path[matches[-1].end() :]
