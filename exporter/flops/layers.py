"""The blocks that families are made of. Each sizes itself from a config, for one layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .config import ConfigView
from .cost import CAUSAL, Pattern


@dataclass(frozen=True)
class AttentionShape:
    """An attention layer's multiply-adds for one query-key pair, over all heads."""

    qk: int
    v: int
    pattern: Pattern = CAUSAL


@dataclass(frozen=True)
class SizedBlock:
    """A sized block."""

    group: str
    weights: int = 0  # in matrix products, for one token
    vectors: int = 0  # parameters that a token uses in no product: biases, norms, lookups
    idle: int = 0  # parameters of the experts that a token is not sent to
    recurrence: int = 0  # multiply-adds of one token with a recurrent state
    pairs: AttentionShape | None = None
    forward_only: bool = False  # no gradient flows through it

    @property
    def parameters(self) -> int:
        return self.weights + self.vectors + self.idle


BlockSizer = Callable[[ConfigView, int], list[SizedBlock]]
LayerTest = Callable[[ConfigView, int], bool]
Flag = str | bool  # the config field that decides, or the answer


def state_space_macs(state_size: int) -> int:
    """A token writes an outer product into the state and reads the state once."""
    return 2 * state_size


def delta_rule_macs(state_size: int) -> int:
    """The delta rule also reads what the state holds for the key, before it writes."""
    return 3 * state_size


def never(fields: ConfigView, layer: int) -> bool:
    return False


def always(fields: ConfigView, layer: int) -> bool:
    return True


