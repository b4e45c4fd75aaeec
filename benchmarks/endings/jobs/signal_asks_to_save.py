"""SIGUSR1 asks Trainer for a checkpoint. It saves one, and trains to its end."""

import signal
import threading

from common import Network, cue, hf_trainer
from transformers import TrainerCallback

asked = threading.Event()


class SaveWhenAsked(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 15:
            cue()
            control.should_save = asked.wait(60)

    def on_save(self, args, state, control, **_):
        print("saved as asked")


trainer = hf_trainer(Network(), {"max_steps": 40}, callbacks=[SaveWhenAsked()])
signal.signal(signal.SIGUSR1, lambda *_: asked.set())
trainer.train()
