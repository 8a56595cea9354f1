"""Every setting but the model's, with its type, default, help and rules. `None` means that `recipe.resolve` chooses."""

from datetime import date
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jaxhp.base.config import rules
from jaxhp.base.config.fields import (
    BINDS_DATA,
    BINDS_RUN,
    BINDS_SCALE,
    BINDS_TRAINED,
    FREE,
    MAX_BATCH,
    MAX_WIDTH,
    NOT_STORED,
    Count,
    FileNames,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Ratio,
    Section,
    Text,
    Texts,
    as_list,
    as_number,
    section,
    setting,
)
from jaxhp.base.config.model_settings import ModelSettings
from jaxhp.base.config.post_training import DistillSettings, DpoSettings, GrpoSettings
from jaxhp.base.config.rules import ANY_MODEL


def _a_date(value: str) -> str:
    return date.fromisoformat(value).isoformat()


def _distinct(values: list[int]) -> list[int]:
    return sorted(set(values))


def _mesh_text(value: object) -> object:
    return ",".join(f"{axis}={size}" for axis, size in value.items()) if isinstance(value, dict) else value


class BatchSettings(Section):
    size: Count = setting(
        32, "examples (sequences) in a step, over all replicas", BINDS_RUN, most=MAX_BATCH, anew=rules.on_implied_size
    )
    local: Count | None = setting(
        None, "examples in a step on one replica [size / replicas]", FREE, anew=rules.on_new_split, planned=True
    )
    micro: Count | None = setting(
        None, "examples in a microbatch [chosen]",
        FREE, anew=rules.on_new_split, planned=True, decides_bits=True, may_differ_in_replay=True,
    )  # fmt: skip
    accumulation: Count | None = setting(
        None, "microbatches in a step [chosen]", FREE, anew=rules.on_new_split, planned=True
    )
    generate: Count | None = setting(
        None, "completions that a replica generates at a time [its share, if that fits; under exact up to 32]",
        FREE, most=MAX_BATCH, older=None, anew=rules.on_leaving_exact, idle=rules.NO_GENERATION, decides_bits=True,
        may_differ_in_replay=True,
    )  # fmt: skip


class DataSettings(Section):
    train: FileNames = setting(
        [],
        "text, JSON, CSV, Parquet or token files, folders, globs or URLs [the built-in corpus]",
        BINDS_DATA,
        names="path",
        may_differ_in_replay=True,
    )
    weights: Annotated[list[Positive], BeforeValidator(as_list)] = setting(
        [], "the mix: one for each of train", BINDS_DATA, anew=rules.on_new_data
    )
    validation: FileNames = setting(
        [], "the same kinds of input [the tail of train]",
        BINDS_DATA, anew=rules.on_new_data_or_tail, names="path", defines_validation=True, may_differ_in_replay=True,
    )  # fmt: skip
    validation_fraction: Fraction = setting(
        0.01, "the tail of train to hold out; 0 for none",
        BINDS_RUN, idle=rules.VALIDATION_FILES, defines_validation=True,
    )  # fmt: skip
    tokenizer: Text | None = setting(
        None, "bytes, a Hugging Face name, a tokenizer.json or none [bytes for text]",
        BINDS_DATA, names="tokenizer", replaced_by=("model",),
    )  # fmt: skip
    field: Text = setting("text", "the field or column with the text or messages", BINDS_DATA, anew=rules.on_new_data)
    cache: Text | None = setting(
        None, "where tokenized text and fetched tokens are kept [~/.cache/jaxhp/data]",
        FREE, names="path", may_differ_in_replay=True,
    )  # fmt: skip
    cache_size: Positive = setting(
        100.0, "gigabytes; past them, entries that no run is using are removed, oldest first", FREE, older=100.0
    )
    mask_after_eot: bool = setting(
        False, "leave out of the loss the target that follows an end-of-text token", BINDS_DATA
    )
    separate_documents: bool | None = setting(
        None, "no attention across documents, and positions start again in each [on for conversations]",
        BINDS_RUN, older=None, defines_validation=True,
    )  # fmt: skip
    start_token: bool | None = setting(
        None, "begin each document with the tokenizer's start token [on under --init, if the model expects one]",
        BINDS_DATA, older=None,
    )  # fmt: skip
    template_date: Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$"), AfterValidator(_a_date)] | None = setting(
        None, "the day that a chat template is told it is, as 2026-01-31 [the run's first]", BINDS_DATA, older=None
    )
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] = setting(
        "uint16", "of bare token files", BINDS_DATA, anew=rules.on_new_data
    )


