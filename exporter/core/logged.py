"""What goes into a trainer's logs, through a callback or `log_to`."""

from .snapshot import Snapshot


def logged_values(snapshot: Snapshot) -> dict[str, float]:
    """Only those that are known. A phase appears once the run has spent time in it."""
    devices, flops, tokens = snapshot.devices or 1, snapshot.achieved_flops_per_second, snapshot.tokens_per_second
    values = {
        "mfu": snapshot.mfu,
        "tflops_per_sec_per_gpu": flops and flops / devices / 1e12,
        "tokens_per_sec_per_gpu": tokens and tokens / devices,
        "padding_share": snapshot.padding_share,
        **{f"{phase}_share": share for phase, share in snapshot.phase_shares.items() if snapshot.phase_seconds[phase]},
    }
    return {name: value for name, value in values.items() if value is not None}
