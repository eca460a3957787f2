"""The test mode: a healthy run is made to use all that its rung allows, and must not differ.

Every seventh step runs twice with a restore between. Others get a NaN gradient once, which is
undone without a snapshot. Now and then a weight turns NaN, which forces a rollback.
"""

import math
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from harness.healing.healer import Healer
from harness.state.parts import optimized_parameters

OPTIONS = {"heal": {"max_rollbacks": 10**6}}


@contextmanager
def strictly(rollback_every=31, nan_gradients=True):
    own = Healer.step

    def step(healer, may_wait=False):
        module, number = healer.module, healer.state.step
        weights = [p for p in optimized_parameters(*module.optimizers) if p.requires_grad]
        is_plain = not module.program.is_live  # A trainer has begun its attempt.
        if module.can.redo and number % 7 == 3 and is_plain:
            with healer.state.preserved():
                healer.runner.probe()
        with ExitStack() as hooks:
            if nan_gradients and module.can.replay and number % 7 == 6:
                once = iter([math.nan])
                for weight in weights:
                    hook = weight.register_hook(lambda grad, once=once: grad * next(once, 1))
                    hooks.callback(hook.remove)
            events = own(healer, may_wait)
        if module.can.replay and number % rollback_every == rollback_every - 1:
            weights[0].data.fill_(math.nan)
            events += healer.check(may_wait)
        return events

    with patch.object(Healer, "step", step):
        yield
