"""Generated programs end no worse under the harness than without it."""

import math
from dataclasses import replace

import pytest

from benchmarks.generated.oracle import find_harm, judge
from benchmarks.generated.programs import FAULTS, Program, draw, shrink
from benchmarks.generated.runs import run

# The first seeds, and later ones that have shown a harm. A change to `draw` changes their programs.
SEEDS = (*range(25), 85, 112, 127, 135, 865)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_harm(seed):
    program = draw(seed)
    assert find_harm(program) is None, program


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_hurts_a_plain_loop(fault):
    plain = run(Program(way_in="guard", fault=fault), protected=False)
    assert not plain.has_model or plain.score < 70


def test_the_oracle_catches_any_change_to_a_healthy_run():
    program = Program(average="in_loop", counter=True)
    clean = run(program, protected=False)
    harmed = {
        "healthy run stopped": replace(clean, status="failed"),
        "other weights": replace(clean, weights=clean.weights.nextafter(clean.weights + 1)),
        "other counters": replace(clean, state=clean.state | {"batches": 61}),
        "other average": replace(clean, average=clean.average * 1.001),
    }
    assert judge(program, clean) is None
    assert [judge(program, outcome).kind for outcome in harmed.values()] == list(harmed)


def test_the_oracle_catches_a_poor_model_but_allows_noise_and_an_honest_stop():
    program = Program(fault="nan_weight")
    healed = replace(run(Program(), protected=False, variant=1), status="healed")
    assert judge(program, healed) is None
    assert judge(program, replace(healed, status="failed")) is None
    assert judge(program, replace(healed, score=math.nan)).kind == "model not finite"
    assert judge(program, replace(healed, score=healed.score - 10)).kind == "quietly worse"


def test_the_oracle_asks_for_as_much_as_a_plain_loop_that_survives_its_fault():
    program = Program(fault="high_lr", reduction="sum", adam=True, scheduler=True, steps=200)
    plain = run(program, protected=False)
    assert judge(program, plain) is None
    assert judge(program, replace(plain, status="failed")).kind == "usable run stopped"
    assert judge(program, replace(plain, score=plain.score - 10)).kind == "worse than plain"


def test_the_shrinker_keeps_only_what_the_harm_needs():
    def is_harmful(program):
        assert program.is_valid()
        return program.clip and program.fault == "outage"

    large = replace(draw(12), way_in="fit", fault="outage", clip=True, counter=True, steps=200)
    small = shrink(large, is_harmful)
    assert repr(small) == 'Program(way_in="fit", fault="outage", clip=True)'
    assert eval(repr(large)) == large
