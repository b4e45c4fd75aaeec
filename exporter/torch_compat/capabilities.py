"""Which of the agent's features this torch can carry. One table lists each with the private names that it needs.

A feature is off if a name is missing, if its probe finds that a name has changed, or if a feature that it builds on
is off. Code that uses a name of the table asks `has` first, or is only reached through a feature that does.
"""

import pkgutil
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from ..runtime.signals import ignoring, raise_if_from_signal_handler

# The names, by where they must be. A module or class must have them as attributes. A file, given by its path in
# torch's package, must have them as words: that is for attributes of instances, local variables, and modules that
# are slow to import. With "a|b", either will do.
Names = Mapping[str, str]


@dataclass(frozen=True)
class Feature:
    """One part of the agent that stands on torch's private names."""

    name: str
    without: str  # what users get when it is off
    names: Names
    builds_on: tuple[str, ...] = ("steps",)
    names_from_2_14: Names = field(default_factory=dict)


FEATURES = (
    Feature(
        "steps",
        "nothing is measured",
        {
            "torch._C": (
                "_current_graph_task_id DisableTorchFunction _len_torch_dispatch_stack "
                "_len_torch_function_stack _pop_torch_function_stack _push_on_torch_function_stack _get_dispatch_mode "
                "_TorchDispatchModeKey.PROXY _TorchDispatchModeKey.FAKE"
            ),
            "torch._C._functorch": (
                "peek_interpreter_stack get_interpreter_stack is_functorch_wrapped_tensor get_unwrapped"
            ),
            "torch._C._dynamo.eval_frame": (
                "get_eval_frame_callback set_code_exec_strategy _FrameAction.SKIP _FrameExecStrategy"
            ),
            "torch.Tensor": "_values",
            "torch._dynamo.eval_frame": "skip_code OptimizedModule",
            "torch._functorch.pyfunctorch": "temporarily_clear_interpreter_stack",
            "torch._guards": "_TLS",
            "torch.autograd": "_engine_run_backward",
            "torch.fx._symbolic_trace": "_get_is_fx_tracing|_is_fx_tracing_flag",
            "torch.nn.modules.conv": "_ConvNd",
            "torch.utils._python_dispatch": "_disable_current_modes",
            "_dynamo/eval_frame.py": "_orig_mod",
            "_guards.py": "compile_context",
            "nn/modules/module.py": "_modules _parameters _buffers _compiled_call_impl",
        },
        builds_on=(),
    ),
    Feature(
        "nodes",
        "counts are estimates",
        {"torch._C._autograd": "_get_sequence_nr", "torch._C._FunctionBase": "_sequence_nr _input_metadata"},
    ),
    Feature("scaler", "a job with a gradient scaler may have no loss", {"amp/grad_scaler.py": "_scale"}),
    Feature("compilations", "recompilations are not counted", {"torch._dynamo.convert_frame": "FRAME_COMPILE_COUNTER"}),
    Feature(
        "watching",
        "a model with no formula has no MFU",
        {
            "torch._dynamo.eval_frame": "_maybe_set_eval_frame",
            "torch._ops": "OpOverload OpOverloadPacket",
            "torch.nn.Module": "_call_impl",
            "torch.utils._device": "DeviceContext",
            "_ops.py": "_schema _qualified_op_name _name",
            "utils/_device.py": "old_device",
        },
        names_from_2_14={"torch._dynamo.eval_frame": "_callback_from_stance"},
    ),
    Feature(
        "trace",
        "a model with no formula is counted by the audit alone",
        {
            "torch._C": "_is_fwd_grad_enabled",
            "torch._C._autograd": "_top_saved_tensors_default_hooks",
            "torch.Tensor": "_base",
            "torch.utils.checkpoint": "_checkpoint_hook",
        },
        builds_on=("watching",),
    ),
    Feature(
        "profiler",
        "torch's profiler is left alone",
        {
            "torch._C._autograd": (
                "_profiler_enabled _enable_record_function _disable_profiler_legacy _ProfilerDisableOptions "
                "_clear_callbacks _enable_profiler_legacy"
            ),
            "torch._C._profiler": "ProfilerConfig ProfilerState.CPU _ExperimentalConfig",
            "torch.autograd.profiler": "_is_profiler_enabled _prepare_profiler _enable_profiler",
        },
    ),
    Feature(
        "audit",
        "counts are not checked, so they are estimates",
        {
            "torch._C._autograd.ProfilerEvent": (
                "name shapes sequence_nr scope fwd_thread_id kind is_async handle thread_id"
            ),
            "torch._C._profiler": "_RecordFunctionFast",
            "_dynamo/compiled_autograd.py": "compiled_autograd_enabled",
            "_library/custom_ops.py": "OPDEFS _opoverload",
            "_ops.py": "_op",
        },
        builds_on=("nodes", "watching", "profiler"),
        names_from_2_14={"_ops.py": "_pyobj_dispatcher _cpp_dispatch_handle"},
    ),
    Feature(
        "compiled",
        "the count of compiled code is an estimate, or absent",
        {
            "torch._dynamo.callback": (
                "callback_handler.start_callbacks callback_handler.end_callbacks CallbackTrigger.CUDAGRAPH_RECORDING"
            ),
            "_dynamo/callback.py": "callback_trigger",
            "_dynamo/eval_frame.py": "cleanups",
            "_inductor/runtime/triton_heuristics.py": "CachingAutotuner heuristic_type triton_meta inductor_meta",
            "_inductor/runtime/hints.py": "TEMPLATE",
        },
        builds_on=("audit", "compilations"),
    ),
    Feature("data", "the wait for data is not timed", {"torch.utils.data.dataloader": "_BaseDataLoaderIter.__next__"}),
    Feature(
        "checkpoint",
        "saving is not timed",
        {"torch.serialization": "_save", "distributed/checkpoint/state_dict_saver.py": "_save_state_dict"},
    ),
    Feature(
        "layout",
        "a job of several ranks has no MFU",
        {
            "distributed/fsdp/_common_utils.py": "_fsdp_flattened",
            "distributed/fsdp/_fully_shard/_fsdp_state.py": "_mp_policy",
            "distributed/fsdp/_fully_shard/_fully_shard.py": "_get_fsdp_state",
            "distributed/fsdp/fully_sharded_data_parallel.py": "_fsdp_wrapped_module",
            "distributed/pipelining/stage.py": "_PipelineStageBase",
            "distributed/tensor/_api.py": "_local_tensor",
        },
    ),
    Feature(
        "waits",
        "waits for other ranks are not timed",
        {
            "torch.autograd.Variable": "_execution_engine.queue_callback",
            "torch.distributed.ProcessGroup": "_end_coalescing",
            "distributed/_functional_collectives.py": "AsyncCollectiveTensor trigger_wait",
            "nn/parallel/distributed.py": "_sync_buffers",
        },
    ),
    Feature(
        "hangs",
        "a hang is not reported",
        {
            "torch._dynamo": "convert_frame",
            "torch.distributed.distributed_c10d": "_world.pg_group_ranks",
            "torch.distributed.ProcessGroup": "_device_types _get_backend",
            "torch._C._distributed_c10d.Backend": "_get_sequence_number_for_group",
            "_inductor/compile_fx.py": "compile_fx",
        },
    ),
    Feature(
        "settings",
        "advice does not know the loader's settings or workers, and a compiler that has given up is not reported",
        {
            "_dynamo/convert_frame.py": "exceeds_recompile_limit",
            "utils/data/dataloader.py": "_num_workers _pin_memory _persistent_workers _workers _get_data _task_info "
            "_rcvd_idx _index_sampler",
        },
    ),
    Feature(
        "profile",
        "no profile is taken",
        {
            "torch._C._autograd": "_prepare_profiler _enable_profiler _disable_profiler _supported_activities",
            "torch.autograd.profiler": "KinetoStepTracker._step_dict",
            "autograd/profiler.py": "kineto_activities",
        },
        builds_on=("profiler",),
    ),
    Feature(
        "sizing",
        "`mfu-exporter flops` takes only the models that have a formula, and `plan` takes none",
        {"torch._subclasses": "FakeTensorMode FakeTensor", "torch.utils._python_dispatch": "TorchDispatchMode"},
        builds_on=("trace",),
    ),
)


