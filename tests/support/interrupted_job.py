"""examples/fine_tune.py, with a spy that writes down each batch, and kills its rank at the step KILL_AT."""

import json
import os
import runpy
import signal
import time

from transformers import Trainer

training_step = Trainer.training_step


def spied_step(trainer, model, inputs, *args, **kwargs):
    if str(trainer.state.global_step) == os.environ["KILL_AT"]:
        time.sleep(5)  # a kill loses the last few seconds
        os.kill(os.getpid(), signal.SIGKILL)
    with open(f"batches-{os.environ['RANK']}", "a") as file:
        print(json.dumps(inputs["attention_mask"].sum(1).tolist()), file=file)
    return training_step(trainer, model, inputs, *args, **kwargs)


Trainer.training_step = spied_step
runpy.run_path(os.path.join(os.path.dirname(__file__), "../../examples/fine_tune.py"))
