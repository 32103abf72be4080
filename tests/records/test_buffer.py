from hypothesis import given
from hypothesis import strategies as st

from datafetch import describe
from datafetch.records.buffer import EntryBuffer, unpack
from datafetch.records.entry import Entry, OpInfo

times = st.floats(0, 1000, width=32)
summaries = st.sampled_from([None, describe(1), describe("a")])
entries = st.builds(
    Entry,
    stage=st.sampled_from(["load_sample", "collate"]),
    op=st.sampled_from([None, OpInfo("A", "0", {}), OpInfo("A", "0", {"p": 1})]),
    sample=st.none() | st.integers(0, 2**31 - 1),
    depth=st.integers(0, 1),
    start=st.floats(0, 1e9),
    duration=times,
    own=times,
    given=summaries,
    summary=summaries,
    given_slot=st.sampled_from([None, 0]),
    slot=st.sampled_from([None, 0]),
    params=st.sampled_from([None, {"fired": True}]),
    error=st.sampled_from([None, "ValueError"]),
    note=st.sampled_from([None, "Not copied."]),
    draws=st.sampled_from([None, {"torch": 1}]),
    decode=times,
    wrote=st.booleans(),
)


@given(st.lists(entries, max_size=20))
def test_entries_come_back_as_they_were_packed(wanted):
    assert list(unpack(EntryBuffer(wanted).pack())) == wanted


def test_entries_that_differ_only_in_their_times_pack_small():
    alike = Entry("load_sample", OpInfo("A", "0", {"p": 1}), summary=describe(1))
    buffer = EntryBuffer(alike._replace(sample=at, start=at / 7, duration=1 / (at + 3)) for at in range(1000))
    assert len(buffer.pack()) < 48 * len(buffer)
