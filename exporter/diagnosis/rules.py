"""The causes of lost time that are no row of the ledger: how each is measured on one rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..core.ledger import MODEL_PARTS
from ..core.profile import CPU, SlowModule
from ..devices.peaks import table_peak
from .finding import LEAST_LOST, Finding, loss_of, numbers_of
from .memory_words import growth_advice, growth_evidence
from .rank_evidence import RankEvidence

SPARE_MEMORY_SHARE = 0.5  # of the device's, that tensors never use
# Of the time that a harmful setting slows. What it really costs depends on the size of the operators.
GUESSED_SHARE = 0.5

Measure = Callable[[RankEvidence], float | None]  # a share of the rank's time. None where there is no evidence


@dataclass(frozen=True)
class Rule:
    """One way to measure a cause."""

    cause: str
    measure: Measure
    evidence: str  # with {} for the measure
    most: Measure | None = None  # that could be gained, where the measure is no upper bound
    is_estimate: bool = False  # the measure is no bound either way, which `evidence` says
    where: Callable[[RankEvidence], str | None] = lambda _: None
    sign: str = ""  # of a profile, that it measures
    more: Callable[[RankEvidence], str] = lambda _: ""  # to follow the evidence


def _time(*names: str) -> Measure:
    def share(rank: RankEvidence) -> float | None:
        shares = rank.time_shares
        return sum(shares.get(name, 0) for name in names) if shares else None

    return share


def _sign(name: str) -> Measure:
    def share(rank: RankEvidence) -> float | None:
        profile = rank.profile
        if profile is None or name not in profile["sign_seconds"]:
            return None
        if profile["device"] == CPU and rank.settings.get("has_device"):  # whose kernels the profiler did not see
            return None
        return profile["sign_seconds"][name] / sum(profile["device_seconds"].values())

    return share


def _of_sign(cause: str, sign: str, evidence: str, most: Measure | None = None) -> Rule:
    return Rule(cause, _sign(sign), evidence, most, sign=sign)


def _with_launches(sign: str) -> Measure:
    """Fewer kernels also have fewer gaps between them."""
    return lambda rank: (_sign(sign)(rank) or 0) + (_sign("launches")(rank) or 0)


_model_time = _time(*MODEL_PARTS)


def _of_model_time(rank: RankEvidence, share: float | None) -> float | None:
    return None if share is None or (time := _model_time(rank)) is None else share * time


def _recomputation(rank: RankEvidence) -> float | None:
    is_roomy = rank.memory_share is not None and rank.memory_share < 1 - SPARE_MEMORY_SHARE
    return _of_model_time(rank, rank.recomputation_share) if is_roomy else None


def _fp32(rank: RankEvidence) -> float | None:
    """The time that the model's products need at the peak of their precision, beyond that at the 16-bit peak."""
    device = rank.device
    if rank.dtype != "fp32" or not (rank.hfu and rank.device_peak_flops_per_second):
        return None
    fast = table_peak(device)
    slow = (rank.settings.get("allows_tf32") and table_peak(device, "tf32")) or table_peak(device, "fp32")
    if not (fast and slow):
        return None
    rate = rank.hfu * rank.device_peak_flops_per_second
    return min(rate / slow.flops_per_second - rate / fast.flops_per_second, _model_time(rank) or 0)


def _fp32_products(rank: RankEvidence) -> float | None:
    """None on a card that has no faster precision."""
    device = rank.profile["device"] if rank.profile else ""
    fast, slow = table_peak(device), table_peak(device, "fp32")
    if (share := _sign("fp32")(rank)) is None or (fast and slow and fast.flops_per_second <= slow.flops_per_second):
        return None
    return share + (_sign("tf32")(rank) or 0)


def _half_of_fp32_products(rank: RankEvidence) -> float | None:
    """Tensor cores are twice as fast in 16 bits as in tf32, and faster still than fp32."""
    return (share := _fp32_products(rank)) and share / 2


def _unfused_optimizer(rank: RankEvidence) -> float | None:
    if not rank.time_shares:
        return None
    return _time("optimizer")(rank) if rank.settings.get("fusable_optimizer") else 0


def _unfused_in_profile(rank: RankEvidence) -> float | None:
    """A trace does not show whether the optimizer can be fused. The job's settings do."""
    return _sign("optimizer")(rank) if rank.settings.get("fusable_optimizer", True) else None


def _anomaly_detection(rank: RankEvidence) -> float | None:
    return _of_model_time(rank, GUESSED_SHARE) if rank.settings.get("detects_anomalies") else None


def _too_many_threads(rank: RankEvidence) -> float | None:
    """With a device, the other threads that are busy are seldom those of torch's pool."""
    settings = rank.settings
    if settings.get("has_device") or not settings.get("uses_threads") or "cores" not in settings:
        return None
    return _of_model_time(rank, GUESSED_SHARE) if settings.get("threads", 0) > math.ceil(settings["cores"]) else None


def _uncompiled(rank: RankEvidence) -> float | None:
    return rank.settings["uncompiled"]["share"] if "uncompiled" in rank.settings else None


def _slow_module(rank: RankEvidence) -> SlowModule:
    assert rank.profile is not None
    return rank.profile["slow_module"]


