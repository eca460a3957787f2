"""The three example programs, with and without their `with` line, and under faults."""

import functools
import math
import os
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import harness
from examples import char_lstm, char_transformer, gan
from harness.loops.protect import protect
from harness.state.parts import weights_sha256
from tests.helpers import in_a_process, summary_of
from tests.integrations.loops import once, unprotected

EXAMPLES = pytest.mark.parametrize("example", [gan, char_transformer, char_lstm])
STEPS = 70


def weights(example, stand_in=protect, **options):
    with mock.patch.object(harness, "protect", stand_in):
        return weights_sha256(example.main(steps=STEPS, run_dir="run", quiet=True, **options))


@functools.cache
def plain(example):
    return weights(example, unprotected)


def with_fault(fault):
    """`fault(step, parameter)` comes before each call, with a parameter of the last optimizer."""

    @contextmanager
    def stand_in(function, **options):
        with protect(function, **options) as step:

            def call(*arguments):
                fault(step, step._run.module.optimizers[-1].param_groups[0]["params"][-1])
                return step(*arguments)

            call.steps = step.steps
            yield call

    return stand_in


@pytest.mark.further
@EXAMPLES
def test_healthy(example):
    assert weights(example) == plain(example)
    assert (summary_of("run")["status"], summary_of("run")["warnings"]) == ("completed", [])


@pytest.mark.further
@EXAMPLES
def test_a_nan_gradient_and_a_nan_weight(example):
    def fault(step, parameter):
        if step.steps == 12:  # In the GAN this hits the second optimizer.
            strikes = once(0)
            parameter.register_hook(lambda grad: grad * (math.nan if strikes(0) else 1))
        if step.steps == 22:
            parameter.data.view(-1)[0] = math.nan

    assert weights(example, with_fault(fault)) == plain(example)
    assert summary_of("run")["incidents"] == {"transient": 1, "corrupt_state": 1}


@pytest.mark.further
@EXAMPLES
def test_a_kill(example):
    def kill(step, parameter):
        if step.steps == 60:
            step._run.checkpointer.store.wait()
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"resume": "auto", "heal": {"snapshot_every_steps": 20}}
    assert in_a_process(weights, example, with_fault(kill), **options) == -signal.SIGKILL
    assert torch.load("run/checkpoints/step-00000020.pt")["user_loop"]["arrays"]
    assert weights(example, **options) == plain(example)


def test_losses_that_swing_as_adversaries_do_raise_no_alarm():
    def swinging(function, **options):
        calls = []

        def step(real):
            calls.append(None)
            losses = function(real)
            return losses | {"g_loss": losses["g_loss"] + 50 * (45 < len(calls) < 60)}

        return protect(step, **options)

    assert weights(gan, swinging) == plain(gan)
    assert (summary_of("run")["extra_steps"], summary_of("run")["warnings"]) == (0, [])
