"""How a run ended or is going wrong. The log, the record and the commands all take it from here."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ..core.divergence import divergence_advice, divergence_sentence, first_to_diverge
from ..core.ending import KILLED, PEER_LATE, BriefVerdict
from ..core.snapshot import ENDED_STATES
from ..core.stall import AWAITING_RANKS, GRACE_SECONDS
from ..core.words import clean, rank_list
from . import hangs
from .finding import Finding, is_whole_job, numbers_of
from .memory_words import is_near_limit, near_limit, out_of_memory_lines
from .rank_evidence import RankEvidence

GOOD_KINDS = ("running", "finished", "ended")
MAX_CULPRITS = 4  # in the metrics
# The failures that are a request to stop, with its signal.
STOPS = {"KeyboardInterrupt": "SIGINT", "exit code 143": "SIGTERM"}
STOPS |= {name: name for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP", "SIGQUIT")}
_CAUSES = {"failed": "crash"} | {kind: kind for kind in ("out_of_memory", "killed", "hang", "diverged")}


@dataclass(frozen=True)
class Verdict:
    """`ranks` are the culprits, or None if the evidence singles out nobody."""

    kind: str
    phrase: str  # to follow the run's name
    ranks: list[int] | None = None
    host: str | None = None
    step: int | None = None
    phase: str | None = None
    location: str | None = None
    evidence: str = ""
    advice: str = ""
    world_size: int = 1
    may_be_meant: bool = False  # as the kill of a whole job is, when it is cancelled or its time is up

    @property
    def headline(self) -> str:
        parts = (
            self.phrase,
            self.ranks and self.world_size > 1 and f" on {rank_list(self.ranks)}",
            self.host and f" (node {self.host})",
            self.step is not None and f", at step {self.step:,}",
            self.phase and f", in {self.phase}",
            self.location and f", at {self.location}",
        )
        return "".join(part for part in parts if part)

    @property
    def finding(self) -> Finding | None:
        if self.kind not in _CAUSES or self.may_be_meant:
            return None
        what = "" if self.kind == "hang" else f"It {replace(self, ranks=None, location=None).headline}. "
        evidence = (what + self.evidence).strip()
        return Finding(_CAUSES[self.kind], self.ranks, 1.0, evidence, self.location, own_advice=self.advice)

    @property
    def brief(self) -> BriefVerdict | None:
        """None if nothing is wrong. To blame every rank of several is to single out nobody."""
        if self.kind in GOOD_KINDS:
            return None
        culprits = [] if self.ranks is None or len(self.ranks) == self.world_size > 1 else self.ranks
        return BriefVerdict(kind=self.kind, culprits=culprits[:MAX_CULPRITS], location=self.location)

    def as_json(self) -> dict[str, Any]:
        names = "kind", "ranks", "host", "step", "phase", "location", "evidence", "advice"
        return {name: getattr(self, name) for name in names} | {"text": self.headline}


def _sentences(*sentences: object) -> str:
    return " ".join(each for each in sentences if isinstance(each, str) and each)


def _named(ranks: Iterable[RankEvidence]) -> str:
    return rank_list(numbers_of(ranks) or [])


def _blaming(ranks: list[RankEvidence], verdict: Verdict) -> Verdict:
    hosts = {rank.host for rank in ranks}
    return replace(verdict, ranks=numbers_of(ranks), host=(hosts.pop() or None) if len(hosts) == 1 else None)


def _at_end_of(rank: RankEvidence, verdict: Verdict) -> Verdict:
    ending = rank.ending
    location = ending.get("location") or ending.get("library_location")
    return replace(_blaming([rank], verdict), step=ending.get("step"), phase=ending.get("phase"), location=location)


def _stop_signal(rank: RankEvidence) -> str | None:
    """An exit soon after such a signal is its doing. An exception may not be."""
    if rank.failure is None or rank.failure.startswith("exit code"):
        return rank.ending.get("signal") or STOPS.get(rank.failure or "")
    return STOPS.get(rank.failure)


def is_victim(rank: RankEvidence) -> bool:
    """Whether it failed only because it waited for another rank."""
    if rank.world_size == 1 or rank.failure in (None, KILLED) or _stop_signal(rank):
        return False
    return "lost_peer" in rank.ending or (rank.stall is not None and rank.stall["activity"] == AWAITING_RANKS)


def _in_order(ranks: Iterable[RankEvidence]) -> list[RankEvidence]:
    """The store's order needs no clock."""
    ranks = list(ranks)
    is_ordered = all("order" in rank.ending for rank in ranks)
    return sorted(ranks, key=lambda rank: rank.ending["order"] if is_ordered else rank.heard_at)


