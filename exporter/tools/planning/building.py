"""Building a model with no weights, with its adapter if it has one."""

import itertools
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..loading import loading
from .source import COUNTED_LIVE, ModelSource

MAX_MODULES, MAX_MODULES_WITH_EXPERTS = 20_000, 200_000
# An adapter for one of these tasks was trained on its base model with another head.
_CLASS_FOR_TASK = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def _from_transformers(source: ModelSource, trust_remote_code: bool) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(source.name, trust_remote_code=trust_remote_code)
    adapter = source.adapter or {}
    if adapter and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = config.vocab_size - 1  # a classifier takes no batch without one
    if for_task := _CLASS_FOR_TASK.get(str(adapter.get("task_type"))):
        return getattr(transformers, for_task).from_config(config, trust_remote_code=trust_remote_code)
    adapted_class = (adapter.get("auto_mapping") or {}).get("base_model_class")  # saved where there is no task
    own_class = getattr(transformers, adapted_class or (config.architectures or [""])[0], None)
    if isinstance(own_class, type) and issubclass(own_class, transformers.PreTrainedModel):
        return own_class(config)
    kinds = ["Seq2SeqLM", "SpeechSeq2Seq"] if config.is_encoder_decoder else ["CausalLM", "MaskedLM"]
    for kind in kinds:
        with suppress(ValueError):
            return getattr(transformers, f"AutoModelFor{kind}").from_config(config, trust_remote_code=trust_remote_code)
    return transformers.AutoModel.from_config(config, trust_remote_code=trust_remote_code)


def _from_diffusers(config: Mapping[str, Any]) -> Any:
    import diffusers

    own_class = getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(own_class, type) and issubclass(own_class, diffusers.ModelMixin)):
        raise ValueError(f"diffusers has no model {config['_class_name']!r}")
    return own_class.from_config(dict(config))  # type: ignore[attr-defined]


def _adapted(model: Any, adapter: Mapping[str, Any]) -> Any:
    import peft

    # A saved adapter is frozen, and some ways of initialising one need the weights' values.
    settings = {**adapter, "inference_mode": False}
    if "init_lora_weights" in settings:
        settings["init_lora_weights"] = True
    config = peft.PeftConfig.from_peft_type(**settings)
    if config.is_prompt_learning:
        raise ValueError(f"a {adapter['peft_type']} adapter is not counted here; {COUNTED_LIVE}")
    return peft.get_peft_model(model, config).get_base_model()


def _at_most(limit: int) -> AbstractContextManager[object]:
    """Any field of a config may set a model's depth, so its modules are counted as they are made."""
    made = itertools.count(1)

    def count(*_: object) -> None:
        if next(made) > limit:
            raise ValueError(f"it is over the limit of {limit:,} modules")

    return register_module_module_registration_hook(count)


def build(source: ModelSource, trust_remote_code: bool) -> nn.Module:
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        limit = MAX_MODULES_WITH_EXPERTS if "experts" in str(source.config) else MAX_MODULES
        with loading(source.name, "diffusers" if source.is_diffusers else "transformers"), _at_most(limit):
            model: nn.Module = (
                _from_diffusers(source.config) if source.is_diffusers else _from_transformers(source, trust_remote_code)
            )
        if source.adapter is not None:
            with loading("the adapter", "peft"):
                model = _adapted(model, source.adapter)
    return model