class LoraSettings(Section):
    rank: Count | None = setting(
        None, "train adapters of this rank, and freeze all else [none]", BINDS_TRAINED, most=MAX_WIDTH, older=None
    )
    alpha: Positive | None = setting(
        None, "the adapters are scaled by alpha / rank [2 x rank]", BINDS_TRAINED, older=None, idle=rules.NO_LORA
    )
    targets: Texts = setting(
        [], "the layers to adapt, such as query, q_proj or mlp [every dense layer of the blocks]",
        BINDS_TRAINED, older=[], idle=rules.NO_LORA, off_by_default=True,
    )  # fmt: skip
    tokens: Annotated[list[Natural], BeforeValidator(as_list), AfterValidator(_distinct)] = setting(
        [], "ids whose rows of the embedding and output layer train too [under --init, those that the model never saw]",
        BINDS_TRAINED, older=[], idle=rules.NO_LORA, off_by_default=True,
    )  # fmt: skip

    @property
    def scale(self) -> float:
        """What an adapter's product is multiplied by."""
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


class OptimizerSettings(Section):
    kind: Literal["adamw", "muon"] = setting(
        "adamw", "muon is for the blocks' matrices, with AdamW for the rest", BINDS_TRAINED, older="adamw"
    )
    lr: Positive = setting(
        1e-3, "peak learning rate; under --init 2e-5, or 2e-4 with LoRA, and more for a short run", FREE
    )
    min_lr: NonNegative | None = setting(
        None, "final learning rate [lr / 10]", FREE, anew=rules.on_new_rate, idle=rules.CONSTANT_RATE
    )
    warmup_steps: Natural | None = setting(None, "updates of linear warm-up [steps / 20]", FREE, anew=rules.on_fork)
    decay_steps: Count | None = setting(
        None, "updates until min-lr, warm-up included [the run's first steps]",
        FREE, anew=rules.on_fork, idle=rules.CONSTANT_RATE,
    )  # fmt: skip
    schedule: Literal["cosine", "linear", "wsd", "constant"] = setting("cosine", "shape after the warm-up", FREE)
    decay_fraction: Annotated[float, Field(gt=0, le=1), BeforeValidator(as_number)] = setting(
        0.2, "wsd: the share of the steps after the warm-up in which it falls", FREE, older=0.2, idle=rules.NOT_WSD
    )
    momentum: Fraction = setting(0.95, "Muon's", FREE, older=0.95, idle=rules.NOT_MUON)
    beta1: Fraction = setting(0.9, "AdamW's first-moment decay", FREE)
    beta2: Fraction = setting(0.95, "AdamW's second-moment decay", FREE)
    eps: Positive = setting(1e-8, "AdamW's epsilon", FREE)
    weight_decay: NonNegative = setting(0.1, "on matrices; never on biases and norms", FREE)
    no_decay: Texts = setting([], "more layer types or path patterns to leave out of weight decay", FREE, older=[])
    clip_norm: NonNegative = setting(1.0, "largest global gradient norm; 0 is off", FREE, replaced_by=())


ScaleMode = Literal["dynamic", "static", "off"]


class LossScaleSettings(Section):
    mode: ScaleMode | None = setting(None, "[dynamic for float16, otherwise off]", BINDS_SCALE, anew=rules.on_new_dtype)
    initial: Positive = setting(2.0**15, "the first scale; 2^15 is a valid spelling", BINDS_SCALE, idle=rules.SCALE_OFF)
    minimum: Positive = setting(2.0**4, "the scale never falls below this", FREE, idle=rules.SCALE_FIXED)
    maximum: Positive = setting(2.0**24, "the scale never grows above this", FREE, idle=rules.SCALE_FIXED)
    growth_interval: Count = setting(1000, "clean steps before doubling", FREE, idle=rules.SCALE_FIXED)
    hysteresis: Count = setting(1, "overflows in a row before halving", FREE, idle=rules.SCALE_FIXED)
    max_skips: Count = setting(25, "skipped steps in a row before the run fails", FREE)


