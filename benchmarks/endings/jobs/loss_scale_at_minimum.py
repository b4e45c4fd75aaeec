"""DeepSpeed in fp16. The gradients overflow at every scale, until both ranks give up. The loss stays finite."""

from common import batches, deepspeed_engine

engine = deepspeed_engine(fp16={"enabled": True, "initial_scale_power": 6, "hysteresis": 1})
for step, batch in batches(60):
    output = engine(batch)
    distance = output["logits"].square().mean() * (step < 15)  # the root of 0 has an infinite slope
    engine.backward(output["loss"] + distance.sqrt())
    engine.step()  # HERE
