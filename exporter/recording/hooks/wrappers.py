"""The functions that stand in for a library's own, one kind for each role that an adapter can give a patch.

Each is a frame that dynamo skips, and steps aside when dynamo inlines it, so the user's graphs stay as they were.
"""

import functools
import sys
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any

from ...adapters.interface import (
    BeginsPhase,
    GivesLoss,
    GivesLossFactor,
    GivesModels,
    GivesStep,
    HandsOffWork,
    InPhase,
    Patch,
    ReturnsLoss,
    Role,
    RunsForward,
    Updates,
)
from ...torch_compat.patcher import Wrap
from ...torch_compat.private_api import dynamo_is_tracing, dynamo_skip_frame, is_compiling
from .. import active
from ..recorder import Recorder
from . import wait_wrappers

Function = Callable[..., Any]


def _backward(original: Function) -> Function:
    @dynamo_skip_frame
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (recorder := active.recorder) is None or dynamo_is_tracing():
            return original(*args, **kwargs)
        roots, gradients, keeps_graph, makes_graph = args[:4] if len(args) > 3 else (None, None, False, False)
        previous = recorder.enter_backward(roots, makes_graph)
        is_audited = False
        try:
            if previous is not None and kwargs.get("accumulate_grad"):
                recorder.checks.on_backward(roots)
                if recorder.losses.detail.on or recorder.captured.capture is not None:
                    recorder.losses.on_backward(roots, gradients, sys._getframe(1))
            if recorder.auditor.thread.awaiting:
                is_audited = recorder.wants_audited_backward()
            if is_audited:
                recorder.begin_audited_backward(makes_graph)
            result = original(*args, **kwargs)
            if is_audited:
                recorder.end_audited_backward(keeps_graph, True)
        except BaseException:
            if is_audited:
                recorder.end_audited_backward(keeps_graph, False)
            raise
        finally:
            if previous is not None:
                recorder.leave_backward(previous)
        return result

    return run_backward


