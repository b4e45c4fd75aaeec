"""The arguments of a forward, as shapes, worked out from its parameters' names and the model's config."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...flops.cost import DECODER, MEDIA, TEXT
from .sizes import DEFAULT_SEQ_LENGTH, Sizes
from .source import COUNTED_LIVE

ROWS = 2
MAX_TRACED_LENGTH = 509  # of text alone, whose cost scales from there; a prime is unlike any of the model's own sizes
DEFAULT_IMAGE_SIDE, DEFAULT_LATENT_SIDE, DEFAULT_AUDIO_SECONDS = 224, 64, 10.0
SAMPLES_A_SECOND, WHISPER_FRAMES_A_SECOND = 16_000, 100
CLIP_TEXT_LENGTH = 77  # of the prompts that U-Nets are given


@dataclass(frozen=True)
class Example:
    """One call, of `ROWS` samples."""

    arguments: dict[str, Any]
    streams: dict[str, str]  # the argument that holds each
    lengths: dict[str, int] = field(default_factory=dict)  # of a real sample, for each stream that is text


def _values(*shape: int) -> torch.Tensor:
    return torch.zeros((ROWS, *shape), device="meta")


def _ids(*shape: int) -> torch.Tensor:
    return torch.zeros((ROWS, *shape), dtype=torch.long, device="meta")


def _first(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def takes_text_alone(model: Any) -> bool:
    """So does a language model that can also take images. A dual encoder such as CLIP needs both."""
    is_dual = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
    return getattr(model, "main_input_name", None) == "input_ids" and not is_dual


def _of_text(model: Any, sizes: Sizes) -> Example:
    """An encoder-decoder gets the length on both sides."""
    length, streams = sizes.take("seq_length", DEFAULT_SEQ_LENGTH), {TEXT: "input_ids"}
    if getattr(model.config, "is_encoder_decoder", False):
        streams[DECODER] = "decoder_input_ids"
    arguments = {name: _ids(min(length, MAX_TRACED_LENGTH)) for name in streams.values()}
    return Example(arguments, streams, dict.fromkeys(streams, length))


def _media(name: str, config: Any, sizes: Sizes) -> torch.Tensor:
    if name == "input_values":
        return _values(round(SAMPLES_A_SECOND * sizes.take("audio_seconds", DEFAULT_AUDIO_SECONDS)))
    if name == "input_features" and _first(config, "num_mel_bins") and _first(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        if sizes.take("audio_seconds", whole := frames / WHISPER_FRAMES_A_SECOND) > whole:
            raise ValueError(f"--audio-seconds is over {whole:g}, the length to which this model pads every clip")
        return _values(config.num_mel_bins, frames)
    if name == "pixel_values":
        frames = [sizes.take("frames", config.num_frames)] if _first(config, "num_frames") else []
        own = _first(config, "image_size") or (_first(config, "pretrained_cfg") or {}).get("input_size")  # or timm's
        sides = sizes.take_area("image_size", own or DEFAULT_IMAGE_SIDE)
        return _values(*frames, _first(config, "num_channels") or 3, *sides)
    raise ValueError(f"the shape of this model's {name} is not known; {COUNTED_LIVE}")


def _of_transformers(model: Any, sizes: Sizes) -> Example:
    parameters, config = inspect.signature(model.forward).parameters, model.config
    name = "pixel_values" if model.main_input_name == "input_ids" else model.main_input_name
    arguments: dict[str, Any] = {name: _media(name, _first(config, "vision_config", "encoder") or config, sizes)}
    streams, lengths = {MEDIA: name}, {}
    if name == "pixel_values" and "interpolate_pos_encoding" in parameters:
        arguments["interpolate_pos_encoding"] = True
    for stream, text in ((DECODER, "decoder_input_ids"), (TEXT, "input_ids")):
        if text in parameters:
            own = _first(config, "text_config", "decoder") or config
            longest = _first(own, "max_target_positions", "max_position_embeddings")
            lengths[stream] = length = sizes.take("seq_length", min(DEFAULT_SEQ_LENGTH, longest or DEFAULT_SEQ_LENGTH))
            if length > (longest or length):
                raise ValueError(f"--seq-length is over {longest}, this model's longest text")
            arguments[text], streams[stream] = _ids(length), text
    return Example(arguments, streams, lengths)


def _conditions(model: Any, parameters: Any, sizes: Sizes) -> dict[str, Any]:
    """What a denoiser is given beside the latent: the time, the encoded prompt and the like."""
    config = model.config
    found: dict[str, Any] = {"timestep": _ids()}
    width = _first(
        config, "encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_dim", "text_embed_dim"
    ) or _first(config, "cross_attention_dim")
    if width and "encoder_hidden_states" in parameters:
        usual = CLIP_TEXT_LENGTH if "sample" in parameters else DEFAULT_SEQ_LENGTH
        length = sizes.take("seq_length", _first(config, "max_text_seq_length") or usual)
        found |= {"encoder_hidden_states": _values(length, width), "txt_ids": _positions(config, length)}
        if parameters.get("encoder_attention_mask") and parameters["encoder_attention_mask"].default is not None:
            found["encoder_attention_mask"] = _values(length)
    if pooled := _first(config, "pooled_projection_dim"):
        found["pooled_projections"] = _values(pooled)
    if _first(config, "guidance_embeds"):
        found["guidance"] = _values()
    if _first(config, "num_class_embeds", "num_embeds_ada_norm"):
        found["class_labels"] = _ids()
    found["added_cond_kwargs"] = {"resolution": _values(2), "aspect_ratio": _values(1)}
    if _first(config, "addition_embed_type") == "text_time":  # six numbers describe the crop
        rest = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        found["added_cond_kwargs"] = {"time_ids": _values(6), "text_embeds": _values(rest)}
    return found


def _positions(config: Any, count: int) -> torch.Tensor:
    return torch.zeros((count, len(_first(config, "axes_dims_rope") or ())), device="meta")


def _of_diffusers(model: Any, sizes: Sizes) -> Iterator[Example]:
    parameters, config = inspect.signature(model.forward).parameters, model.config
    name, channels = next(iter(parameters)), _first(config, "in_channels")
    if not channels or "timestep" not in parameters:
        raise ValueError(f"{type(model).__name__} is no denoiser whose input is known; {COUNTED_LIVE}")
    own = _first(config, "sample_size") or [
        _first(config, f"sample_{side}") or DEFAULT_LATENT_SIDE for side in ("height", "width")
    ]
    (height, width), arguments = sizes.take_area("latent_size", own), _conditions(model, parameters, sizes)
    shapes: list[tuple[int, ...]]
    if "img_ids" in parameters or "img_shapes" in parameters:  # the pipeline packs each 2x2 patch into a token
        shapes = [((count := (height // 2) * (width // 2)), channels)]
        arguments |= {"img_ids": _positions(config, count), "img_shapes": [[(1, height // 2, width // 2)]] * ROWS}
    elif "3D" in type(model).__name__:
        shown = _first(config, "sample_frames") or 1
        frames = sizes.take("frames", 1 + (shown - 1) // (_first(config, "temporal_compression_ratio") or 1))
        arguments |= {"num_frames": frames, "height": height, "width": width}
        shapes = [(channels, frames, height, width), (frames, channels, height, width)]
        shapes.append((frames * height * width, channels))
    else:
        shapes = [(channels, height, width)]
    arguments = {key: value for key, value in arguments.items() if key in parameters}
    return (Example({name: _values(*shape), **arguments}, {MEDIA: name}) for shape in shapes)


def examples(model: Any, sizes: Sizes, is_diffusers: bool) -> list[Example]:
    """Several where the order of the input's dimensions is not known. The model then accepts only one."""
    if is_diffusers:
        return list(_of_diffusers(model, sizes))
    return [(_of_text if takes_text_alone(model) else _of_transformers)(model, sizes)]
