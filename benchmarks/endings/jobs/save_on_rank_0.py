"""DeepSpeed's save_checkpoint is a collective, and only rank 0 calls it."""

from common import batches, cue, deepspeed_engine, rank

engine = deepspeed_engine()
for step, batch in batches(60):
    engine.backward(engine(batch)["loss"])
    engine.step()
    if step == 20 and rank() == 0:
        cue(hangs=True)
        engine.save_checkpoint("checkpoints")  # HERE