def _divergence(ranks: list[RankEvidence]) -> Verdict | None:
    """One rank's NaN reaches the others with its gradients, a step later."""
    by_rank = {rank.rank: rank.divergence for rank in ranks if rank.divergence}
    if not by_rank:
        return None
    numbers = set(first_to_diverge(by_rank))
    first = [rank for rank in ranks if rank.rank in numbers]
    divergence = min(by_rank.values(), key=lambda each: each["step"])
    evidence = f"T{divergence_sentence(divergence)[1:]}."
    verdict = Verdict(
        "diverged", "diverged", step=divergence["step"], evidence=evidence, advice=divergence_advice(divergence)
    )
    verdict = replace(verdict, world_size=first[0].world_size)
    return _blaming(first if len(first) < len(ranks) or first[0].world_size == 1 else [], verdict)


def _crash(ranks: list[RankEvidence]) -> Verdict | None:
    crashed = _in_order(
        rank for rank in ranks if rank.failure not in (None, KILLED) and not (_stop_signal(rank) or is_victim(rank))
    )
    if not crashed:
        return None
    first, ending = crashed[0], crashed[0].ending
    if "memory" in ending:
        evidence, advice = out_of_memory_lines(ending["memory"])
        verdict = Verdict("out_of_memory", "ran out of memory", evidence=evidence, advice=advice)
    else:
        inside = "location" in ending and ending.get("library_location")
        evidence = _sentences(
            first.message and f"{first.failure}: {first.message.rstrip('.')}.", inside and f"It came from {inside}."
        )
        advice = "Look at that line, and at the end of the " + ("log." if first.world_size == 1 else "rank's log.")
        if ending.get("is_reported_late"):
            evidence = _sentences(evidence, "The device reports errors late, so an earlier line may be the cause.")
            advice = "Run it again with CUDA_LAUNCH_BLOCKING=1 to get the true line. If it moves, check the GPU."
        phrase = f"failed with {first.failure}"
        if "exit_location" in ending and "exit_code" in ending:
            phrase += f" and exit code {ending['exit_code']}"
            evidence = _sentences(evidence, f"The program caught it, and exited at {ending['exit_location']}.")
        verdict = Verdict("failed", phrase, evidence=evidence, advice=advice)
    alike = [rank for rank in crashed[1:] if rank.failure == first.failure]
    others = [rank for rank in crashed[1:] if rank.failure != first.failure]
    victims, diverged = list(filter(is_victim, ranks)), _divergence(ranks)
    evidence = _sentences(
        verdict.evidence,
        "signal" in ending and f"It had received {ending['signal']}.",
        diverged and f"Before that it {diverged.headline}. {diverged.evidence}",
        alike and f"The same then happened to {_named(alike)}.",
        others and f"Other errors followed in {_named(others)}.",
        victims and f"The errors of {_named(victims)} only follow from it.",
    )
    return _at_end_of(first, replace(verdict, evidence=evidence))


def _as_in_the_hang(rank: RankEvidence, last_seen_at: float) -> RankEvidence:
    """One that had not stalled, and lasted about as long as the stalls did, was working."""
    if rank.stall is not None or rank.failure is None or is_victim(rank):
        return rank
    is_late = rank.heard_at > last_seen_at - GRACE_SECONDS / 2
    return replace(rank, state="training", is_heard=True) if is_late else rank


def _hang(ranks: list[RankEvidence]) -> Verdict | None:
    stalled = [rank for rank in ranks if rank.stall is not None]
    if not stalled:
        return None
    last_seen_at = min(rank.heard_at for rank in stalled)
    hang = hangs.hang([_as_in_the_hang(rank, last_seen_at) for rank in ranks if rank.stall or not is_victim(rank)])
    if hang is None:
        return None
    culprits, ended = (
        [rank for rank in ranks if rank.rank in (hang.ranks or ())],
        _in_order(rank for rank in stalled if rank.failure),
    )
    then = ""
    if ended and ended[0].failure != KILLED:
        stop = _stop_signal(ended[0])
        then = f"It was then stopped by {stop}." if stop else f"The error of {_named(ended[:1])} only follows from it."
    phrase = "hung" if ended else "hangs"
    evidence = _sentences(hang.evidence, then)
    step = min((rank.step_number for rank in stalled if rank.step_number is not None), default=None)
    verdict = Verdict("hang", phrase, location=hang.location, evidence=evidence, advice=hang.own_advice)
    return replace(_blaming(culprits, verdict), step=None if step is None else step + 1)


def _kill(killed: list[RankEvidence], is_singled_out: bool) -> Verdict:
    signal = killed[0].ending.get("signal")
    memories = [rank.host_memory for rank in killed if rank.host_memory]
    memory = max(memories, key=lambda each: each["used_bytes"] / max(1, each["limit_bytes"]), default=None)
    evidence = _sentences(
        signal is None and "It left no word, as after a signal that it does not handle.",
        signal == "SIGABRT" and "NCCL aborts a rank that has waited too long, so the cause may be on another.",
        memory and near_limit(memory),
    )
    advice = "Read what the launcher or the scheduler says. After SIGKILL, `dmesg` shows whether memory ran out."
    if memory and is_near_limit(memory):
        advice = "The kernel probably killed it for memory. Ask for more, or use fewer loader workers."
    elif signal in ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT"):
        advice = "Set PYTHONFAULTHANDLER=1, and the log will show the line at which native code crashed."
    verdict = Verdict("killed", "was killed" + f" by {signal}" * bool(signal), evidence=evidence, advice=advice)
    return _blaming(killed if is_singled_out and signal != "SIGABRT" else [], verdict)


