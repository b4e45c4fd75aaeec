"""The order and the colour of each part, state and verdict, which every panel keeps."""

# The parts of a ledger that a rank can export, from the bottom of a stack to its top.
PARTS = {
    "attainable": "#1B4D16",
    "forward": "#96D98D",
    "backward": "#37872D",
    "compute": "#56A64B",
    "graph": "#73BF69",
    "model_and_waits": "#4F7F6A",
    "padding": "#F2CC0C",
    "recomputation": "#A0703C",
    "optimizer": "#3274D9",
    "data": "#FF780A",
    "waiting": "#E02F44",
    "bubble": "#FFA6B0",
    "eval": "#A352CC",
    "generate": "#1FB5AD",
    "reference": "#B5F0E8",
    "encode": "#8F9B2E",
    "checkpoint": "#E05FC4",
    "gc": "#D9C7A0",
    "gil": "#8C1C2B",
    "compilation": "#9FB3D9",
    "suspended": "#3D4A63",
    "other": "#A8A8A8",
}
USEFUL_COLOUR, UNUSED_COLOUR = PARTS["compute"], "#666666"
STATES = {
    "training": USEFUL_COLOUR,
    **{state: PARTS[state] for state in ("eval", "generate", "reference", "checkpoint")},
    "idle": "#E8E8E8",
    "starting": "#8AB8FF",
    "finished": UNUSED_COLOUR,
    "failed": "#C4162A",
}
# The words and the colour of each value of the label `verdict`.
VERDICTS = {
    "healthy": ("Healthy", "green"),
    "starting": ("Starting", "blue"),
    "quiet": ("No recent step", "yellow"),
    "degraded": ("Alerting", "orange"),
    "stalled": ("Stalled", "red"),
    "failed": ("Failed", "red"),
    "restarting": ("Restart loop", "red"),
    "diverged": ("Loss not finite", "red"),
    "idle": ("Idle", "#666666"),
    "finished": ("Finished", "#666666"),
    "vanished": ("Cancelled or pre-empted", "purple"),
}
SEVERITIES = {"critical": ("critical", "red"), "warning": ("warning", "orange")}
