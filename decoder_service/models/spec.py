"""All that the transformer and the engine know about a model."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from shared.model.activations import Activation

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    """Rotary frequencies. Scaling slows the low ones down, to stretch the trained context."""

    theta: Positive
    scaling: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    factor: Positive = 1.0
    trained_positions: Count = 1
    # Those that turn fewer times than the first in the trained context are slowed by `factor`,
    # those that turn more often than the second are kept, and the ones between are blended.
    turns: tuple[Positive, Positive] = (1.0, 1.0)
    truncate: bool = True  # yarn: the blend begins and ends at whole frequencies
    gain: float = 1.0  # yarn: scales the cosines and sines
    fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0  # of each head, from its start, that turns

    def width(self, head_dim: int) -> int:
        """A proportional one pairs all numbers of a head, and its last pairs stand still."""
        return head_dim if self.scaling == "proportional" else int(head_dim * self.fraction)


class LayerShape(Struct, frozen=True):
    """The fields of `ModelSpec` in which layers may differ."""

    kv_heads: Count
    head_dim: Count
    mlp_size: Count
    keys_are_values: bool
    kv_layer: int | None


class PerLayerSpec(Struct, frozen=True):
    """Embeddings of the tokens that each layer has for itself."""

    width: Count
    vocab_size: Count
    media_token: Annotated[int, Meta(ge=0)] | None  # it is embedded as the pad token is
    pad_token: Annotated[int, Meta(ge=0)]


class DeltaSpec(Struct, frozen=True):
    """The layers that follow the gated delta rule."""

    key_heads: Count
    value_heads: Count
    key_dim: Count
    value_dim: Count
    taps: Annotated[int, Meta(ge=2, le=8)]  # of the convolution

    @property
    def group(self) -> int:
        """How many value heads read each key head."""
        return self.value_heads // self.key_heads


class MLPNames(Struct, frozen=True):
    """A gated MLP's modules. If gate and up are one, it holds the gate's outputs first."""

    gate: str
    up: str
    down: str


class ExpertSpec(Struct, frozen=True):
    count: Count
    chosen: Count  # by each token
    size: Count  # each one's `mlp_size`
    renormalize: bool  # the chosen ones' weights add up to 1
    shared: bool  # every token also takes the dense MLP
    shared_gate: bool = False  # which a sigmoid of the token weighs


class ExpertNames(Struct, frozen=True):
    """The tensors of a layer's experts. Gate and up may be one, as in `MLPNames`."""

    router: str
    gate: str
    up: str
    down: str
    transposed: bool = False  # each expert's matrix is [in, out]
    scales: str | None = None  # of each expert's routing weights

    @property
    def stacked(self) -> bool:
        """Whether a tensor holds all experts. If not, `{}` in its name stands for the id."""
        return "{}" not in self.down


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str
    media_kinds: tuple[str, ...]
    row_width: int  # of an embedding row; 0 if the model takes only text
    deep_layers: int  # after each of the first so many, the next part of that row is added
    longest_span: int  # of positions that see each other both ways; 0 if there are none
    vocab_size: Count
    max_positions: Count

    layers: Count
    mixers: tuple[str, ...]  # for each layer, a key of `mixers.KINDS`
    feed_forwards: tuple[str, ...]  # likewise, of `feed_forwards.KINDS`
    hidden_size: Count
    mlp_size: Count
    experts: ExpertSpec | None
    delta: DeltaSpec | None
    heads: Count
    kv_heads: Count
    head_dim: Count
    keys_are_values: bool = False  # one product gives both
    kv_layer: int | None = None  # an earlier layer, whose keys and values it reads and has none
    layer_shapes: tuple[LayerShape, ...] = ()  # if layers differ; see `of_layer`
    per_layer: PerLayerSpec | None = None
    activation: Activation
    embedding_scale: float
    attention_scale: float
    residual_scale: Positive  # of each sublayer's output
    logit_scale: Positive
    logit_cap: Positive | None = None  # logits = cap * tanh(logits / cap)
    layer_scales: bool = False  # each layer multiplies the hidden state by a number of its own
    windows: tuple[Count | None, ...]  # for each layer, how many positions back a token sees
    spans_need_window: bool = False  # the other layers are causal within a span too
    rope: Rope
    window_rope: Rope | None  # if layers with a window have their own
    rotary_axes: tuple[int, ...]  # each frequency's, if positions have (time, height, width)

    norm_eps: float
    norm_offset: float  # added to every norm's weight
    head_norms: bool  # each query and key is normalised
    value_norm: bool = False  # so is each value, with no weight
    output_norms: bool  # so are the outputs of attention and MLP
    attention_gate: bool  # a sigmoid of the token weighs each of attention's outputs
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    weight_prefix: str  # what the checkpoint's names for the embedding and the layers start with
    head_weight: str  # the embedding's name if the two are tied
    mlp_names: MLPNames
    expert_names: ExpertNames | None = None

    def of_layer(self, index: int) -> "ModelSpec":
        """As that layer's sublayers see it."""
        if not self.layer_shapes:
            return self
        return structs.replace(self, **structs.asdict(self.layer_shapes[index]))

    @property
    def ropes(self) -> list[tuple[Rope, int]]:
        """`rope` and any `window_rope`, each with how many numbers of a head it pairs."""
        widths = {bool(w): self.of_layer(i).head_dim for i, w in enumerate(self.windows)}
        return [
            (rope, rope.width(widths.get(slides, self.head_dim)))
            for rope, slides in ((self.rope, False), (self.window_rope, True))
            if rope is not None
        ]

    @property
    def hidden_eps(self) -> float:
        """For a norm of the hidden state, which is kept divided by `residual_scale`.

        So a sublayer's output is added as it is, and since only norms read the state, nothing but
        their epsilon and the embeddings need know.
        """
        return self.norm_eps / (self.residual_scale * self.residual_scale)
