from hypothesis import given
from hypothesis import strategies as st

from datafetch import describe
from datafetch.records.buffer import EntryBuffer, unpack
from datafetch.records.entry import NO_SNAPSHOT, Entry, OpInfo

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


def take_down(tape, entry):
    """As the recorder does, so that entries which are alike share a kind."""
    more = (entry.params, entry.error, entry.draws, entry.wrote)
    given, look = (entry.given, entry.given_slot, None), (entry.summary, entry.slot, entry.note)
    tape.add(entry.stage, entry.stage, entry.op, entry.depth, given, look, more if any(more) else None)
    tape.timed(entry.sample, entry.start, entry.duration, entry.own, entry.decode)


@given(entries, st.data())
def test_entries_come_back_as_they_were_taken_down(first, data):
    tape, wanted = EntryBuffer(), []
    usual = first._replace(params=None, error=None, draws=None, wrote=False)
    for name in data.draw(st.lists(st.sampled_from([*Entry._fields, "cut", "append"]), max_size=40)):
        other = data.draw(entries)
        if name == "cut":
            tape.cut(-3)
            del wanted[-3:]
        elif name == "append":
            tape.append(other)
            wanted.append(other)
        else:
            wanted += [usual, usual._replace(**{name: getattr(other, name)})]
            take_down(tape, wanted[-2])
            take_down(tape, wanted[-1])
    assert list(tape) == list(unpack(tape.pack())) == [tape[at] for at in range(-len(tape), 0)] == wanted


def test_a_repeated_kind_costs_a_row_and_changes_alone():
    tape, look = EntryBuffer(), (describe(1), None, None)
    for sample in range(1000):
        for stage in ("load_sample", "per_sample_transform"):
            tape.add(stage, stage, None, 0, NO_SNAPSHOT, look, None)
            tape.timed(sample, sample / 7, 1 / (sample + 3), 0.0, 0.0)
    assert len(tape.pack()) < 30 * len(tape)
    tape.set_summary(2, describe(2))
    assert [entry.summary == look[0] for entry in unpack(tape.pack())[:5]] == [True, True, False, True, True]
