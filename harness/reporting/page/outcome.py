"""The first sentences of a run's page: can the model be used, what happened, and what to change."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.errors import RAISED
from harness.process.output import plural
from harness.reporting.page.course import Course
from harness.reporting.page.stored import Row, StoredRun
from harness.reporting.summary import Summary, how_to_resume, rate_that_worked

MAX_FIXES = 3
IN_THE_CODE = "fragile_op", "bad_batch", "precision", "bad_sample"  # An operation may be to blame.


class Story(NamedTuple):
    what: str  # Completes "At step 12, ...".
    change: str = ""  # Unless the operation that was found has advice of its own.


STORIES = {
    "bad_sample": Story("a step failed on bad samples, which were left out from then on"),
    "bad_batch": Story(
        "a batch could not be trained on as it was made up",
        "Make the loss work for every batch, also for one with a single sample or no target.",
    ),
    "fragile_op": Story(
        "an operation failed for the weights of that moment, so its samples sat out one step",
        "Give that operation a numerically stable form.",
    ),
    "transient": Story(
        "a step failed, and was clean when it was redone",
        "If steps keep failing by chance, test the machine with `harness doctor`.",
    ),
    "precision": Story(
        "a step failed in half precision, and was redone in fp32",
        "Compute that part of the model in fp32, or train in bf16.",
    ),
    "corrupt_state": Story(
        "the model's state was corrupt, and the run went back to a good one",
        "Look for code that writes to the weights, and test the machine with `harness doctor`.",
    ),
    "divergence": Story("training diverged, and the run went back and lowered its learning rate"),
    "bad_update": Story("the optimizer's own arithmetic failed"),
    "bad_stretch": Story(
        "a stretch of bad batches was passed over",
        "Look at the samples of that stretch, which its incident lists.",
    ),
    "storage": Story("the data could not be read", "Check the disk or the network."),
    "out_of_memory": Story("a step ran out of memory", "Lower the batch size."),
    "host_memory": Story(
        "the process used up its memory, and was replaced", "Mend the leak that the incident names."
    ),
    "hang": Story("the run hung, and was resumed", "Look at the line where it hung."),
    "device_lost": Story(
        "the device was lost, and the run went on in a new process",
        "Test the device with `harness doctor`.",
    ),
    "process_lost": Story("a process failed, and all of them were restarted"),
    "bad_machine": Story(
        "one machine computed wrongly, and another did its work",
        "Replace the machine that the incident names.",
    ),
    "outside_state": Story(
        "a step failed on the program's own variables, and was passed over",
        "Check the variables that the incident names.",
    ),
    "unknown": Story(
        "a step failed that could not be run again, so its cause is not known",
        "To name the operation, put `with harness.explain(model):` around the step.",
    ),
}


@dataclass
class Outcome:
    tone: str  # "good", "doubtful" or "bad"
    title: str
    sentences: list[str]
    warnings: list[str]
    changes: list[str]


def outcome_of(course: Course, likely_errors: int = 0) -> Outcome:
    run, summary = course.run, course.run.summary
    if not summary:
        tone, title, told = "doubtful", *_without_an_end(course)
    elif summary.status == "failed":
        tone, title, told = "bad", "The run failed", list(_why_it_failed(run, summary))
    elif summary.status == "interrupted":
        tone, title = "doubtful", "The run was interrupted"
        told = [
            f"It stopped after {plural(summary.steps, 'step')}, so its model may be unfinished."
        ]
        told += [summary.error] if summary.error and run.shows_samples else []
    else:
        tone, title, told = _finished(course, summary)
    warnings = summary.warnings if summary else []
    if warnings and not run.shows_samples:  # They may name samples.
        warnings = [f"summary.json has {plural(len(warnings), 'warning')}."]
    changes = list(_changes(run, likely_errors))
    return Outcome(tone, title, [*told, *_what_happened(run)], warnings, changes)


def _without_an_end(course: Course) -> tuple[str, list[str]]:
    run, reached = course.run, f"Its log goes up to step {course.step:,}."
    if run.job and run.job.error and not run.folder.is_used():
        return "The run did not start", [run.job.error]
    if ending := run.last_words():
        return "The run was killed", [ending, reached]
    doubt = "It was still going when this page was written, or it had been killed."
    return "The run has not finished", [doubt, reached]


def _finished(course: Course, summary: Summary) -> tuple[str, str, list[str]]:
    score, length = _score(course), f"It trained for {plural(summary.steps, 'step')}."
    facts = [length, *[f"Its validation score is {score}."] * bool(score)]
    if not summary.steps or course.is_no_better_than_a_guess():
        return "doubtful", "The run finished, but its model has learned little", facts
    if count := len(summary.warnings):
        ending = "was healed" if summary.incidents else "finished"
        advice = f"Read {'it' if count == 1 else 'them'} before you use the model."
        return "doubtful", f"The run {ending}, with {plural(count, 'warning')}", [advice, *facts]
    usable = f"The model can be used, if its validation score is good enough for you: {score}."
    if not score:
        usable = "Nothing speaks against the model, but this run has no validation score for it."
    return "good", f"The run was {'healed' if summary.incidents else 'healthy'}", [usable, length]


def _entry(run: StoredRun) -> str:
    return "train" if run.is_a_recipe else run.attempts[-1]["entry"] if run.attempts else "fit"


def _score(course: Course) -> str:
    if not (name := course.score_name):
        return ""
    step, metrics = next(reversed(course.validations.items()))
    earlier = f", as last measured at step {step:,}" * (step != course.step)
    return f"{course.metrics.name(name)} {course.metrics.value(name, metrics[name])}{earlier}"


def _what_happened(run: StoredRun) -> list[str]:
    counts = run.summary.incidents if run.summary else Counter(i["cause"] for i in run.incidents)
    firsts = {each["cause"]: each["step"] for each in reversed(run.incidents)}
    sentences = []
    for cause, count in counts.items():
        if cause != "unhealable":
            when = f"At step {firsts[cause]:,}" if cause in firsts else "At one step"
            when = f"In {count:,} incidents" if count > 1 else when
            sentences.append(f"{when}, {STORIES.get(cause, Story(cause)).what}.")
    return sentences


def _why_it_failed(run: StoredRun, summary: Summary) -> Iterator[str]:
    bundle, finding = run.bundle, run.bundle.get("finding")
    yield f"Its model is not one to use: it stopped after {plural(summary.steps, 'step')}."
    told = f"{bundle['symptom'].rstrip('.')}. {bundle['reason']}" if bundle else str(summary.error)
    if not run.shows_samples:
        fault = bundle.get("error_type") or bundle.get("kind", "a fault")
        told = f"It met {fault}" + (
            f", whose cause is {bundle['cause']}." if bundle.get("cause") else "."
        )
    yield told
    if finding and finding["cause"] not in told:
        yield f"It arises in {_place(finding)}. {finding['cause']}"


def _changes(run: StoredRun, likely_errors: int) -> Iterator[str]:
    summary, finding = run.summary, run.bundle.get("finding")
    if advice := run.bundle.get("advice") or (finding and finding["fix"]):
        yield advice
    elif run.status == "failed":
        yield "The evidence names no single fix. The post-mortem below lists what was ruled out."
    elif summary and run.status == "interrupted":
        first = "Mend that error. " * bool(summary.error and summary.error.startswith(RAISED))
        yield f"{first}To go on: {how_to_resume(str(run.folder.path), _entry(run))}"
    causes = {each["cause"]: True for each in run.incidents}  # Whether each still needs advice.
    if summary and summary.lr_scale != 1 and run.status != "failed":
        yield f"Start at the learning rate that worked: `{rate_that_worked(summary, _entry(run))}`"
    elif "divergence" in causes and run.status != "failed":
        yield "Lengthen the warm-up, or clip the gradients."
    fixes: dict[str, None] = {}
    for each in run.incidents:
        found = each["evidence"].get("operation")
        if found and each["cause"] in IN_THE_CODE and found.get("pattern") != "non_finite_input":
            causes[each["cause"]] = False
            fixes[f"Look at {_place(found)}. {found['cause']} {found['fix']}"] = None
    yield from (fix for fix in list(fixes)[:MAX_FIXES] if not (advice and advice in fix))
    yield from filter(None, (STORIES.get(c, Story(c)).change for c in causes if causes[c]))
    if summary and summary.quarantined and not advice:
        left_out = plural(summary.quarantined, "sample")
        if not run.config.get("data", {}).get("exclude"):
            yield f"Repair or remove the {left_out} that it left out."
        elif "bad_sample" in causes:
            yield f"It left out {left_out}, more than your table lists. Repair or remove the rest."
    if likely_errors:
        yield f"Check the {plural(likely_errors, 'label')} that the run suspects."


def _place(finding: Row) -> str:
    where = f" at {finding['file']}:{finding['line']}" if finding["file"] else ""
    return f"{finding['operation']}{where}"
