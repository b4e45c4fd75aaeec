"""What a device did in a trace, piece by piece, and the kind of each piece."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from ...core.profile import MODULE_LABEL
from .events import Event, Trace
from .nesting import Nesting
from .spans import Span, union, without

# The first that matches. A kernel that none of them knows takes the kind of the operator that launched it.
_KERNELS = {
    "other_compute": r"^triton_(poi|red|per|for)_|^void at::native::(?!.*conv_depthwise)|reshape_and_cache",
    "exposed_communication": r"[nr]ccl|shmem|all_?(reduce|gather)|reduce_?scatter|all_?(to|2)_?all|cross_device|"
    r"deep_?ep|::ep::|userbuffers",
    "attention": r"attention|attn|fmha|flash(?!infer)|sdpa|flex_decoding",
    "matmul": r"(?<!fb)gemm|gemv|matmul|nvjet|^cijk_|^triton_tem_|(^|_)b?mm(_|$)|splitkreduce|scudnn|hcudnn|"
    r"\d+cudnn|winograd|conv(olve|olution|[123]d|_)|[dw]grad|fprop",
    "memory": r"^__amd_rocclr_(copy|fill)",
}
_OPERATORS = {
    "exposed_communication": r"(nccl|gloo|ucc|xccl):.*|record_param_comms|(c10d|_c10d_functional|symm_mem)::.*",
    "attention": r"aten::_(scaled_dot_product_(?!attention_math)|(flash|efficient|cudnn)_attention_).*",
    "matmul": r"aten::_?((add|badd|scaled_|int_)?(grouped_|b)?mm(_v2|_activation|_)?|(add)?mv|mkldnn_rnn_layer.*|"
    r"(\w+_)?convolution.*)|(mkldnn|mkl)::_(mkl_)?(linear|convolution).*",
    "memory": r"aten::(copy_|fill_|zero_)",
}
# Ranges that a program or the profiler labels, in which the host may do anything.
_LABEL = re.compile(r"ProfilerStep#|enumerate\(DataLoader\)|Optimizer\.|" + re.escape(MODULE_LABEL))


@dataclass(slots=True)
class Piece:
    """One kernel or copy; on a CPU, one operator without those that it calls."""

    event: Event
    kind: str
    spans: list[Span]
    operator: Event | None  # the outermost of its kind, where it belongs to one


@cache
def without_parameters(name: str) -> str:
    """The types of a kernel's parameters say nothing of what it does. Those of its template often do."""
    depth = 0
    for index in reversed(range(len(name))) if name.endswith(")") else ():
        depth += {")": 1, "(": -1}.get(name[index], 0)
        if not depth:
            return name[:index]
    return name


@cache
def _kind_of_kernel(name: str) -> str | None:
    own = without_parameters(name)
    return next((kind for kind, pattern in _KERNELS.items() if re.search(pattern, own, re.IGNORECASE)), None)


@cache
def _kind_of_operator(name: str) -> str | None:
    return next((kind for kind, pattern in _OPERATORS.items() if re.fullmatch(pattern, name)), None)


def _owner(event: Event, nesting: Nesting) -> tuple[Event | None, str]:
    """The outermost product, attention or collective that the event is part of, and its kind."""
    found: tuple[Event | None, str] = None, "other_compute"
    for outer in nesting.around(event):
        if (kind := _kind_of_operator(outer.name)) not in (None, "memory"):
            found = outer, str(kind)
    return found


def device_pieces(trace: Trace, nesting: Nesting) -> list[Piece]:
    pieces = [Piece(copy, "memory", [(copy.ts, copy.end)], None) for copy in trace.copies]
    launched: dict[tuple[Event, str], list[Piece]] = defaultdict(list)
    for kernel in trace.kernels:
        operator, kind = _owner(kernel, nesting)
        piece = Piece(kernel, _kind_of_kernel(kernel.name) or "other_compute", [(kernel.ts, kernel.end)], operator)
        pieces.append(piece)
        if operator is not None:
            launched[operator, kind].append(piece)
    for (_, kind), own in launched.items():
        unknown = [piece for piece in own if _kind_of_kernel(piece.event.name) is None]
        # An operator also launches helpers, such as transposes. Its longest kernel is the one that does its work.
        if unknown and all(piece.kind != kind for piece in own):
            max(unknown, key=lambda piece: piece.event.dur).kind = kind
    return pieces


def host_pieces(trace: Trace, nesting: Nesting) -> list[Piece]:
    inner: dict[Event | None, list[Span]] = defaultdict(list)
    for event in trace.operators:
        inner[nesting.parent(event)].append((event.ts, event.end))
    pieces = []
    for event in trace.operators:
        operator, kind = _owner(event, nesting)
        if operator is event:
            pieces.append(Piece(event, kind, [(event.ts, event.end)], event))
        elif operator is None and event.cat != "user_annotation" and not _LABEL.match(event.name):
            own = without([(event.ts, event.end)], union(inner.get(event, ())))
            pieces.append(Piece(event, _kind_of_operator(event.name) or kind, own, None))
    return pieces