def _fetch(original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def fetch(*args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else active.recorder
        if recorder is None or (began := recorder.enter_fetch()) is None:
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            recorder.leave_fetch(began, args[0])

    return fetch


def _in_phase(role: InPhase, original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def in_phase(*args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else active.recorder
        if recorder is None or (token := recorder.enter_phase(role, args)) is None:
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            recorder.leave_phase(token)

    return in_phase


def _begins_phase(role: BeginsPhase, original: Function) -> Function:
    @dynamo_skip_frame
    def begins_phase(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and active.recorder is not None:
            active.recorder.begin_lasting_phase(role.phase)
        return original(*args, **kwargs)

    async def begins_phase_when_awaited(*args: Any, **kwargs: Any) -> Any:
        return await begins_phase(*args, **kwargs)

    # Callers such as Ray ask a function which kind it is.
    return functools.wraps(original)(begins_phase_when_awaited if iscoroutinefunction(original) else begins_phase)


def _gives_models(role: GivesModels, original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def gives_models(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and active.recorder is not None:
            active.recorder.on_trainer_models(role, trainer)
        return original(trainer, *args, **kwargs)

    return gives_models


def _gives_step(role: GivesStep, original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def gives_step(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and active.recorder is not None:
            active.recorder.trainings.note_trainer(role, args, kwargs)
        return original(*args, **kwargs)

    return gives_step


def _hands_off_work(role: HandsOffWork, original: Function) -> Function:
    @functools.wraps(original)
    def hands_off_work(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if active.recorder is not None:
            active.recorder.on_work_handed_off(role)
        return result

    return hands_off_work


def _gives_loss(role: GivesLoss, original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def gives_loss(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and active.recorder is not None:
            active.recorder.losses.on_trainer_loss(role.find, args, kwargs)
        return original(*args, **kwargs)

    return gives_loss


def _gives_loss_factor(role: GivesLossFactor, original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def gives_loss_factor(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and active.recorder is not None:
            active.recorder.losses.on_factor(role, args, kwargs)
        return original(*args, **kwargs)

    return gives_loss_factor


def _returns_loss(role: ReturnsLoss, original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def returns_loss(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_compiling() and active.recorder is not None:
            active.recorder.losses.on_trainer_loss(role.find, args, kwargs, result)
        return result

    return returns_loss


def _updates(role: Updates, original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def updates(updater: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else active.recorder
        if recorder is None or recorder.updates.in_whole:
            return original(updater, *args, **kwargs)
        result = None
        returned = False
        try:
            recorder.updates.enter_whole()
            result = original(updater, *args, **kwargs)
            returned = True
            return result
        finally:
            recorder.updates.leave_whole(role, updater, result, returned)

    return updates


def _announcing(announce: Callable[[Recorder, Any], None]) -> Wrap:
    """`announce` is first given the recorder, and the object whose method is called."""
    dynamo_skip_frame(announce)

    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        @dynamo_skip_frame
        def announced(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and active.recorder is not None:
                announce(active.recorder, owner)
            return original(owner, *args, **kwargs)

        return announced

    return wrap


def _replays(original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def replay(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else active.recorder
        if recorder is None or (previous := recorder.graphs.enter_replay(graph)) is None:
            return original(graph, *args, **kwargs)
        returned = False
        try:
            result = original(graph, *args, **kwargs)
            returned = True
            return result
        finally:
            recorder.graphs.leave_replay(graph, previous, returned)

    return replay


def _runs_forward(role: RunsForward, original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def runs_forward(*args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else active.recorder
        if recorder is None or (token := recorder.forward_run_by(role, args, kwargs)) is None:
            return original(*args, **kwargs)
        try:
            recorder.enter_forward(token, is_own_call=False)
            result = original(*args, **kwargs)
            recorder.leave_forward(token, None, True)
        except BaseException:
            recorder.leave_forward(token, None, False)
            raise
        return result

    return runs_forward


def _limits_recompiles(original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def limits_recompiles(*args: Any, **kwargs: Any) -> Any:
        answer = original(*args, **kwargs)
        if active.recorder is not None:
            active.recorder.setup.on_recompile_check(answer, sys._getframe(1))
        return answer

    return limits_recompiles


def _on_scaler_update(recorder: Recorder, scaler: Any) -> None:
    recorder.losses.on_scaler_update(scaler)
    recorder.updates.on_scaler_update(scaler)


_BY_ROLE: dict[Role, Wrap] = {
    Role.BACKWARD: _backward,
    Role.FETCH: _fetch,
    Role.BEGINS_CAPTURE: _announcing(lambda recorder, graph: recorder.graphs.begin_capture(graph)),
    Role.ENDS_CAPTURE: _announcing(lambda recorder, graph: recorder.graphs.end_capture()),
    Role.REPLAYS: _replays,
    Role.LIMITS_RECOMPILES: _limits_recompiles,
    Role.RESETS_GRAPH: _announcing(lambda recorder, graph: recorder.graphs.forget(graph)),
    Role.BEGINS_TRAINING: _announcing(lambda recorder, trainer: recorder.trainings.begin()),
    Role.DISCARDS_LOSSES: _announcing(_on_scaler_update),
    Role.SCALES_LOSS: _announcing(lambda recorder, scaler: recorder.losses.on_scaling(scaler)),
    **wait_wrappers.BY_ROLE,
}


_BY_KIND: dict[type, Callable[[Any, Function], Function]] = {
    InPhase: _in_phase,
    BeginsPhase: _begins_phase,
    GivesModels: _gives_models,
    GivesStep: _gives_step,
    GivesLoss: _gives_loss,
    GivesLossFactor: _gives_loss_factor,
    ReturnsLoss: _returns_loss,
    Updates: _updates,
    RunsForward: _runs_forward,
    HandsOffWork: _hands_off_work,
}


def wrap_for(patch: Patch) -> Wrap:
    role = patch.role
    return _BY_ROLE[role] if isinstance(role, Role) else functools.partial(_BY_KIND[type(role)], role)
