"""Every case against the answers recorded from TensorFlow."""

import json
import pathlib

import backends
import jax
import pytest
import run

CASES_FOLDER = pathlib.Path(__file__).parent / "cases"
CASES = run.load_cases(CASES_FOLDER)
EXPECTED = json.loads((CASES_FOLDER / "expected.json").read_text())


@pytest.fixture(autouse=True)
def rank_promotion_as_in_tensorflow():
    before = jax.config.jax_numpy_rank_promotion
    jax.config.update("jax_numpy_rank_promotion", "allow")  # Cases run in threads of their own.
    yield
    jax.config.update("jax_numpy_rank_promotion", before)


def test_every_recorded_answer_has_a_case():
    assert set(CASES) == set(EXPECTED)


@pytest.mark.parametrize("name", CASES)
def test_matches_tensorflow(name):
    result, failure = run.execute(CASES[name], backends.Replicax())
    assert failure is None, failure
    assert list(run.differences(EXPECTED[name], result)) == []
