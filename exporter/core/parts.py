"""The parts of a ledger, each declared once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """One kind of row."""

    name: str
    title: str
    cause: str | None = None  # of the finding that a large row of it is. None where no row is one by itself


# fmt: off
TABLE = (
    Part("attainable", "useful work at the attainable rate"),
    Part("forward", "forward"),
    Part("backward", "backward"),
    Part("compute", "forward and backward"),  # where a record does not tell them apart
    Part("graph", "CUDA graphs"),
    Part("model_and_waits", "forward and backward, with unseen waits"),
    Part("optimizer", "optimizer"),
    Part("padding", "padding"),
    Part("recomputation", "recomputation"),
    Part("generate", "generation"),
    Part("reference", "reference forwards"),
    Part("encode", "frozen encoders"),
    Part("data", "data wait", "starved_loader"),
    Part("eval", "evaluation", "evaluation"),
    Part("checkpoint", "saving", "checkpoints"),
    Part("other", "other work", "host_work"),
    Part("gc", "garbage collection", "garbage_collection"),
    Part("gil", "another thread has the GIL", "gil"),
    Part("compilation", "compilation", "recompilation"),
    Part("suspended", "suspended", "suspended"),
    # A rank knows only that it waits. Comparing the ranks splits that into the next three.
    Part("waiting", "waiting for other ranks"),
    Part("communication", "communication"),
    Part("late_rank", "waiting for a late rank"),
    Part("uneven_work", "waiting for a rank with more work"),
    Part("bubble", "pipeline bubble", "pipeline_bubble"),
    # Outside the steps.
    Part("startup", "start-up"),
    Part("between", "between trainings"),
    Part("ending", "after the last step"),
)
# fmt: on
PARTS = {part.name: part for part in TABLE}
REST = "rest"  # the detail of what forward or backward takes beyond the row `attainable`
STARTUP_TITLES = {
    "before_agent": "what ran before the agent started",
    "imports": "imports",
    "loading": "loading and set-up",
    "compilation": "compilation",
    "first_step": "the first step",
}
