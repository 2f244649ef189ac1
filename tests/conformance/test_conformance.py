"""Every case against the answers recorded from TensorFlow."""

import json
import pathlib

import backends
import pytest
import run

CASES_FOLDER = pathlib.Path(__file__).parent / "cases"
CASES = run.load_cases(CASES_FOLDER)
EXPECTED = json.loads((CASES_FOLDER / "expected.json").read_text())


def test_every_recorded_answer_has_a_case():
    assert set(CASES) == set(EXPECTED)


@pytest.mark.parametrize("name", CASES)
def test_matches_tensorflow(name):
    result, failure = run.execute(CASES[name], backends.Replicax())
    assert failure is None, failure
    assert list(run.differences(EXPECTED[name], result)) == []
