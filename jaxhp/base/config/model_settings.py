"""The `model.` settings. `None` means that the family chooses, or `resolve.blanks`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jaxhp.base.config import rules
from jaxhp.base.config.families import FAMILIES, FamilyName
from jaxhp.base.config.fields import (
    BINDS_RUN,
    BINDS_WEIGHTS,
    MAX_CONTEXT,
    MAX_EXPERTS,
    MAX_LAYERS,
    MAX_MLP_WIDTH,
    MAX_VOCAB,
    MAX_WIDTH,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    as_number,
    section,
    setting,
)
from jaxhp.base.config.rules import ANY_MODEL, Binding, Condition


def special(name: str, help: str, binding: Binding = BINDS_WEIGHTS, most: int | None = None) -> Any:
    """Declares a setting that only the families have whose config.json holds it."""
    having = [family.name for family in FAMILIES.values() if name in family.settings]
    lacks = Condition("model.family", lambda family: family not in having, "model.family is {}")
    return setting(None, f"{', '.join(having)}: {help}", binding, most, older=None, idle=lacks)


class RopeScalingSettings(Section):
    kind: Literal["linear", "llama3", "yarn"] | None = setting(
        None, "slows all rotary frequencies, or only the low ones [none]", BINDS_RUN, older=None, idle=rules.IS_GPT2
    )
    factor: Positive = setting(8.0, "divides those frequencies", BINDS_RUN, older=8.0, idle=rules.UNSCALED_ROPE)
    original_context: Count = setting(
        8192, "llama3, yarn: the context that the model had before", BINDS_RUN, older=8192, idle=rules.EVEN_ROPE
    )
    low_freq_factor: Positive = setting(
        1.0, "llama3: a channel with fewer turns in that context is slowed in full",
        BINDS_RUN, older=1.0, idle=rules.NOT_LLAMA3_ROPE,
    )  # fmt: skip
    high_freq_factor: Positive = setting(
        4.0, "llama3: one with more turns is left alone", BINDS_RUN, older=4.0, idle=rules.NOT_LLAMA3_ROPE
    )
    beta_slow: Positive = setting(1.0, "yarn: as low-freq-factor", BINDS_RUN, older=1.0, idle=rules.NOT_YARN)
    beta_fast: Positive = setting(32.0, "yarn: as high-freq-factor", BINDS_RUN, older=32.0, idle=rules.NOT_YARN)
    truncate: bool = setting(
        True, "yarn: round those two bounds to whole channels", BINDS_RUN, older=True, idle=rules.NOT_YARN
    )
    attention_factor: Positive | None = setting(
        None, "yarn: multiplies the turned channels [1 + ln(factor) / 10]", BINDS_RUN, older=None, idle=rules.NOT_YARN
    )
    query_growth: NonNegative | None = setting(
        None, "yarn: after n original contexts, queries grow by this times ln(1 + n) [0]",
        BINDS_RUN, older=None, idle=rules.NOT_YARN,
    )  # fmt: skip


class ModelSettings(Section):
    family: FamilyName = setting("gpt2", "the kind of block", BINDS_WEIGHTS)
    layers: Count = setting(4, "transformer blocks", BINDS_WEIGHTS, most=MAX_LAYERS)
    width: Count = setting(128, "width of the residual stream", BINDS_WEIGHTS, most=MAX_WIDTH)
    heads: Count = setting(4, "attention heads", BINDS_WEIGHTS)
    kv_heads: Count | None = setting(None, "key and value heads [heads]", BINDS_WEIGHTS, idle=rules.IS_GPT2)
    head_width: Count | None = setting(
        None, "channels in a head [width / heads]", BINDS_WEIGHTS, most=MAX_WIDTH, older=None
    )
    score_width: Positive | None = setting(
        None, "attention's scores are divided by the root of this [head-width]", BINDS_WEIGHTS, older=None
    )
    qk_norm: bool | None = setting(
        None, "an RMSNorm on each head's queries and keys [the family's]", BINDS_WEIGHTS, older=None
    )
    sliding_window: Count | None = setting(
        None, "the latest tokens that a token attends to, itself included [all]",
        BINDS_WEIGHTS, older=None,
    )  # fmt: skip
    window_pattern: Annotated[str, Field(pattern="^[SF]+$")] | None = setting(
        None, "a letter a layer, repeated: S has the sliding window, F full attention [the family's, or S]",
        BINDS_WEIGHTS, older=None, idle=rules.NO_WINDOW,
    )  # fmt: skip
    activation: Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu"] | None = setting(
        None, "of the MLP [the family's]", BINDS_WEIGHTS, older=None, replaced_by=(*ANY_MODEL, "mlp")
    )
    mlp_width: Count | None = setting(
        None, "hidden width of the MLP [4 x width; gated: about 8/3 x width]",
        BINDS_WEIGHTS, most=MAX_MLP_WIDTH, replaced_by=(*ANY_MODEL, "mlp"),
    )  # fmt: skip
    context: Count = setting(64, "tokens in a training window", BINDS_RUN, most=MAX_CONTEXT, replaced_by=("model",))
    max_context: Count | None = setting(
        None, "the longest window that the model can take [context]", BINDS_RUN, shapes_weights=rules.IS_GPT2
    )
    dropout: Fraction = setting(0.0, "dropout on embeddings, attention and residuals", BINDS_RUN, anew=rules.on_init)
    attention_dropout: Fraction | None = setting(
        None, "on attention alone; 0 keeps the fused kernels [dropout]",
        BINDS_RUN, older=None, anew=rules.on_init, replaced_by=(*ANY_MODEL, "attention"),
    )  # fmt: skip
    vocab: Count | None = setting(
        None,
        "vocabulary size: the tokenizer's, or more [the tokenizer's]",
        BINDS_WEIGHTS,
        most=MAX_VOCAB,
        replaced_by=("model",),
    )
    norm_eps: Positive = setting(1e-5, "added to the variance in norms", BINDS_WEIGHTS)
    rope_theta: Positive = setting(10000.0, "base of the rotary positions", BINDS_RUN, idle=rules.IS_GPT2)
    window_rope_theta: Positive | None = setting(
        None, "another base, with no scaling, for the layers that have the sliding window [none]",
        BINDS_RUN, older=None, idle=rules.NO_WINDOW,
    )  # fmt: skip
    rope_pattern: Annotated[str, Field(pattern="^[RN]+$")] | None = setting(
        None, "a letter a layer, repeated: R has rotary positions, N none [R; smollm3: RRRN]",
        BINDS_WEIGHTS, older=None, idle=rules.IS_GPT2,
    )  # fmt: skip
    rope_scaling: RopeScalingSettings = section(RopeScalingSettings, replaced_by=ANY_MODEL)
    padding_token: Natural | None = setting(
        None, "a token whose embedding gets no gradient as an input [none]", BINDS_RUN, older=None
    )
    tie_embeddings: bool = setting(True, "use the token embedding as the output layer", BINDS_WEIGHTS)
    experts: Natural = setting(
        0, "experts in each MLP; 0 for a dense model", BINDS_WEIGHTS, most=MAX_EXPERTS, replaced_by=(*ANY_MODEL, "mlp")
    )
    experts_per_token: Count = setting(
        2, "experts that each token is sent to", BINDS_WEIGHTS, idle=rules.NO_EXPERTS, replaced_by=(*ANY_MODEL, "mlp")
    )
    normalize_gates: bool | None = setting(
        None, "scale a token's chosen experts' weights to sum to 1 [if it has several]",
        BINDS_WEIGHTS, older=None, idle=rules.NO_EXPERTS,
    )  # fmt: skip
    capacity_factor: NonNegative = setting(
        0.0, "an expert's room, over its even share of a sequence; 0 drops no token",
        BINDS_RUN, anew=rules.on_init, idle=rules.NO_EXPERTS,
    )  # fmt: skip
    z_loss: NonNegative = setting(
        0.0,
        "weight of the square of the logits' log-sum-exp in the loss",
        BINDS_RUN,
        older=0.0,
        anew=rules.on_init,
        idle=rules.NOT_NEXT_TOKEN,
        replaced_by=("model", "loss", "token loss"),
    )
    balance_weight: NonNegative = setting(
        0.01, "weight of each layer's load-balancing loss; under grpo 0",
        BINDS_RUN, idle=rules.NO_EXPERTS, anew=rules.after_grpo("model.balance_weight", 0),
    )  # fmt: skip

    rope_share: Annotated[float, Field(gt=0, le=1), BeforeValidator(as_number)] | None = special(
        "rope_share", "the share of a head's channels that turn, in layers with no window [0.25]"
    )
    delta_pattern: Annotated[str, Field(pattern="^[DA]+$")] | None = special(
        "delta_pattern", "a letter a layer, repeated: D is Gated DeltaNet, A attention [DDDA]"
    )
    delta_heads: Count | None = special("delta_heads", "a delta layer's value heads [heads]", most=MAX_WIDTH)
    delta_key_heads: Count | None = special("delta_key_heads", "its query and key heads [delta-heads]")
    delta_key_width: Count | None = special("delta_key_width", "channels in a key [head-width]", most=MAX_WIDTH)
    delta_taps: Count | None = special("delta_taps", "positions in its convolution [4]", most=64)
    value_width: Count | None = special(
        "value_width", "channels in a delta or latent layer's value [head-width]", most=MAX_WIDTH
    )
    latent_width: Count | None = special(
        "latent_width", "of what keys and values come from [width / 4]", most=MAX_WIDTH
    )
    latent_query_width: Natural | None = special(
        "latent_query_width", "the same for queries; 0 is the stream itself [0]", most=MAX_WIDTH
    )
    rope_width: Count | None = special("rope_width", "a head's last channels, which turn [half of them]")
    full_head_width: Count | None = special("full_head_width", "in layers with no window [head-width]", most=MAX_WIDTH)
    full_kv_heads: Count | None = special("full_kv_heads", "likewise [kv-heads]")
    keys_as_values: bool | None = special("keys_as_values", "those layers have one projection for both [off]")
    shared_kv_layers: Natural | None = special("shared_kv_layers", "the last layers, which reuse keys and values [0]")
    double_mlp: bool | None = special("double_mlp", "their MLPs are twice as wide [off]")
    layer_input_width: Natural | None = special(
        "layer_input_width", "of each layer's own embedding of the token [0]", most=MAX_WIDTH
    )
    expert_width: Count | None = special("expert_width", "hidden width of an expert [mlp-width]", most=MAX_MLP_WIDTH)
    shared_width: Count | None = special(
        "shared_width", "that of the expert that takes every token [an expert's]", most=MAX_MLP_WIDTH
    )
    dense_layers: Natural | None = special("dense_layers", "the first layers, which have no experts [0]")
    expert_groups: Count | None = special("expert_groups", "groups of experts [1]")
    groups_per_token: Count | None = special("groups_per_token", "those that a token's experts are chosen from [all]")
    gate_scale: Positive | None = special("gate_scale", "multiplies the chosen experts' weights [1]")
    embedding_scale: Positive | None = special("embedding_scale", "multiplies the embedding [1]")
    residual_scale: Positive | None = special("residual_scale", "multiplies each branch [1]")
    logit_divisor: Positive | None = special("logit_divisor", "divides the logits [1]")
    logit_cap: Positive | None = special("logit_cap", "a soft limit on the logits [none]")