def _what_the_module_ran(rank: RankEvidence) -> str:
    own = _slow_module(rank)
    times = own["seconds"] / own["explained_seconds"]
    said = f" It takes {times:.0f} times what its work explains."
    said += f" One call, with its backward, runs {own['operators']:,} operators."
    if own["kernels"]:
        said += f" The longest kernels are {', '.join(own['kernels'])}."
    return said + (f" Nothing runs for {own['idle_share']:.0%} of its time." if own["idle_share"] > 0.5 else "")


# Of the rows of one cause, the first that has a measure counts.
# fmt: off
RULES = (
    Rule("starved_loader", lambda rank: None if rank.ledger else _sign("loader")(rank),
         "The device idles for {} of the profile while a batch is fetched.", sign="loader"),
    Rule("throttling", lambda rank: rank.throttled_share,
         "Heat or power has lowered the GPU's clock, which costs up to {} of the time."),
    Rule("padding", lambda rank: _of_model_time(rank, rank.padding_share),
         "By their FLOPs, forward and backward spend an estimated {} of the time on padding.", is_estimate=True),
    Rule("recomputation", _recomputation,
         "Activations are computed twice, for an estimated {} of the time, while half of the GPU's memory is never "
         "used.", is_estimate=True),
    Rule("anomaly_detection", _anomaly_detection,
         "Autograd's anomaly detection is on. At a rough estimate, half of forward and backward, that costs {} of the "
         "time.", is_estimate=True),
    Rule("too_many_threads", _too_many_threads,
         "Torch runs more threads than the rank has cores. At a rough estimate, half of forward and backward, that "
         "costs {} of the time.", is_estimate=True),
    Rule("recompile_limit", _uncompiled,
         "torch.compile has reached its limit of recompilations and given up on this function. Such code runs "
         "uncompiled for an estimated {} of the time.", is_estimate=True,
         where=lambda rank: rank.settings["uncompiled"]["location"]),
    Rule("fp32", _half_of_fp32_products,
         "Matrix products run in fp32 or tf32. At twice the speed they would save {} of the profile.", _fp32_products),
    Rule("fp32", _fp32, "The model computes in fp32. Even at the GPU's peak, that takes {} of the time more than bf16.",
         most=_model_time),
    Rule("unfused_optimizer", _unfused_optimizer, "The optimizer is not fused, and takes {} of the time."),
    Rule("unfused_optimizer", _unfused_in_profile, "The optimizer is not fused, and takes {} of the profile."),
    Rule("slow_module", _sign("slow_module"), "This module loses {} of the profile.", more=_what_the_module_ran,
         where=lambda rank: "{name} ({type})".format_map(_slow_module(rank))),
    _of_sign("eager_attention", "eager_attention",
             "Attention writes out its whole matrix of scores, which takes {} of the profile.",
             most=_with_launches("eager_attention")),
    _of_sign("sync", "sync", "The device idles for {} of the profile, just after the host has waited for it."),
    _of_sign("allocator", "allocator",
             "The device idles for {} of the profile while the host allocates and frees its memory."),
    _of_sign("launch_bound", "launches",
             "The device idles for {} of the profile, in short gaps before the host launches the next kernel."),
    _of_sign("host_bound", "host", "Nothing runs for {} of the profile, in gaps of over a millisecond."),
    _of_sign("unfused_kernels", "elementwise", "Separate elementwise kernels take {} of the profile.",
             most=_with_launches("elementwise")),
)
# fmt: on


def _finding(rule: Rule, lost: float, worst: RankEvidence, numbers: list[int] | None) -> Finding:
    evidence, location = rule.evidence.format(f"{lost:.0%}") + rule.more(worst), rule.where(worst)
    if worst.profile and (place := worst.profile.get("sign_places", {}).get(rule.sign)):
        evidence, location = f"{evidence} This function accounts for {place['share']:.0%} of that.", place["location"]
    most = (rule.most and rule.most(worst)) or 0
    return Finding(rule.cause, numbers, lost, evidence, location, most, is_estimate=rule.is_estimate)


def by_rules(ranks: list[RankEvidence]) -> list[Finding]:
    measured: dict[str, dict[int, tuple[float, Rule]]] = {}
    for index, rank in enumerate(ranks):
        for rule in RULES:
            if index not in measured.get(rule.cause, ()) and (share := rule.measure(rank)) is not None:
                measured.setdefault(rule.cause, {})[index] = min(share, 1.0), rule
    findings = []
    for own in measured.values():
        worst = max(own, key=lambda index: own[index][0])
        lost, rule = loss_of([share for share, _ in own.values()], len(ranks)), own[worst][1]
        if lost >= LEAST_LOST:
            numbers = numbers_of(ranks[index] for index, (share, _) in own.items() if share >= lost / 2)
            findings.append(_finding(rule, lost, ranks[worst], numbers))
    return findings


def memory_growth(ranks: list[RankEvidence]) -> list[Finding]:
    """It has lost no time yet. The figures are those of the rank that will be full first."""
    growths = [rank.memory_growth for rank in ranks if rank.memory_growth]
    if not growths:
        return []
    first = min(growths, key=lambda growth: growth["steps_left"])
    numbers = numbers_of(rank for rank in ranks if rank.memory_growth and rank.memory_growth["kind"] == first["kind"])
    advice = growth_advice(first)
    return [Finding("memory_growth", numbers, 0.0, growth_evidence(first), own_advice=advice, is_estimate=True)]
