"""Public names and run ids stay. CONTRIBUTING.md says what to do when one of these fails."""

import pytest

from expt._base.constructors import public_name
from tests.promises.record import record
from tests.promises.surface import RUN_IDS, SURFACE, broken, exports, keeps, read, run_ids, surface

RECORD = "run `python -m tests.promises.record`"


def test_nothing_public_is_removed_or_broken():
    assert broken(read(SURFACE), surface()) == {}


def test_everything_public_is_recorded():
    assert surface().items() - read(SURFACE).items() == set(), RECORD
    assert run_ids().keys() - read(RUN_IDS).keys() == set(), RECORD


def test_no_built_in_option_has_another_run_id():
    assert broken(read(RUN_IDS), run_ids()) == {}, "a new key needs an upgrade step; see CONTRIBUTING.md"


def test_a_target_is_hashed_under_its_public_name():
    """Exporting it a second time, nearer the top, would rename its runs."""
    assert [name for name, found in exports() if isinstance(found, type) and public_name(found) != name] == []


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("(a, b=1, d=0, *, c=2, e=0)", True),
        ("(a=0, b=1, c=2, **more)", True),
        (None, False),
        ("", False),
        ("(a, b=1)", False),
        ("(a, b=3, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(z, b=1, *, c=2)", False),
    ],
)
def test_what_counts_as_breaking_a_signature(new, is_kept):
    assert keeps("(a, b=1, *, c=2)", new) == is_kept


def test_recording_adds_and_never_takes_away(tmp_path):
    (path := tmp_path / "lines").write_text("gone:\ngrown: a\nshrunk: a b\n")
    record(path, today := {"grown": "a b", "shrunk": "a", "new": "(x)"})
    assert read(path) == {"gone": "", "grown": "a b", "shrunk": "a b", "new": "(x)"}
    assert broken(read(path), today) == {"gone": None, "shrunk": "a"}