def needed_names(feature: Feature) -> Iterator[tuple[str, str]]:
    """Each (place, name) that it needs of the installed torch."""
    later = feature.names_from_2_14 if torch.__version__ >= "2.14.0.dev" else {}
    for place, names in (*feature.names.items(), *later.items()):
        if "distributed" not in place or torch.distributed.is_available():
            yield from ((place, name) for name in names.split())


def _is_present(place: str, name: str) -> bool:
    with ignoring(Exception):
        if place.endswith(".py"):
            source = Path(torch.__file__).parent / place
            return re.search(rf"{name}\b(?<!\w{name})", source.read_text("utf-8")) is not None
        pkgutil.resolve_name(f"{place}.{name}")
        return True
    return False


def _missing_name(feature: Feature) -> str | None:
    for place, names in needed_names(feature):
        if not any(_is_present(place, name) for name in names.split("|")):
            return f"{place} has no {names.replace('|', ' or ')}"
    return None


def _failed_probe(feature: Feature) -> str | None:
    """It runs on a new thread, which has none of the program's modes, and whose graph and profiler are its own."""
    problems: list[str] = []

    def run() -> None:
        try:
            if not probe():
                problems.append(f"the probe of `{feature.name}` gave a wrong answer")
        except Exception as error:
            problems.append(f"the probe of `{feature.name}` raised {error!r}")

    try:
        from .probes import PROBES
    except Exception as error:
        raise_if_from_signal_handler(error)
        return f"the probe of `{feature.name}` raised {error!r}"
    if feature.name in PROBES:
        probe = PROBES[feature.name]
        thread = threading.Thread(target=run, name="mfu-exporter-probe")
        thread.start()
        thread.join()
    return problems[0] if problems else None


@cache
def turned_off() -> dict[str, str]:
    """Why each feature that is off is so."""
    off: dict[str, str] = {}
    for feature in FEATURES:
        inherited = next((off[name] for name in feature.builds_on if name in off), None)
        problem = inherited or _missing_name(feature) or _failed_probe(feature)
        if problem is not None:
            off[feature.name] = problem
    return off


def has(*features: str) -> bool:
    return turned_off().keys().isdisjoint(features)


def counts_every_way() -> bool:
    """If not, a model that cannot be counted is not the one to blame."""
    return has("trace", "audit", "compiled")


def warning() -> str | None:
    """The one line that says what is off."""
    off = turned_off()
    if not off:
        return None
    losses = [feature.without for feature in FEATURES if feature.name in off]
    return (
        f"torch {torch.__version__} is not fully supported, since {'; '.join(dict.fromkeys(off.values()))}. "
        f"So {'; '.join(losses if has('steps') else losses[:1])}. Training is not affected. "
        "Upgrade mfu-exporter, or see `mfu-exporter doctor`."
    )
