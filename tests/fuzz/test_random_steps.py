"""A fixed sample of random steps. `make fuzz` tries many more."""

import dataclasses

import pytest
from fuzz import random_cases
from fuzz.random_cases import Case, check

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.mark.parametrize("seed", [14, 15, 16, 25, 27, 36])
def test_a_random_step_gives_one_devices_results(seed):
    check(Case.of(seed))


def test_the_comparison_notices_a_mean_that_weighs_replicas_equally(monkeypatch):
    case = dataclasses.replace(Case.of(1), mesh={"data": 2}, row_counts=(3,), layers=())
    monkeypatch.setattr(random_cases.Replicas, "average", lambda _, losses: losses.mean() / 2)
    with pytest.raises(AssertionError, match="seed=1"):
        check(case)
