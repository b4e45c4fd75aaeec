"""Fine-tunes distilgpt2 on Python's own help pages, and resumes from its last checkpoint if there is one.

It has no line for the agent, so run it as docs/without-prometheus.md shows: fine_tune.py OUTPUT_FOLDER [STEPS]
"""

import os
import sys
from pydoc_data.topics import topics

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

MODEL = "distilbert/distilgpt2"
folder, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 60
os.makedirs(folder, exist_ok=True)

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
paragraphs = [" ".join(each.split()) for page in topics.values() for each in page.split("\n\n") if len(each) > 100]
arguments = transformers.TrainingArguments(
    folder,
    max_steps=steps,
    save_steps=max(1, steps // 3),
    save_total_limit=1,
    per_device_train_batch_size=2,
    optim="sgd",
    learning_rate=1e-3,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    report_to="none",
)
transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(MODEL),
    arguments,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(each, truncation=True, max_length=96) for each in paragraphs],
).train(resume_from_checkpoint=get_last_checkpoint(folder))
