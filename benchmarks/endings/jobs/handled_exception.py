"""The model raises on some batches, the last among them. The program prints each traceback and goes on."""

import traceback

from common import batches, prepare, update

model, optimizer = prepare()
for step, batch in batches(30):
    try:
        update(optimizer, model(batch + 100 * (step % 10 == 9))["loss"])
    except IndexError:
        traceback.print_exc()
