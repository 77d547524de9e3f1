import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import sandbox
from sandbox.pool import decode

seeded = partial(settings, derandomize=True, deadline=None, database=None)
atoms = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.complex_numbers(allow_nan=False),
    st.text(st.characters()), st.binary(), st.fractions(), st.decimals(allow_nan=False),
    st.builds(range, st.integers(), st.integers(), st.integers(min_value=1)),
)  # fmt: skip
keys = atoms | st.tuples(atoms, atoms) | st.frozensets(atoms, max_size=3)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
    return st.one_of(
        lists, lists.map(tuple), lists.map(deque), lists.map(partial(deque, maxlen=5)),
        dicts, dicts.map(OrderedDict), dicts.map(partial(defaultdict, list)),
        st.sets(keys, max_size=3), st.dictionaries(keys, atoms, max_size=3).map(Counter),
    )  # fmt: skip


def test_any_value_survives_the_trip():
    async def main():
        async with sandbox.open_sandbox(sandbox.Settings(workers=1)) as box:

            @seeded(max_examples=150)
            @given(st.recursive(keys, containers, max_leaves=6))
            def check(value):
                text = sandbox.write(value)
                assert sandbox.is_data("", text)
                result = trio.from_thread.run(box.run, "import math\ndef f(x): return x", text)
                assert (result.value, type(result.value), result.text) == (value, type(value), text)

            await trio.to_thread.run_sync(check)

    trio.run(main)


PIECES = [
    *"[](){},:-+=.#\\'\"\n\r\0 1j_ebx\ud800",
    "'''",
    "inf",
    "set",
    "range",
    "deque",
    "Counter",
    "0x",
    "None",
]


@seeded(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_what_is_read_is_what_python_would_read(text):
    try:
        value = sandbox.read(text)
    except sandbox.NotData:
        return
    if "\0" not in text and "\ud800" not in text:
        with warnings.catch_warnings(action="ignore"):
            assert value == eval(f"({text}\n)", {"inf": float("inf"), "deque": deque, "Counter": Counter})


@seeded(max_examples=300)
@given(st.binary())
def test_any_bytes_from_a_job_decode_to_data_or_a_failure(written):
    result = decode(sandbox.Status.OK, written, 1000)
    assert result.status is not sandbox.Status.OK or sandbox.read(result.text) == result.value


@pytest.mark.parametrize(
    "text",
    [
        *("Fraction(84, 2)", "deque([1, 2], maxlen=1)", "frozenset('ab')", "float('1')", "1 + 1", "f'{1}'"),
        *(
            "Decimal('1e999999999')",
            "Decimal('sNaN')",
            "{[]}",
            "[" * 9999,
            "9" * 9999,
            "-" * 9999,
            "'" * 9999,
        ),
        str({n * (2**61 - 1) for n in range(200)}),
    ],
    ids=lambda text: text[:24],
)
def test_computation_and_bombs_are_not_data(text):
    with pytest.raises(sandbox.NotData):
        sandbox.read(text)
