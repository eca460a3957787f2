"""What a metric's name says: which way it improves, and whether it is a headline."""

import re

from harness.errors import require

_LOWER = re.compile(
    r"(loss|err|perplexit|distance|divergence)\w*|\w*(loss|error)|[wcdtm]er|eer|ppl|nll|bp[bcd]"
    r"|n?r?msl?e|mae|s?mape|mase|fid|kid|fad|fvd|lpips|mcd|ece|brier|crps|kld?|b?ce|hausdorff|epe"
)
_HIGHER = re.compile(
    r"(accura|precision|recall|correct|corr|reward|similarit|success)\w*|acc|top|f|fbeta"
    r"|auc|auroc|auprc|roc|m?ap|m?iou|jaccard|dice|bleu|rouge\w*|meteor|chrf|cider|em|exact|hits?"
    r"|psnr|ssim|(si)?s[dn]r|pesq|stoi|r|mcc|kappa|pearson\w*|spearman\w*|ndcg|mrr|likelihood"
    r"|sensitivity|specificity"
)


def known_mode(metric: str) -> str | None:
    """Gives "min", "max", or None for an unknown name. In `top1_error` the error decides."""
    if metric == "auto":  # A recipe then chooses among its error rates.
        return "min"
    # The name of a validation set, before a slash, says nothing.
    if "/" in metric and (mode := known_mode(metric.partition("/")[2])):
        return mode
    words = re.findall("[a-z]+", metric.lower())
    if {"neg", "negative"} & {*words}:  # It may turn the rest of the name around.
        return None
    is_phone_error_rate = words[-1:] == ["per"]  # And not as in `acc_per_class`.
    if is_phone_error_rate or any(map(_LOWER.fullmatch, words)):
        return "min"
    return "max" if any(map(_HIGHER.fullmatch, words)) else None


def minimises(metric: str, mode: str = "auto") -> bool:
    return (known_mode(metric) if mode == "auto" else mode) == "min"


def require_mode(metric: str, mode: str) -> None:
    expected = f"min or max, since the name {metric!r} does not say which is better"
    require(mode != "auto" or bool(known_mode(metric)), "trainer.best_mode", mode, expected)


def headline_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """With `SET/wer` for each of several validation sets, but no family such as `recall/CLASS`.

    Another trainer's metrics may all have a slash, as in `val/loss`.
    """
    shown = (name for name in metrics if name.count("/") < 2 and name.split("/")[-1] in metrics)
    return {name: metrics[name] for name in shown} or metrics


def gains(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """By how much each headline metric with a known direction has got better."""
    names = (name for name in headline_metrics(after) if name in before and known_mode(name))
    return {name: (after[name] - before[name]) * (-1 if minimises(name) else 1) for name in names}
