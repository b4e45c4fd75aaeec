"""Finding the batch among a model's arguments, and the loss in its result."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.records import BatchInput, Reading, SequenceLengths
from ..flops.cost import DECODER, MEDIA, TEXT
from ..torch_compat import private_api
from .sequence_lengths import as_keep_mask, lengths_of_patches, lengths_of_text

# read(convert, *tensors) gives what `convert` makes of the tensors' values, once they are on the host.
Read = Callable[..., Reading]

IGNORED_LABEL = -100
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values")
_NOT_THE_BATCH = ("label", "target", "mask", "position", "length", "weight")
_UNCLEAR_MASKS = ("attn_mask", "mask", "padding_mask", "pad_mask", "src_mask")
# Arguments that describe the batch, or say nothing of its cost.
_EXPLAINED = re.compile(r"mask|label|position|cu_seq|max_length|num_items|grid_thw|logits_to_keep|seq_idx|token_type")
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask")
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens", "cu_seqlens")
# With only these, a call is plain text and nothing else need be looked for.
_PLAIN_TEXT = frozenset(
    ("input_ids", "attention_mask", "labels", "token_type_ids", "use_cache", "return_dict", "num_items_in_batch")
)


@dataclass
class InputSpec:
    """What the model says of its inputs."""

    names: tuple[str, ...]  # of its positional parameters
    has_embedding: bool  # so integers are tokens
    has_attention: bool  # and no convolution, so a three-dimensional float input is a sequence
    encoder_decoder: bool
    may_be_sequence_first: bool  # it has no config, so the order of its dimensions is a guess
    sequence_first: bool
    split_by_context: bool = False  # this rank holds slices of each sequence, so positions say nothing of lengths


def named_arguments(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, with a dict or tuple batch opened up."""
    given = {**dict(zip((*names, *map(str, range(len(args)))), args, strict=False)), **kwargs} if args else kwargs
    if "input_ids" in given and isinstance(given["input_ids"], Tensor):
        return given
    opened: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, Mapping):
            opened.update((str(key), item) for key, item in value.items())
        elif isinstance(value, list | tuple) and len(value) <= 8 and name != "past_key_values":
            opened.update((f"{name}.{index}", item) for index, item in enumerate(value))
        else:
            opened[name] = value
    return opened


def _first(arguments: dict[str, Any], names: tuple[str, ...]) -> Tensor | None:
    for name in names:
        if isinstance(value := arguments.get(name), Tensor):
            return value
    return None


def _segments_of_square_mask(mask: Tensor) -> Tensor:
    """A token that cannot see itself is padding, and one that cannot see the one before starts a document."""
    own, before = (mask[:, 0].diagonal(offset, -2, -1) for offset in (0, -1))
    own, before = (part == 0 if mask.is_floating_point() else part != 0 for part in (own, before))
    return torch.nn.functional.pad((~before).cumsum(-1), (1, 0)).add(1) * own


def _mask(arguments: dict[str, Any], rows: int, width: int) -> tuple[Tensor | None, bool]:
    """The mask in the shape of the batch, and whether its name leaves open if it marks tokens or padding."""
    for name in ("attention_mask", *_UNCLEAR_MASKS):
        mask = arguments.get(name)
        if not isinstance(mask, Tensor):
            continue
        shape, is_standard = mask.shape, name == "attention_mask"
        if is_standard and len(shape) == 2 and shape[0] == rows and shape[1] >= width:
            return (mask if shape[1] == width else mask[:, -width:]), False  # a longer one also covers a cache
        if is_standard and len(shape) == 4 and (shape[0], shape[2], shape[3]) == (rows, width, width):
            return _segments_of_square_mask(mask.detach()), False
        # A square one is more likely the causal mask.
        if shape[-1:] == (width,) and mask.numel() == rows * width and shape != (width, width):
            return mask.reshape(rows, width), True
    padding = _first(arguments, _PADDING_MASKS)
    return (padding == 0 if padding is not None and padding.shape == (rows, width) else None), False


def _lengths_by_ambiguous_mask(rows: int, width: int, mask: Any, positions: Any, bounds: Any) -> SequenceLengths:
    return lengths_of_text(rows, width, as_keep_mask(mask), positions, bounds)


def _alike(*tensors: Tensor) -> bool:
    return tensors[0].ndim == 2 and len({(tensor.shape, tensor.device) for tensor in tensors}) == 1


def _without_filler(ids: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
    """TRL fills a packed row with one more document, of one repeated token and no label."""
    unlike_filler = (labels != IGNORED_LABEL) | (ids != ids[:, -1:])
    tail = unlike_filler.flip(1).cumsum(1).flip(1) == 0
    return (tail & (positions == 0)).cumsum(1) == 0


def _extent(tensor: Tensor, sequence_first: bool) -> tuple[int, int]:
    shape = tensor.shape[:-1] if tensor.is_floating_point() else tensor.shape
    if sequence_first and len(shape) == 2:
        return shape[1], shape[0]
    return shape[:-1].numel(), shape[-1]


def _text(tensor: Tensor, arguments: dict[str, Any], spec: InputSpec, read: Read) -> BatchInput:
    rows, width = _extent(tensor, spec.sequence_first)
    positions, bounds = _first(arguments, ("position_ids",)), _first(arguments, _BOUNDS)
    if positions is not None and positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]  # Qwen-VL puts the text positions before its three rotary ones
    (mask, ambiguous), labels = _mask(arguments, rows, width), _first(arguments, ("labels",))
    if mask is None and positions is not None and labels is not None and _alike(tensor, positions, labels):
        mask = _without_filler(tensor, positions, labels)
    if spec.split_by_context or positions is None or positions.shape not in ((rows, width), (1, width)):
        positions = None
    if spec.split_by_context or bounds is None or bounds.ndim != 1 or not len(bounds):
        bounds = None
    lengths = None
    if mask is not None or positions is not None or bounds is not None:
        convert = _lengths_by_ambiguous_mask if ambiguous else lengths_of_text
        lengths = read(partial(convert, rows, width), mask, positions, bounds)
    logits = arguments.get("logits_to_keep")
    kept = logits if type(logits) is int else logits.numel() if isinstance(logits, Tensor) and logits.ndim else 0
    return BatchInput(TEXT, rows, width, lengths, kept)


