"""The processes of one run, as torchrun starts them. Most runs have a single one."""

from harness.distributed.context import DistContext, PeerFailed

__all__ = ["DistContext", "PeerFailed"]
