"""After training, a tool that the program calls exits with 1. The program catches that, and ends."""

import sys

from common import batches, prepare, update


def upload():
    sys.exit(1)


model, optimizer = prepare()
for _, batch in batches(30):
    update(optimizer, model(batch)["loss"])
try:
    upload()
except SystemExit as error:
    print(f"the upload gave {error.code}, so the model stays here")
