"""Experiments on one failing step, the cheapest first. They gather evidence and decide nothing."""

import gc
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from harness.data.order import padded_size, split_to_fit
from harness.data.samples import Draw, Layout, flatten
from harness.engine.outcome import Outcome
from harness.engine.step import Engine
from harness.engine.symptoms import NON_FINITE, Kind, Symptom
from harness.errors import Infeasible, describe, is_certain_bug, is_likely_bug
from harness.healing.search import SampleSearch, good_samples, non_finite_fields
from harness.healing.snapshots import Snapshots

OUTAGE_WAITS_S = (0.1, 0.5, 2, 10)
OUTLIER_MARGIN = 10.0  # How much more than good samples an outlier must move the statistics.


@dataclass
class Evidence:
    symptom: Symptom
    tried: list[str] = field(default_factory=list)  # Each experiment and its result, in words.
    infeasible: dict[int, str] = field(default_factory=dict)  # sample: reason
    guilty: dict[int, str] = field(default_factory=dict)  # They fail whatever the weights.
    fragile: list[int] = field(default_factory=list)  # They fail only here and now.
    lone: bool = False  # The fragile sample is all that quarantine left of its batch.
    clean_redo: Outcome | None = None
    ran_cudnn_ctc: bool = False
    fitting_loss_scale: float | None = None
    fitting_size: int | None = None
    fitting_parts: int = 1
    clean_in_fp32: bool = False
    state_at_fault: bool = False

    @property
    def culprits(self) -> list[int]:
        return list(self.guilty) or self.fragile


