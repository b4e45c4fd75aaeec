"""What goes into a trainer's logs, through a callback or `log_to`."""

from .snapshot import Snapshot


def logged_values(snapshot: Snapshot) -> dict[str, float]:
    """Only those that are known, as they were when the last step ended. A phase appears once it has taken time."""
    stepping, devices = 1 - (snapshot.overdue_share or 0), snapshot.devices or 1
    flops, tokens = snapshot.achieved_flops_per_second, snapshot.tokens_per_second
    values = {
        "mfu": snapshot.mfu and snapshot.mfu / stepping,
        "tflops_per_sec_per_gpu": flops and flops / stepping / devices / 1e12,
        "tokens_per_sec_per_gpu": tokens and tokens / stepping / devices,
        "padding_share": snapshot.padding_share,
        **{f"{phase}_share": share for phase, share in snapshot.phase_shares.items() if snapshot.phase_seconds[phase]},
    }
    return {name: value for name, value in values.items() if value is not None}
