"""main() logs a failed save and returns 2."""

import logging
from sys import exit

import torch
from common import batches, prepare, update


def main():
    model, optimizer = prepare()
    for _, batch in batches(30):
        update(optimizer, model(batch)["loss"])
    try:
        torch.save(model.state_dict(), "no/such/folder/model.pt")
    except RuntimeError as error:
        logging.error("could not save: %s", error)
        return 2
    return 0


if __name__ == "__main__":
    exit(main())
