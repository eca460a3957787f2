"""Measure the logits that go into a model's softmaxes, whichever kernel computes them."""

from typing import Any

from harness.devices.private_names import DispatchMode

MAX_QUERIES = 256  # A fused kernel never holds all attention logits, so compute only some.


class LogitMeter(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.attention = 0.0  # The largest attention logit.
        self.output_mean = 0.0  # Of the logits of the last log-softmax, in absolute value.
        self.output_spread = 0.0
        # The shapes of batched matrix products. A softmax over any other is no attention.
        self._products: set[tuple[int, int]] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.strip("_"), kwargs or {}
        logits = None
        if "scaled_dot_product" in name and "backward" not in name:
            query, key = args[0][:1, :, -MAX_QUERIES:].float(), args[1][:1].float()
            key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)  # Grouped queries.
            logits = query @ key.mT * (kwargs.get("scale") or query.shape[-1] ** -0.5)
        elif name in ("bmm", "baddbmm"):
            left, right = args[:2] if name == "bmm" else args[1:3]
            self._products.add((left.shape[1], right.shape[2]))
        elif name in ("softmax", "safe_softmax") and args[1] in (-1, args[0].ndim - 1):
            logits = args[0] if tuple(args[0].shape[-2:]) in self._products else None
        elif name == "log_softmax" and args[0].shape[args[1]] > 1:
            self.output_mean = float(args[0].float().mean(args[1]).abs().mean())
            self.output_spread = float(args[0].float().std(args[1]).mean())
        if logits is not None and logits.numel():
            self.attention = max(self.attention, float(logits.max()))  # A mask is negative.
        return func(*args, **kwargs)
