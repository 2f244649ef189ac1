"""Hosts wait for each other only where the routine fails to predict the next program."""

import pytest

from replicax.multihost.program_prediction import Routine


def surprises(routine, programs):
    count = 0
    for program in programs:
        count += routine.expected != program
        routine.advance(program)
    return count


@pytest.mark.parametrize("loop", ["s", "sr", "srrr", "srqrq", "s" + "r" * 12, "ssssar"])
def test_a_steady_loop_has_no_surprise(loop):
    routine = Routine()
    assert surprises(routine, loop * 40) > 0
    assert surprises(routine, loop * 40) == 0


def test_a_rare_call_costs_only_a_few():
    routine, epoch = Routine(), "sr" * 100 + "e"
    surprises(routine, epoch * 2)
    assert 1 <= surprises(routine, epoch) <= 3