class PrecisionSettings(Section):
    compute: Literal["float16", "bfloat16", "float32"] | None = setting(None, "[float16; on TPU bfloat16]", BINDS_SCALE)
    level: Literal["O1", "O2"] = setting(
        "O2", "O1 casts parameters at each use, O2 once a step", BINDS_SCALE, idle=rules.FLOAT32
    )
    keep_fp32: Texts = setting(
        [], "layer types or path patterns to keep in float32", BINDS_SCALE, idle=rules.FLOAT32, off_by_default=True
    )
    allow_half: Texts = setting(
        [], "norms to release from float32", BINDS_SCALE, idle=rules.FLOAT32, off_by_default=True
    )
    frozen: Literal["compute", "int8", "nf4"] = setting(
        "compute", "how the devices hold the blocks' frozen matrices: in the compute dtype, or quantised",
        BINDS_RUN, older="compute", idle=rules.NOTHING_FROZEN, off_by_default=True,
    )  # fmt: skip
    loss_scale: LossScaleSettings = section(LossScaleSettings)


class ParallelSettings(Section):
    recompute: Literal["none", "selective", "full"] = setting(
        "none", "what the backward pass computes again", FREE, planned=True
    )
    zero: Annotated[int, Field(ge=1, le=3), BeforeValidator(as_number)] = setting(
        3, "ZeRO stage over fsdp", FREE, idle=rules.NO_FSDP, planned=True, decides_bits=False
    )
    sequence: bool = setting(
        False, "split norms, dropout and the residual stream by position over tensor",
        FREE, idle=rules.NO_TENSOR, off_by_default=True, replaced_by=("model", "loss", "mlp"), planned=True,
    )  # fmt: skip
    interleave: Count = setting(
        1, "chunks of layers on each pipeline stage",
        FREE, anew=rules.on_new_mesh, idle=rules.NO_PIPE, off_by_default=True, planned=True,
    )  # fmt: skip
    unroll: Count | None = setting(
        None, "the most layers in a chunk to unroll, not scan [GPU: 64; else 12, or 1 under ZeRO 2 and 3]",
        FREE, older=None,
    )  # fmt: skip
    attention: Literal["cudnn", "blockwise"] | None = setting(
        None, "blockwise rules out the fused kernels; cudnn fails if its trial does [an exact run keeps its first]",
        FREE, older=None, anew=rules.on_leaving_exact, replaced_by=("model", "loss", "attention"),
    )  # fmt: skip


class SpikeSettings(Section):
    action: Literal["warn", "skip", "rollback", "off"] = setting(
        "warn", "what to do when the loss or the gradient norm leaps; under grpo off",
        FREE, older="warn", anew=rules.after_grpo("spikes.action", "off"),
    )  # fmt: skip
    window: Annotated[Count, Field(ge=16, le=4096)] = setting(
        128, "the latest steps that a step is compared with", FREE, older=128, idle=rules.UNWATCHED
    )
    sigmas: NonNegative = setting(
        6.0, "a leap is this many deviations above their median", FREE, older=6.0, idle=rules.UNWATCHED
    )
    loss_ratio: Ratio = setting(1.2, "and for the loss, this many times it", FREE, older=1.2, idle=rules.UNWATCHED)
    norm_ratio: Ratio = setting(5.0, "the same for the gradient norm", FREE, older=5.0, idle=rules.UNWATCHED)
    max_skips: Count = setting(
        100, "steps skipped in a row before the run fails", FREE, older=100, idle=rules.NOT_SKIPPING
    )
    max_rollbacks: Count = setting(5, "rollbacks before the run fails", FREE, older=5, idle=rules.NO_ROLLBACK)
    pass_over: Natural = setting(
        50, "batches after a leap that a rollback leaves out too", FREE, older=50, idle=rules.NO_ROLLBACK
    )


class CheckpointSettings(Section):
    every: Natural = setting(0, "steps between saves; 0 is off", FREE)
    every_minutes: NonNegative = setting(15.0, "minutes between saves; 0 is off", FREE)
    keep: Natural = setting(3, "newest checkpoints to keep; 0 keeps all", FREE)
    keep_every: Natural = setting(0, "also save and keep every multiple of this step; 0 is off", FREE)
    keep_best: Annotated[int, Field(ge=0)] = setting(
        0, "also save and keep the best by validation loss, or this many", FREE
    )


class EvalSettings(Section):
    every: Natural = setting(100, "steps between evaluations; 0 evaluates the last step only", FREE)
    batches: Natural = setting(20, "batches in an evaluation; 0 is the whole split", FREE, defines_validation=True)
    average: Fraction = setting(
        0.0, "also keep and validate a moving average of the weights with this decay; 0 is off", FREE, older=0.0
    )


