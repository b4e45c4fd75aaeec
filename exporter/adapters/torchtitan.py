"""torchtitan, which may capture its second forward in a CUDA graph before any update has shown the model."""

from typing import Any

from .interface import Adapter, Args, FoundLoss, GivesModels, GivesStep, InPhase, Kwargs, Patch, ReturnsLoss

_TRAINER = "torchtitan.trainer"
_STEP = GivesStep(lambda args, _: args[0], "step", lambda trainer: trainer.config.training.steps, counts_open_step=True)


def _loss(args: Args, kwargs: Kwargs, loss: Any) -> FoundLoss | None:
    """It has been divided by the labelled tokens of all ranks, so the mean over ranks is the job's loss."""
    trainer = args[0]
    dims = trainer.parallel_dims
    if dims.pp_enabled and not trainer.pp_has_last_stage:
        return None
    return FoundLoss(loss, dims.dp_replicate * dims.dp_shard * dims.cp)


def _restated(_: Any, given: Kwargs) -> Kwargs:
    tokens, masks = given.get("tokens"), given.get("attention_masks")
    name = "inputs_embeds" if tokens is not None and tokens.is_floating_point() else "input_ids"
    others = {key: value for key, value in given.items() if key not in ("tokens", "positions")}
    bounds = None if given.get("positions") is not None else getattr(masks, "cu_seq_q", None)
    return others | {name: tokens, "position_ids": given.get("positions"), "cu_seq_lens_q": bounds}


ADAPTER = Adapter(
    "torchtitan",
    patches=(
        Patch(_TRAINER, "Trainer.train", GivesModels(lambda trainer: trainer.model_parts)),
        Patch(_TRAINER, "Trainer.train_step", _STEP),
        Patch(_TRAINER, "Trainer.forward_backward_step", ReturnsLoss(_loss)),
        Patch("torchtitan.components.validate", "Validator.validate", InPhase("eval")),
    ),
    tested_with="0.3.0",
    restated_arguments={"torchtitan.models.common.decoder.Decoder": _restated},
)