def _loss_of_peer(ranks: list[RankEvidence]) -> Verdict | None:
    """Some ranks' collectives failed, and no rank has an error of its own or was seen to hang."""
    victims = _in_order(filter(is_victim, ranks))
    if not victims:
        return None
    first, others = victims[0], [rank for rank in ranks if not is_victim(rank)]
    is_one = len(others) == 1 and is_whole_job(ranks)
    where = first.ending.get("location") or first.ending.get("library_location")
    waited = f"A collective of {_named([first])} failed with {first.failure}" + f", at {where}" * bool(where) + "."
    verdict = Verdict("failed", "failed in a collective", step=first.ending.get("step"), evidence=waited)
    handlers = [rank for rank in victims if "handling" in rank.ending]
    if len(handlers) == 1 and not others and is_whole_job(ranks):
        evidence = f"It was handling that error when its own collective failed. {waited}"
        phrase = f"failed with {handlers[0].ending['handling']}"
        return _blaming(handlers, replace(verdict, phrase=phrase, evidence=evidence, advice=hangs.SAME_COLLECTIVES))
    if first.ending.get("lost_peer") == PEER_LATE:
        advice = (
            f"See what the late rank was doing. If that only takes long, raise the timeout. {hangs.SAME_COLLECTIVES}"
        )
        evidence = f"{waited} Another rank did not come in time."
        return _blaming(others * is_one, replace(verdict, kind="hang", phrase="hung", evidence=evidence, advice=advice))
    if killed := [rank for rank in others if rank.failure == KILLED]:
        return _kill(killed, len(killed) == 1)
    if any(map(_stop_signal, others)):
        return None
    if early := [rank for rank in others if rank.state == "finished"]:
        evidence = f"It left while other ranks still trained. {waited}"
        return _blaming(
            early, replace(verdict, phrase="failed by an early end", evidence=evidence, advice=hangs.SAME_COLLECTIVES)
        )
    if is_one and not others[0].is_heard:
        evidence, advice = f"It went without a word. {waited}", "Read the end of its log, and check its node."
        gone = replace(verdict, kind="killed", phrase="was killed, or left early,", evidence=evidence, advice=advice)
        return _blaming(others, gone)
    evidence = f"{waited} The evidence singles out no rank."
    return replace(verdict, evidence=evidence, advice="Look for an earlier error in the other ranks' logs.")


def _killed(ranks: list[RankEvidence]) -> Verdict | None:
    """When one rank dies, a launcher kills the others, so of several none is singled out."""
    killed = [rank for rank in ranks if rank.failure == KILLED]
    if not killed:
        return None
    lacked_memory = any(rank.host_memory and is_near_limit(rank.host_memory) for rank in killed)
    is_whole = all(rank.failure == KILLED or _stop_signal(rank) for rank in ranks)
    return replace(_kill(killed, len(killed) == 1), may_be_meant=is_whole and not lacked_memory)


def _stop(ranks: list[RankEvidence]) -> Verdict | None:
    stopped = _in_order(filter(_stop_signal, ranks))
    if not stopped:
        return None
    first = stopped[0]
    evidence = "It handled the signal, and ended in good order." if first.failure is None else ""
    verdict = _at_end_of(first, Verdict("stopped", f"was stopped by {_stop_signal(first)}", evidence=evidence))
    is_alone = len(stopped) == 1 and (first.world_size == 1 or any(map(is_victim, ranks)))
    return verdict if is_alone else replace(verdict, ranks=None, host=None)


def _good(ranks: list[RankEvidence]) -> Verdict:
    if any(rank.state not in ENDED_STATES for rank in ranks):
        return Verdict("running", "is running")
    kind = (
        "finished" if all(rank.ending.get("exit_code") == 0 or "is_block" in rank.ending for rank in ranks) else "ended"
    )
    return Verdict(kind, kind)


def verdict_of(ranks: list[RankEvidence]) -> Verdict:
    """`ranks` are some or all of one launch's. A cause comes before what can follow from it."""
    killed = _killed(ranks)
    unmeant = None if killed and killed.may_be_meant else killed
    verdict = _crash(ranks) or _hang(ranks) or _loss_of_peer(ranks) or unmeant or _divergence(ranks)
    verdict = verdict or killed or _stop(ranks) or _good(ranks)
    return replace(verdict, world_size=max(rank.world_size for rank in ranks))


def detail_lines(evidence: str, advice: str) -> list[str]:
    return [f"  {each}" for each in (evidence, advice and f"Try this: {advice}") if each]


def verdict_lines(title: str, verdict: Verdict, scope: str = "") -> list[str]:
    details = detail_lines(_sentences(verdict.evidence, scope), verdict.advice)
    return list(map(clean, [f"{title} {verdict.headline}.", *details]))
