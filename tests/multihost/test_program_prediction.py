"""Hosts wait for each other only where the predictor fails to predict the next program."""

import pytest

from replicax.multihost.program_prediction import NextProgramPredictor


def surprises(predictor, programs):
    count = 0
    for program in programs:
        count += predictor.expected != program
        predictor.advance(program)
    return count


@pytest.mark.parametrize("loop", ["s", "sr", "srrr", "srqrq", "s" + "r" * 12, "ssssar"])
def test_a_steady_loop_has_no_surprise(loop):
    predictor = NextProgramPredictor()
    assert surprises(predictor, loop * 40) > 0
    assert surprises(predictor, loop * 40) == 0


def test_a_rare_call_costs_only_a_few():
    predictor, epoch = NextProgramPredictor(), "sr" * 100 + "e"
    surprises(predictor, epoch * 2)
    assert 1 <= surprises(predictor, epoch) <= 3
