"""Checkpoints of a run whose ranks each hold state of their own: shards, or a user's loop.

All ranks write a checkpoint together, and rank 0 adds its `.pt` file last. That file lists the
others, so a checkpoint that a kill has cut short does not exist.
"""

import secrets
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from harness.distributed import DistContext
from harness.errors import ProcessLost, describe
from harness.state.checkpoints import CheckpointStore, Find, load_checkpoint
from harness.state.registry import Snapshot

OWN_PARTS = "loop", "objects", "gradients", "outputs", "found"  # Of the state of a user's loop.


class JointStore(CheckpointStore):
    def __init__(self, folder: Path, keep: int, context: DistContext, mesh: Any) -> None:
        """`mesh` is that of the model's shards, if it has any."""
        super().__init__(folder, keep, dist=context)
        self.mesh = mesh
        self._group = context.new_group()  # For the thread that writes.

    def on_all_ranks(self, find: Find, up_to: float) -> Any:
        """Each finds its own part. If one lacks it, all go further back."""
        while True:
            own = find(up_to)
            step = -1 if own is None else own.get("state", own)["step"]
            steps, problems = zip(*self.dist.all_gather((step, dict(self.problems))), strict=True)
            for key, text in (pair for each in problems for pair in each.items()):
                if key not in self.problems:
                    self._report(key, text)
            if min(steps) == max(steps) or min(steps) == -1 or min(steps) >= up_to:
                return own if min(steps) == max(steps) else None
            up_to = min(steps)

    def to_save(self, find: Callable[[], Snapshot | None]) -> Snapshot | None:
        with suppress(ProcessLost):  # Then a part is missing.
            own = None if self.dist.lost else find()
            return own if len(set(self.dist.all_gather(own and own["step"]))) == 1 else None
        return None

    def tidy(self, kept: Collection[int]) -> None:
        self._abandoned |= set(self.steps()) - set(kept)
        if self.dist.is_main:
            super().tidy(kept)

    def _read(self, path: Path) -> dict[str, Any]:
        content = load_checkpoint(path, self.mesh, at_hand=self._weights_at_hand)
        if len(ranks := content.pop("ranks", ())) == self.dist.world_size:
            own = ranks[self.dist.rank]
            content |= {"state": content["state"] | own["state"], "user_loop": own["user_loop"]}
        return content

    def _submit(self, *call: Any) -> None:
        # `_submit` may block on an earlier write. The barrier first makes sure that no other rank
        # still needs this one's shards for a pass.
        self.dist.barrier()
        super()._submit(self._then_meet, *call)

    def _then_meet(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call `function` and wait for all ranks, so that each sees what rank 0 has written."""
        function(*arguments)
        with suppress(RuntimeError):  # The run's own next collective reports a lost process.
            dist.barrier(self._group)

    def _store(self, path: Path, content: Mapping[str, Any]) -> None:
        content, checksums, name = dict(content), dict[str, str](), None
        if self.mesh:
            from harness.state.shards import save_shards  # DCP is slow to import.

            # A new folder each time: the checkpoint that this one replaces has to stay whole.
            name = f"{path.stem}.{self._from_main(secrets.token_hex(4))}.shards"
            try:
                content, checksums = save_shards(self.folder / name, content, self._group)
            except Exception:  # On a full disk, the part that was written would keep it full.
                shutil.rmtree(self.folder / name, ignore_errors=True)
                raise
        own = None
        if user_loop := content.get("user_loop"):
            parts = {part: content["state"][part] for part in OWN_PARTS if part in content["state"]}
            own = {"state": parts, "user_loop": user_loop}
        everyone: list[Any] = [None] * self.dist.world_size
        dist.gather_object(
            (checksums, own), everyone if self.dist.is_main else None, 0, self._group
        )
        problem = None
        if self.dist.is_main:
            files = {file: digest for each, _ in everyone for file, digest in each.items()}
            content |= {"shards": {"folder": name, "checksums": files}} if name else {}
            content |= {"ranks": [each for _, each in everyone]} if own else {}
            try:
                super()._store(path, content)
            except (OSError, RuntimeError) as error:
                problem = describe(error.__context__ or error)
                if name:
                    shutil.rmtree(self.folder / name, ignore_errors=True)
        if problem := self._from_main(problem):
            raise OSError(problem)

    def _remove(self, path: Path) -> None:
        if self.dist.is_main:
            super()._remove(path)

    def _from_main(self, value: Any) -> Any:
        dist.broadcast_object_list(box := [value], 0, self._group)
        return box[0]