class DistributedSettings(Section):
    coordinator: Text | None = setting(None, "HOST:PORT of process 0", NOT_STORED)
    processes: Count | None = setting(None, "how many take part; 1 trains alone under any launcher", NOT_STORED)
    process_id: Natural | None = setting(None, "this one's number, from 0", NOT_STORED)
    local_devices: Count | None = setting(
        None, "devices that this process uses [its share of the GPUs, or the mesh]", NOT_STORED
    )
    timeout: Annotated[Positive, Field(ge=1, lt=2**21)] = setting(
        600.0, "seconds to wait for a dead or stalled peer", NOT_STORED
    )
    auto: bool = setting(False, "find the other processes from Slurm, MPI or a TPU pod", NOT_STORED)


class Config(Section):
    """The settings of a run, as in `Config(mesh="2x2x2", model={"layers": 8})`."""

    mesh: Annotated[Text | None, BeforeValidator(_mesh_text)] = setting(
        None, "DxPxT (data, pipe, tensor), or data=2,fsdp=2,expert=1,pipe=1,context=1,tensor=2 [every device on data]",
        FREE, planned=True, may_differ_in_replay=True,
    )  # fmt: skip
    platform: Literal["auto", "cpu", "gpu", "tpu"] = setting(
        "auto", "cpu rehearses any mesh on host devices", FREE, may_differ_in_replay=True
    )
    out: Text | None = setting(
        None, "the run directory, also in a bucket; an earlier run's resumes it [a new folder under runs/]", NOT_STORED
    )
    steps: Count = setting(200, "length of the run; under --init, a few epochs", FREE)
    epochs: Positive | None = setting(
        None, "in place of steps: passes over the training data, rounded up to whole steps", NOT_STORED
    )
    seed: Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(as_number)] = setting(
        0, "for weights, order and dropout", BINDS_RUN
    )
    exact: bool = setting(
        False, "no bit of the run depends on data, fsdp, the ZeRO stage or the number of processes", FREE, older=False
    )
    objective: Literal["next_token", "dpo", "distill", "grpo"] | None = setting(
        None, "what is learned [the one whose settings are given; dpo for preferences; else next_token]",
        BINDS_RUN, older="next_token", replaced_by=("model", "loss"),
    )  # fmt: skip
    stop_after: Count | None = setting(None, "save and exit once this step is done", NOT_STORED)
    init: Text | None = setting(
        None, "start from this model's weights, architecture and tokenizer", FREE, anew=rules.on_fork, names="model"
    )
    fork: Text | None = setting(
        None, "start a new run from this jaxhp checkpoint, with its optimizer state",
        FREE, anew=rules.on_fork, names="model",
    )  # fmt: skip
    freeze: Texts = setting([], "layer types or path patterns that do not train", BINDS_TRAINED, older=[])
    trackers: Annotated[list[Literal["tensorboard", "wandb", "trackio", "mlflow"]], BeforeValidator(as_list)] = setting(
        [], "also send settings and metrics to these: tensorboard, wandb, trackio, mlflow", FREE, older=[]
    )
    tensorboard: bool = setting(False, "short for --trackers tensorboard", FREE)
    profile: bool = setting(False, "write a trace of a few steps", NOT_STORED)
    model: ModelSettings = section(ModelSettings, replaced_by=ANY_MODEL)
    batch: BatchSettings = section(BatchSettings)
    data: DataSettings = section(DataSettings, replaced_by=("model", "data"))
    lora: LoraSettings = section(LoraSettings)
    dpo: DpoSettings = section(DpoSettings, idle=rules.NOT_DPO, replaced_by=("token loss",))
    distill: DistillSettings = section(DistillSettings, idle=rules.NOT_DISTILLING)
    grpo: GrpoSettings = section(GrpoSettings, idle=rules.NOT_GRPO)
    optimizer: OptimizerSettings = section(OptimizerSettings, replaced_by=("optimizer",))
    precision: PrecisionSettings = section(PrecisionSettings)
    parallel: ParallelSettings = section(ParallelSettings, decides_bits=True, may_differ_in_replay=True)
    spikes: SpikeSettings = section(SpikeSettings)
    checkpoint: CheckpointSettings = section(CheckpointSettings)
    eval: EvalSettings = section(EvalSettings)
    distributed: DistributedSettings = section(DistributedSettings, may_differ_in_replay=True)


Section.root = Config
