"""Is it the loss scale, the state or the precision?"""

from harness.healing.diagnosis.case import Case
from harness.step.symptoms import Kind


def lower_loss_scale(case: Case) -> bool:
    scale, floor = case.conditions.loss_scale, case.module.loss_scale.floor
    if case.symptom.kind != Kind.GRADIENT or case.conditions.precision != "fp16":
        return False

    def overflows(at: float) -> bool:
        symptom = case.probe(case.layout, loss_scale=at).symptom
        return symptom is not None and symptom.is_fault

    if scale <= floor or overflows(floor):
        case.note(f"Ran it at the lowest loss scale, {floor:g}", "the gradients are not finite")
        return False
    while (scale := scale / 2) > floor and overflows(scale):
        pass
    case.evidence.fitting_loss_scale = max(scale, floor)
    return True


def check_state(case: Case) -> bool:
    broken = case.monitor.non_finite()
    case.note("Checked the state", f"{broken[0]} is not finite" if broken else "finite")
    case.evidence.state_at_fault = bool(broken)
    return bool(broken)


def run_in_fp32(case: Case) -> bool:
    if case.conditions.precision == "fp32" or case.symptom.kind == Kind.LOAD:
        return False
    symptom = case.probe(case.layout, precision="fp32", loss_scale=1.0).symptom
    case.note("Ran it in fp32", symptom)
    case.evidence.clean_in_fp32 = symptom is None
    return symptom is None
