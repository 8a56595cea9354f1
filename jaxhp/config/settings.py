"""Every setting, with its type, default and help. `None` means that `recipe.resolve` chooses."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and (power := re.fullmatch(r"2(?:\^|\*\*)(-?\d{1,3})", value)):
        return 2 ** int(power[1])
    return value


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _mesh_text(value: Any) -> Any:
    return ",".join(f"{axis}={size}" for axis, size in value.items()) if isinstance(value, dict) else value


Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_number)]
Natural = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, lt=2.0**127), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, lt=2.0**127), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]


def setting(default: Any, help: str) -> Any:
    return Field(default=default, description=help)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


class ModelSettings(Section):
    family: Literal["gpt2", "llama"] = setting("gpt2", "the kind of block")
    layers: Count = setting(4, "transformer blocks")
    width: Count = setting(128, "width of the residual stream")
    heads: Count = setting(4, "attention heads")
    kv_heads: Count | None = setting(None, "llama: key and value heads [heads]")
    mlp_width: Count | None = setting(None, "hidden width of the MLP [4 x width; llama: about 8/3 x width]")
    context: Count = setting(64, "tokens in a training window")
    max_context: Count | None = setting(None, "the longest window that the model can take [context]")
    dropout: Fraction = setting(0.0, "dropout on embeddings, attention and residuals")
    attention_dropout: Fraction | None = setting(None, "on attention alone; 0 keeps the fused kernels [dropout]")
    vocab: Count | None = setting(None, "vocabulary size: the tokenizer's, or more [the tokenizer's]")
    norm_eps: Positive = setting(1e-5, "added to the variance in norms")
    rope_theta: Positive = setting(10000.0, "llama: base of the rotary positions")
    tie_embeddings: bool = setting(True, "use the token embedding as the output layer")
    experts: Natural = setting(0, "experts in each MLP; 0 for a dense model")
    experts_per_token: Count = setting(2, "experts that each token is sent to")
    capacity_factor: Positive = setting(1.25, "an expert's room, over its even share of a sequence")
    balance_weight: NonNegative = setting(0.01, "weight of each layer's load-balancing loss")


class BatchSettings(Section):
    size: Count = setting(32, "sequences in a step, over all replicas")
    local: Count | None = setting(None, "sequences in a step on one replica [size / replicas]")
    micro: Count | None = setting(None, "sequences in a microbatch [chosen]")
    accumulation: Count | None = setting(None, "microbatches in a step [chosen]")


class DataSettings(Section):
    train: Texts = setting([], "text, JSON Lines or token files, folders or globs [the built-in corpus]")
    weights: Annotated[list[Positive], BeforeValidator(_listed)] = setting([], "the mix: one for each of train")
    validation: Texts = setting([], "the same kinds of input [the tail of train]")
    validation_fraction: Fraction = setting(0.01, "the tail of train to hold out; 0 for none")
    tokenizer: Text | None = setting(None, "bytes, a Hugging Face name, a tokenizer.json or none [bytes for text]")
    field: Text = setting("text", "the field of JSON Lines that holds the text")
    cache: Text | None = setting(None, "where tokenized text is kept [~/.cache/jaxhp/data]")
    mask_after_eot: bool = setting(False, "leave out of the loss the target that follows an end-of-text token")
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] = setting("uint16", "of bare token files")


class OptimizerSettings(Section):
    lr: Positive = setting(1e-3, "peak learning rate")
    min_lr: NonNegative | None = setting(None, "final learning rate [lr / 10]")
    warmup_steps: Natural | None = setting(None, "updates of linear warm-up [steps / 20]")
    decay_steps: Count | None = setting(None, "updates until min-lr, warm-up included [the run's first steps]")
    schedule: Literal["cosine", "linear", "wsd", "constant"] = setting("cosine", "shape after the warm-up")
    beta1: Fraction = setting(0.9, "AdamW's first-moment decay")
    beta2: Fraction = setting(0.95, "AdamW's second-moment decay")
    eps: Positive = setting(1e-8, "AdamW's epsilon")
    weight_decay: NonNegative = setting(0.1, "on matrices; never on biases and norms")
    clip_norm: NonNegative = setting(1.0, "largest global gradient norm; 0 is off")


ScaleMode = Literal["dynamic", "static", "off"]


class LossScaleSettings(Section):
    mode: ScaleMode | None = setting(None, "[dynamic for float16, otherwise off]")
    initial: Positive = setting(2.0**15, "the first scale; 2^15 is a valid spelling")
    minimum: Positive = setting(2.0**4, "the scale never falls below this")
    maximum: Positive = setting(2.0**24, "the scale never grows above this")
    growth_interval: Count = setting(1000, "clean steps before doubling")
    hysteresis: Count = setting(1, "overflows in a row before halving")
    max_skips: Count = setting(25, "skipped steps in a row before the run fails")


class PrecisionSettings(Section):
    compute: Literal["float16", "bfloat16", "float32"] | None = setting(None, "[float16; on TPU bfloat16]")
    level: Literal["O1", "O2"] = setting("O2", "O1 casts parameters at each use, O2 once a step")
    keep_fp32: Texts = setting([], "layer types or path patterns to keep in float32")
    allow_half: Texts = setting([], "norms to release from float32")
    loss_scale: LossScaleSettings = Field(default_factory=LossScaleSettings)


class ParallelSettings(Section):
    recompute: Literal["none", "selective", "full"] = setting("none", "what the backward pass computes again")
    zero: Annotated[int, Field(ge=1, le=3), BeforeValidator(_number)] = setting(3, "ZeRO stage over fsdp")
    sequence: bool = setting(False, "split norms, dropout and the residual stream by position over tensor")
    interleave: Count = setting(1, "chunks of layers on each pipeline stage")
    unroll: Count | None = setting(
        None, "the most layers in a chunk to unroll, not scan [GPU: 64; else 12, or 1 under ZeRO 2 and 3]"
    )


class CheckpointSettings(Section):
    every: Natural = setting(0, "steps between saves; 0 is off")
    every_minutes: NonNegative = setting(15.0, "minutes between saves; 0 is off")
    keep: Natural = setting(3, "newest checkpoints to keep; 0 keeps all")
    keep_every: Natural = setting(0, "also save and keep every multiple of this step; 0 is off")
    keep_best: Annotated[int, Field(ge=0)] = setting(0, "also save and keep the best by validation loss, or this many")


class EvalSettings(Section):
    every: Natural = setting(100, "steps between evaluations; 0 evaluates the last step only")
    batches: Natural = setting(20, "batches in an evaluation; 0 is the whole split")


class DistributedSettings(Section):
    coordinator: Text | None = setting(None, "HOST:PORT of process 0")
    processes: Count | None = setting(None, "how many take part")
    process_id: Natural | None = setting(None, "this one's number, from 0")
    local_devices: Count | None = setting(None, "devices that this process uses [all; on CPU its share of the mesh]")
    timeout: Annotated[Positive, Field(ge=1, lt=2**21)] = setting(600.0, "seconds to wait for a dead or stalled peer")
    auto: bool = setting(False, "let JAX detect Slurm, MPI or a TPU pod")


class Config(Section):
    """The settings of a run, as in `Config(mesh="2x2x2", model={"layers": 8})`."""

    mesh: Annotated[Text | None, BeforeValidator(_mesh_text)] = setting(
        None, "DxPxT (data, pipe, tensor), or data=2,fsdp=2,expert=1,pipe=1,tensor=2 [every device on data]"
    )
    platform: Literal["auto", "cpu", "gpu", "tpu"] = setting("auto", "cpu rehearses any mesh on host devices")
    out: Text | None = setting(None, "the run directory; an earlier run's resumes it [a new folder under runs/]")
    steps: Count = setting(200, "length of the run")
    seed: Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number)] = setting(0, "for weights, order and dropout")
    stop_after: Count | None = setting(None, "save and exit once this step is done")
    init: Text | None = setting(None, "start from this model's weights, architecture and tokenizer")
    fork: Text | None = setting(None, "start a new run from this jaxhp checkpoint, with its optimizer state")
    tensorboard: bool = setting(False, "also write TensorBoard events")
    profile: bool = setting(False, "write a trace of a few steps")
    model: ModelSettings = Field(default_factory=ModelSettings)
    batch: BatchSettings = Field(default_factory=BatchSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    precision: PrecisionSettings = Field(default_factory=PrecisionSettings)
    parallel: ParallelSettings = Field(default_factory=ParallelSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    distributed: DistributedSettings = Field(default_factory=DistributedSettings)
