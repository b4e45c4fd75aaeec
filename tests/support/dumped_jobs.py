"""A model of jobs on NCCL, which gives the dumps that torch's flight recorder would write of them.

A rank's host enters its calls in order, up to `lead` ahead of its device. A call finishes once it is the oldest
unfinished one of every rank in it, and they agree on what it is.
"""

import json
import pickle
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

TORCH = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"


class Op(NamedTuple):
    group: tuple
    name: str = "all_reduce"
    line: int = 10
    size: int = 1024
    dtype: str = "Float"
    peer: int | None = None


@dataclass
class Model:
    programs: dict
    lead: int = 1
    buffer: int = 2000
    only_active: bool = False
    is_timed: bool = False
    is_batched: bool = False  # as by batch_isend_irecv
    stuck_devices: dict = field(default_factory=dict)  # rank: the index of the call that it never starts
    dead_devices: dict = field(default_factory=dict)  # rank: the index from which it reports nothing as finished

    def _finished(self):
        done = dict.fromkeys(self.programs, 0)

        def current(rank):
            is_over = done[rank] in (len(self.programs[rank]), self.stuck_devices.get(rank))
            return None if is_over else self.programs[rank][done[rank]]

        def agrees(op, rank, other):
            if (theirs := current(other)) is None or theirs.group != op.group:
                return False
            if op.peer is None:
                return theirs._replace(line=0) == op._replace(line=0)
            return other == rank or (theirs.peer == rank and theirs.name != op.name)

        before = None
        while before != done:
            before = dict(done)
            for rank in self.programs:
                if (op := current(rank)) is not None:
                    ranks = op.group if op.peer is None else (rank, op.peer)
                    if all(agrees(op, rank, other) for other in ranks):
                        done.update({other: done[other] + 1 for other in ranks})
        return done

    def dumps(self):
        world = tuple(self.programs)
        groups = [world, *sorted({op.group for ops in self.programs.values() for op in ops} - {world})]
        return {rank: self._dump(rank, done, groups) for rank, done in self._finished().items()}

    def _dump(self, rank, done, groups):
        own = [group for group in groups if rank in group]
        entries, status, collectives, transfers = [], {}, Counter(), Counter()
        shown = min(done, self.dead_devices.get(rank, done))
        for index, op in enumerate(self.programs[rank][: done + self.lead]):
            counter = collectives if op.peer is None else transfers
            counter[op.group] += 1
            counts = status.setdefault(str(own.index(op.group)), {"last_completed_collective": -1})
            counts["last_enqueued_collective"] = counter[op.group]
            if index < shown:
                counts["last_completed_collective"] = counter[op.group]
            is_started = self.is_timed and index == done == shown and index != self.stuck_devices.get(rank)
            entry = {
                "pg_id": own.index(op.group),
                "process_group": (str(groups.index(op.group)), "default_pg" if op.group == groups[0] else "undefined"),
                "collective_seq_id": collectives[op.group],
                "p2p_seq_id": transfers[op.group],
                "profiling_name": f"nccl:{op.name}",
                "input_sizes": [[op.size]],
                "input_dtypes": [op.dtype],
                "state": "completed" if index < shown else "started" if is_started else "scheduled",
                "retired": index < shown,
                "is_p2p": op.peer is not None,
                "frames": [
                    {"name": op.name, "filename": TORCH, "line": 2000},
                    {"name": "step", "filename": "/home/me/train.py", "line": op.line},
                    {"name": "<module>", "filename": "/home/me/train.py", "line": 99},
                ],
            }
            if op.peer is not None:
                arrow = "->" if op.name == "send" else "<-"
                entry["profiling_name"] += f" {op.group.index(rank)}{arrow}{op.group.index(op.peer)}"
                if self.is_batched:
                    entries.append(entry | {"state": "scheduled", "retired": False})
                    entry["profiling_name"] = "nccl:coalesced"
            entries.append(entry)
        kept = [each for each in entries[-self.buffer :] if not (self.only_active and each["state"] == "completed")]
        config = {str(groups.index(group)): {"desc": "", "ranks": str(list(group))} for group in own}
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": kept}


def programs(data=4, tensor=1, stages=1, steps=5):
    """Each rank's calls, for so many ranks of data, tensor and pipeline parallelism."""
    places = [(s, d, t) for s in range(stages) for d in range(data) for t in range(tensor)]

    def along(axis, place):
        others = [index for index in range(3) if index != axis]
        return tuple(rank for rank, each in enumerate(places) if all(each[i] == place[i] for i in others))

    def step(place):
        pipe, stage = along(0, place), place[0]
        layer = [Op(along(2, place), "_all_gather_base", 20, 64)] * (tensor > 1)
        before, after = pipe[max(stage - 1, 0) : stage], pipe[stage + 1 : stage + 2]
        return [
            *(Op(pipe, "recv", 30, peer=peer) for peer in before),
            *layer,
            *(Op(pipe, name, 31, peer=peer) for peer in after for name in ("send", "recv")),
            *layer,
            *(Op(pipe, "send", 32, peer=peer) for peer in before),
            *[Op(along(1, place), line=40), Op(along(1, place), line=41, size=512)] * (data > 1),
        ]

    end = Op(tuple(range(len(places))), "all_reduce_barrier", 50, 1)
    return {rank: [*step(place) * steps, end] for rank, place in enumerate(places)}


def write(folder, dumps, as_json=False, protocol=2):
    folder.mkdir(exist_ok=True)
    for rank, dump in dumps.items():
        contents = json.dumps(dump).encode() if as_json else pickle.dumps(dump, protocol)
        (folder / f"trace_rank_{rank}{'.json' * as_json}").write_bytes(contents)
    return folder