@dataclass(frozen=True)
class Attention:
    """An attention block, and the config fields that give its options."""

    bias: Flag = "attention_bias"
    out_bias: Flag | None = None  # None: as `bias`
    head_norm: Flag = False  # queries and keys are normalised head by head
    wide_norm: bool = False  # ... or over all heads
    gated: bool = False
    sinks: bool = False
    causal: Flag = True
    sliding: LayerTest = never  # which layers have a window, when the config lists no layer_types
    chunked: LayerTest = never  # ... and which attend within chunks

    def __call__(self, fields: ConfigView, layer: int) -> list[SizedBlock]:
        hidden, heads = fields.hidden, fields.size("num_attention_heads")
        if fields.get("head_dim") is None and hidden < heads:
            raise ValueError("config field num_attention_heads is larger than hidden_size")
        head_dim = fields.size("head_dim", hidden // heads)
        queries, keys = heads * head_dim, fields.size("num_key_value_heads", heads) * head_dim
        projected = queries * (1 + self.gated) + 2 * keys
        vectors = (
            projected * fields.flag(self.bias)
            + hidden * fields.flag(self.bias if self.out_bias is None else self.out_bias)
            + 2 * head_dim * fields.flag(self.head_norm)
            + (queries + keys) * self.wide_norm
            + heads * self.sinks
        )
        listed = fields.layer_type(layer)
        sliding = listed == "sliding_attention" if listed else self.sliding(fields, layer)
        window = (fields.size("sliding_window", 0, minimum=0) or None) if sliding else None
        causal = fields.flag(self.causal) and not fields.flag("use_bidirectional_attention")
        chunked = listed == "chunked_attention" if listed else self.chunked(fields, layer)
        chunk = (fields.size("attention_chunk_size", 0, minimum=0) or None) if chunked else None
        pairs = AttentionShape(queries, queries, Pattern(causal, window, chunk))
        return [SizedBlock("attention", hidden * (projected + queries), vectors, pairs=pairs)]


def latent_attention(fields: ConfigView, layer: int) -> list[SizedBlock]:
    hidden, heads = fields.hidden, fields.size("num_attention_heads")
    plain, rotary = fields.size("qk_nope_head_dim"), fields.size("qk_rope_head_dim", minimum=0)
    q_rank, kv_rank = fields.size("q_lora_rank", 0), fields.size("kv_lora_rank")
    queries, values = heads * (plain + rotary), heads * fields.size("v_head_dim")
    weights = (
        (q_rank * (hidden + queries) if q_rank else hidden * queries)
        + hidden * (kv_rank + rotary)
        + kv_rank * (heads * plain + values)
        + values * hidden
    )
    vectors = q_rank + kv_rank + (q_rank + kv_rank + rotary + hidden) * fields.flag("attention_bias")
    return [SizedBlock("attention", weights, vectors, pairs=AttentionShape(queries, values))]


def sparse_attention(fields: ConfigView, layer: int) -> list[SizedBlock]:
    """Latent attention to each query's top keys, which costs what a window of that many would."""
    (block,) = latent_attention(fields, layer)
    return [
        replace(block, pairs=block.pairs and replace(block.pairs, pattern=Pattern(True, fields.size("index_topk"))))
    ]


def indexer(fields: ConfigView, layer: int) -> list[SizedBlock]:
    """It picks the keys for sparse attention: it scores every causal pair in each head, and sums over the heads."""
    heads, width = fields.size("index_n_heads"), fields.size("index_head_dim")
    weights = fields.size("q_lora_rank") * heads * width + fields.hidden * (width + heads)
    return [SizedBlock("indexer", weights, 2 * width, pairs=AttentionShape(heads * width, heads), forward_only=True)]


def nothing(fields: ConfigView, layer: int) -> list[SizedBlock]:
    return []


@dataclass(frozen=True)
class Mlp:
    """A feed-forward block."""

    gated: bool = True
    bias: Flag = False
    width: str = "intermediate_size"
    ratio: int | None = None  # the width over hidden_size, where the config may leave the width out
    times: str | None = None  # a field that multiplies the width
    scalars: int = 0
    group: str = "mlp"

    def __call__(self, fields: ConfigView, layer: int) -> list[SizedBlock]:
        hidden = fields.hidden
        width = fields.size(self.width, self.ratio * hidden if self.ratio else None, minimum=self.group == "mlp")
        if self.times:
            width *= fields.size(self.times, 0, minimum=0)
        biases = ((1 + self.gated) * width + hidden) * fields.flag(self.bias)
        return [SizedBlock(self.group, (2 + self.gated) * hidden * width, biases + self.scalars)]


@dataclass(frozen=True)
class Experts:
    """A mixture of feed-forward experts."""

    expert: Mlp
    shared: Mlp | None = None
    shared_gate: bool = False
    router_bias: bool = False

    def __call__(self, fields: ConfigView, layer: int) -> list[SizedBlock]:
        count, chosen = fields.size("num_experts"), fields.size("num_experts_per_tok")
        if chosen > count:
            raise ValueError(f"config field num_experts_per_tok is {chosen}, but there are only {count} experts")
        (one,) = self.expert(fields, layer)
        return [
            SizedBlock("router", fields.hidden * (count + self.shared_gate), count * self.router_bias),
            SizedBlock("experts", chosen * one.weights, chosen * one.vectors, idle=(count - chosen) * one.parameters),
            *(self.shared(fields, layer) if self.shared else ()),
        ]


def gated_delta_net(fields: ConfigView, layer: int) -> list[SizedBlock]:
    heads, key_dim = fields.size("linear_num_value_heads"), fields.size("linear_key_head_dim")
    value_dim = fields.size("linear_value_head_dim")
    values = heads * value_dim
    convolved = 2 * fields.size("linear_num_key_heads") * key_dim + values
    weights = fields.hidden * (convolved + 2 * values + 2 * heads) + convolved * fields.size(
        "linear_conv_kernel_dim", 4
    )
    return [SizedBlock("recurrent", weights, 2 * heads + value_dim, recurrence=delta_rule_macs(values * key_dim))]


@dataclass(frozen=True)
class Mamba2:
    """A Mamba 2 state-space block."""

    heads: str = "num_heads"
    head_dim: str = "head_dim"

    def __call__(self, fields: ConfigView, layer: int) -> list[SizedBlock]:
        hidden, heads, state = fields.hidden, fields.size(self.heads), fields.size("state_size")
        inner = heads * fields.size(self.head_dim)
        convolved = inner + 2 * fields.size("n_groups") * state
        projected = inner + convolved + heads
        weights = hidden * (projected + inner) + convolved * fields.size("conv_kernel", 4)
        biases = convolved * fields.flag("use_conv_bias") + (projected + hidden) * fields.flag("use_bias")
        return [
            SizedBlock("recurrent", weights, 3 * heads + inner + biases, recurrence=state_space_macs(inner * state))
        ]


@dataclass(frozen=True)
class PerLayerChoice:
    """One of two blocks, chosen for each layer by a rule."""

    rule: LayerTest
    then: BlockSizer
    otherwise: BlockSizer

    def __call__(self, fields: ConfigView, layer: int) -> list[SizedBlock]:
        return (self.then if self.rule(fields, layer) else self.otherwise)(fields, layer)