def _decoder(tensor: Tensor, arguments: dict[str, Any], spec: InputSpec, read: Read) -> BatchInput:
    rows, width = _extent(tensor, spec.sequence_first)
    mask, labels = _first(arguments, ("decoder_attention_mask",)), _first(arguments, ("labels",))
    if mask is None and (padding := _first(arguments, ("tgt_key_padding_mask",))) is not None:
        mask = padding == 0
    if mask is None and labels is not None and labels.shape == (rows, width):
        # A decoder gets no mask: its padding is the run of ignored labels at the end.
        mask = (labels != IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0
    if mask is None or mask.shape != (rows, width):
        return BatchInput(DECODER, rows, width)
    return BatchInput(DECODER, rows, width, read(partial(lengths_of_text, rows, width), mask))


def _media(tensor: Tensor, arguments: dict[str, Any], read: Read) -> BatchInput:
    grid = _first(arguments, ("image_grid_thw", "video_grid_thw"))
    if grid is not None and tensor.ndim == 2:
        return BatchInput(MEDIA, 1, len(tensor), read(lengths_of_patches, grid), is_patches=True)
    rows = len(tensor) if tensor.ndim > 1 else 1
    return BatchInput(MEDIA, rows, tensor.numel() // max(rows, 1))


def find_streams(spec: InputSpec, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """The tensor that stands for each stream."""
    found = {TEXT: _first(arguments, ("input_ids", "inputs_embeds")), MEDIA: _first(arguments, _MEDIA)}
    if found[TEXT] is None and found[MEDIA] is None:
        for name, value in arguments.items():
            if isinstance(value, Tensor) and value.ndim and not any(word in name for word in _NOT_THE_BATCH):
                if value.is_floating_point():
                    is_text = spec.has_attention and value.ndim == 3
                else:
                    is_text = spec.has_embedding and value.ndim > 1
                found[TEXT if is_text else MEDIA] = value
                break
    if spec.encoder_decoder:
        found[DECODER] = _first(arguments, ("decoder_input_ids", "decoder_inputs_embeds", "tgt", "labels"))
    return {name: tensor for name, tensor in found.items() if tensor is not None and tensor.numel()}


def read_plain_text(kwargs: dict[str, Any], read: Read) -> BatchInput | None:
    """The commonest call, token ids with at most a mask, in the fewest operations. None if it is anything else."""
    ids, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
    if type(ids) is Tensor and _PLAIN_TEXT.issuperset(kwargs) and len(shape := ids.shape) == 2:
        rows, width = shape
        if mask is None:
            return BatchInput(TEXT, rows, width)
        if type(mask) is Tensor and mask.shape == shape:
            return BatchInput(TEXT, rows, width, read(partial(lengths_of_text, rows, width), mask))
    return None


@private_api.unobserved
def read_batch(spec: InputSpec, arguments: dict[str, Any], read: Read) -> tuple[tuple[BatchInput, ...], bool]:
    """The call's inputs, and whether a gradient flows back into them."""
    inputs, needs_gradient = [], False
    for name, tensor in find_streams(spec, arguments).items():
        needs_gradient |= tensor.requires_grad
        if name == MEDIA:
            inputs.append(_media(tensor, arguments, read))
        else:
            inputs.append((_text if name == TEXT else _decoder)(tensor, arguments, spec, read))
    return tuple(inputs), needs_gradient


def other_sizes(inputs: tuple[BatchInput, ...], arguments: dict[str, Any]) -> tuple[object, ...]:
    """Whatever else about a call may change its cost: the shapes of further tensors, and whole numbers."""
    sizes: list[object] = []
    for name, value in arguments.items():
        if _EXPLAINED.search(name):
            continue
        if type(value) in (int, bool):
            sizes.append((name, value))
        elif isinstance(value, Tensor):
            shape, count = tuple(value.shape), value.numel()
            extents = [(item.rows, item.width) for item in inputs]
            if any(shape[:2] in ((rows, width), (width, rows)) or count == rows * width for rows, width in extents):
                sizes.append(name)
            elif not any(item.is_patches and shape[:1] == (item.width,) for item in inputs):
                sizes.append((name, shape[1:] if inputs and shape[:1] == (inputs[0].rows,) else shape))
    return tuple(sizes)


def has_targets(arguments: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) and re.search(r"label|target|^y$", name) for name, value in arguments.items())


def loss_in(output: Any, had_targets: bool) -> Tensor | None:
    """The one number that a model returns beside its predictions, or in place of them."""
    if isinstance(output, dict):
        loss = output.get("loss")
        return loss if type(loss) is Tensor else None
    if isinstance(output, tuple) and had_targets:
        output = next((item for item in output[:2] if type(item) is Tensor and item.ndim == 0), None)
    return output if type(output) is Tensor and output.ndim == 0 and output.requires_grad else None
