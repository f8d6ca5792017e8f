"""The released names and signatures, against public_api.txt. After an addition, run `make api`."""

import pytest

import public_api

pytest.importorskip("transformers")  # `hf` subclasses its classes


def test_nothing_is_removed_or_changed(ops):
    assert public_api.broken(public_api.read(), public_api.describe(ops)) == []


def test_every_addition_is_recorded(ops):
    assert public_api.describe(ops) == public_api.read(), "run `make api`"


@pytest.mark.parametrize(
    "new, is_broken",
    [
        ("(a, b=1, c=0, *, d=2, e=3, **more)", False),
        ("(a, b=1, d=2)", False),
        ("(a=0, b=1, *, d=2)", False),
        ("(a, b=2, *, d=2)", True),
        ("(a, b, *, d=2)", True),
        ("(x, b=1, *, d=2)", True),
        ("(a, c=0, b=1, *, d=2)", True),
        ("(a, *, b=1, d=2)", True),
        ("(a, b=1)", True),
        ("(a, b=1, *, d=2, e)", True),
        ("module", True),
        (None, True),
    ],
)
def test_which_changes_count_as_breaks(new, is_broken):
    assert bool(public_api.broken({"f": "(a, b=1, *, d=2)"}, {"f": new} if new else {})) == is_broken