class Diagnosis:
    def __init__(self, engine: Engine, snapshots: Snapshots, symptom: Symptom) -> None:
        self.engine = engine
        self.snapshots = snapshots
        self.symptom = symptom
        self.layout = engine.layout(symptom.step)
        self.conditions = engine.conditions()
        self.evidence = Evidence(symptom, ran_cudnn_ctc=engine.kernels.last == "cuDNN")

    def numerics_only(self) -> Evidence:
        """The experiments that also run with healing off."""
        self._reload()  # It finds infeasible samples, and names others for the post-mortem.
        self._overflow()
        return self.evidence

    def complete(self) -> Evidence:
        """Stops at the first experiment that explains the symptom."""
        if is_certain_bug(self.symptom.error) or self._reload() or self._redo():
            return self.evidence
        before = self.engine.state.snapshot()  # A forward pass may write to the weights.
        try:
            experiments = self._memory, self._overflow, self._state, self._fp32, self._samples
            any(experiment() for experiment in experiments)
        finally:
            self.engine.state.restore(before)
        # A burst of glitches that ended meanwhile would make any experiment look like the cure.
        found = self.evidence
        if found.fitting_loss_scale is None and self.symptom.is_fault:
            self.evidence = Evidence(self.symptom, found.tried, ran_cudnn_ctc=found.ran_cudnn_ctc)
            if self._redo():
                return self.evidence
            self.engine.state.restore(before)
        return found

    def _note(self, result: str) -> None:
        self.evidence.tried.append(result)

    def _probe(self, layout: Layout, **changes: Any) -> Outcome:
        outcome = self.engine.compute(layout, replace(self.conditions, **changes))
        self.engine.reject()
        return outcome

    def _reload(self) -> bool:
        if self.symptom.kind != Kind.LOAD:
            return False
        for draw, error in self._lasting_load_errors().items():
            if isinstance(error, Infeasible):
                self.evidence.infeasible[draw.sample] = describe(error)
            elif self._load_error(Draw(draw.sample, None)) is None:
                self.evidence.fragile.append(draw.sample)
            else:
                self.evidence.guilty[draw.sample] = describe(error)
        found = len(self.evidence.infeasible | self.evidence.guilty) + len(self.evidence.fragile)
        self._note(f"Loaded each sample again: {found} of {len(flatten(self.layout))} failed.")
        return found > 0

    def _lasting_load_errors(self) -> dict[Draw, Exception]:
        def retry(draws: Iterable[Draw]) -> dict[Draw, Exception]:
            return {draw: error for draw in draws if (error := self._load_error(draw))}

        draws, plan = flatten(self.layout), self.engine.plan
        failed = retry(draws)
        # When most of a batch fails at once, and for the first time, the storage may be away.
        is_new = self.symptom.step > 0 and len(plan.quarantine) - len(plan.screened) < len(draws)
        for wait_s in OUTAGE_WAITS_S:
            if is_new and sum(isinstance(e, OSError) for e in failed.values()) > max(
                2, len(draws) / 2
            ):
                time.sleep(wait_s)
                failed = retry(failed)
        return retry(failed)

    def _load_error(self, draw: Draw) -> Exception | None:
        try:
            self.engine.feed.sample(draw)
        except Exception as error:
            return error
        return None

    def _redo(self) -> bool:
        if self.symptom.kind == Kind.MEMORY:
            gc.collect()
            torch.cuda.empty_cache()
        redo = self.engine.compute(self.layout)
        self._note(f"Redid the step: {redo.symptom.text if redo.symptom else 'clean'}.")
        if redo.symptom is None and not is_likely_bug(self.symptom.error):
            self.evidence.clean_redo = redo  # Its gradients are still in place.
            return True
        self.engine.reject()
        if redo.symptom is None:
            return True  # A bug that comes and goes is still a bug.
        # A glitch may have hidden the lasting fault, which is the one to explain.
        self.symptom = self.evidence.symptom = redo.symptom
        return self._reload()

    def _memory(self) -> bool:
        """Halve the micro-batch that fails until all fit, or one sample does not fit alone."""
        if self.symptom.kind != Kind.MEMORY:
            return False
        sizes, layout = self.engine.samples.sizes, self.layout
        symptom: Symptom | None = self.symptom
        while symptom and symptom.kind == Kind.MEMORY:
            part = layout[symptom.part or 0]
            if len(part) <= 3:  # Before a split into singles, which BatchNorm cannot take.
                if too_large := [d.sample for d in part if not self._fits_alone(d)]:
                    good = next(good_samples(self.engine, part))
                    if any(map(self._fits_alone, good[:3])):
                        self.evidence.guilty = dict.fromkeys(too_large, "does not fit in memory")
                    self._note(f"Ran samples one by one: {len(too_large)} did not fit.")
                    self.evidence.fitting_size = None
                    return True
                if len(part) == 1:
                    self.evidence.fitting_size = None
                    return True
            limit = padded_size(sizes, part) * ((len(part) + 1) // 2) // len(part)
            layout = [p for whole in self.layout for p in split_to_fit(sizes, whole, limit)]
            symptom = self._probe(layout).symptom
            self._note(f"Ran it in {len(layout)} parts: {symptom.text if symptom else 'clean'}.")
            self.evidence.fitting_size, self.evidence.fitting_parts = limit, len(layout)
        return True

    def _fits_alone(self, draw: Draw) -> bool:
        symptom = self._probe([[draw]]).symptom
        return symptom is None or symptom.kind != Kind.MEMORY

    def _overflow(self) -> bool:
        scale, floor = self.conditions.loss_scale, self.engine.state.loss_scale.floor
        if self.symptom.kind != Kind.GRADIENT or self.conditions.precision != "fp16":
            return False

        def overflows(at: float) -> bool:
            symptom = self._probe(self.layout, loss_scale=at).symptom
            return symptom is not None and symptom.is_fault

        if scale <= floor or overflows(floor):
            self._note(f"Gradients are not finite at the lowest loss scale, {floor:g}, either.")
            return False
        while (scale := scale / 2) > floor and overflows(scale):
            pass
        self.evidence.fitting_loss_scale = max(scale, floor)
        return True

    def _state(self) -> bool:
        broken = self.engine.state.non_finite()
        self._note(f"Checked the state: {broken[0] + ' is not finite' if broken else 'finite'}.")
        self.evidence.state_at_fault = bool(broken)
        return bool(broken)

    def _fp32(self) -> bool:
        if self.conditions.precision == "fp32" or self.symptom.kind == Kind.LOAD:
            return False
        symptom = self._probe(self.layout, precision="fp32", loss_scale=1.0).symptom
        self._note(f"Ran it in fp32: {symptom.text if symptom else 'clean'}.")
        self.evidence.clean_in_fp32 = symptom is None
        return symptom is None

    def _samples(self) -> bool:
        draws = flatten(self.layout)
        for good in good_samples(self.engine, draws, singles=self.symptom.is_fault):
            search = SampleSearch(self.layout, good, self._probe)
            if (baseline := search.with_only([])).symptom is None:
                self._convict(search, baseline)
                return True
        self._note("Ran other samples in its place: they fail too.")
        if self._lone_sample(draws):
            return True
        if self.symptom.kind == Kind.EXCEPTION and self._use_last_good():
            # An assertion on values is a symptom of the state. A bug fails with any weights.
            cured = self._probe(self.layout).symptom is None
            self._note(f"Ran it with last-good weights: {'clean' if cured else 'it fails too'}.")
            self.evidence.state_at_fault = cured and not is_likely_bug(self.symptom.error)
        else:
            self.evidence.state_at_fault = self.symptom.error is None
        return True

    def _lone_sample(self, draws: list[Draw]) -> bool:
        """Quarantine can leave a batch of one, which some layers refuse whatever it holds."""
        if len(draws) == 1 < len(flatten(self.engine.dealt(self.symptom.step))):
            good = next(good_samples(self.engine, draws * 2))
            if self._probe([draws + good]).symptom is None:
                self._note("Ran its one remaining sample in company: clean.")
                self.evidence.fragile, self.evidence.lone = [draws[0].sample], True
        return bool(self.evidence.fragile)

    def _convict(self, search: SampleSearch, baseline: Outcome) -> None:
        draws, evidence = search.draws, self.evidence
        holes = {place: self._non_finite_fields(draw) for place, draw in enumerate(draws)}
        places = search.culprits([place for place, fields in holes.items() if fields])
        self._note(f"Searched among known-good samples: clean without {len(places)} of them.")
        if self.engine.state.non_finite():  # It broke during the search, which then means nothing.
            evidence.state_at_fault = True
            return
        if self.symptom.is_fault:
            self._use_last_good()
        for place in places:
            alone = search.with_only([place], augment=False)
            if alone.symptom is None or alone.symptom.kind == Kind.MEMORY:
                evidence.fragile.append(draws[place].sample)
            elif alone.symptom.is_fault or (
                alone.variance_growth > OUTLIER_MARGIN * baseline.variance_growth
            ):
                found = " (the sample holds NaN or infinity)" if holes[place] else ""
                evidence.guilty[draws[place].sample] = alone.symptom.text + found
        if evidence.guilty and self.symptom.is_fault and search.fails([]):
            # These weights fail on good samples too, so the last test showed nothing.
            evidence.fragile += evidence.guilty
            evidence.guilty = {}
        # An alarm may be false, so it takes out none but plain outliers. And when much of a
        # batch fails with these weights alone, it is the weights that are unwell.
        if not self.symptom.is_fault or len(evidence.fragile) > max(2, len(draws) // 4):
            evidence.fragile = []
        self._note(
            f"Ran each among good ones without augmentation: {len(evidence.guilty)} failed again."
        )
        evidence.state_at_fault = not (evidence.guilty or evidence.fragile)

    def _non_finite_fields(self, draw: Draw) -> list[str]:
        if self.symptom.kind not in NON_FINITE:
            return []
        try:
            return non_finite_fields(self.engine.feed.sample(draw))
        except Exception:  # The search will meet this error too.
            return []

    def _use_last_good(self) -> bool:
        snapshot = self.snapshots.last_good(self.symptom.step)
        if snapshot:
            self.engine.state.parts["model"].load_state_dict(snapshot["model"])
        return snapshot is not None
