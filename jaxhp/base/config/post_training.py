"""The settings of DPO, distillation and GRPO."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from jaxhp.base.config import rules
from jaxhp.base.config.fields import (
    BINDS_DATA,
    BINDS_RUN,
    FREE,
    MAX_BATCH,
    MAX_CONTEXT,
    NOT_STORED,
    Count,
    FileNames,
    Natural,
    NonNegative,
    Positive,
    Section,
    Text,
    as_list,
    as_number,
    setting,
)

Temperature = Annotated[float, Field(ge=1e-3, le=1e3), BeforeValidator(as_number)]


class DpoSettings(Section):
    beta: Positive = setting(0.1, "how near the reference the model is kept", BINDS_RUN, older=0.1)
    loss: Literal["sigmoid", "ipo", "hinge"] = setting("sigmoid", "of a pair's margin", BINDS_RUN, older="sigmoid")


class DistillSettings(Section):
    teacher: Text | None = setting(
        None, "the model to learn from, which has the same vocabulary",
        BINDS_DATA, older=None, names="model", may_differ_in_replay=True,
    )  # fmt: skip
    beta: Annotated[float, Field(ge=0, le=1), BeforeValidator(as_number)] = setting(
        1.0, "0 is KL(teacher, student), 1 the reverse, and between them Jensen-Shannon", BINDS_RUN, older=1.0
    )
    temperature: Temperature = setting(1.0, "of both distributions, and of the student's samples", BINDS_RUN, older=1.0)
    samples: bool | None = setting(
        None, "learn on the student's replies to the data's prompts [on if the data has only prompts]",
        BINDS_RUN, older=None, anew=rules.on_new_data,
    )  # fmt: skip
    tokens: Count = setting(512, "the most in a reply", BINDS_RUN, most=MAX_CONTEXT, older=512, idle=rules.NO_SAMPLES)


class GrpoSettings(Section):
    rewards: FileNames = setting(
        [], "FILE.py:NAME of each reward function; name them again to resume", NOT_STORED, may_differ_in_replay=True
    )
    weights: Annotated[list[Annotated[float, BeforeValidator(as_number)]], BeforeValidator(as_list)] = setting(
        [], "one for each of rewards [1 each]", BINDS_RUN, older=[]
    )
    completions: Annotated[Count, Field(ge=2)] = setting(
        8, "for each prompt; batch.size counts them", BINDS_RUN, most=MAX_BATCH, older=8
    )
    tokens: Count = setting(512, "the most in a completion", BINDS_RUN, most=MAX_CONTEXT, older=512)
    temperature: Temperature = setting(1.0, "of sampling, and of the log-probabilities", BINDS_RUN, older=1.0)
    beta: NonNegative = setting(
        0.0, "the weight of the KL term; 0 needs no reference", BINDS_RUN, older=0.0, replaced_by=("token loss",)
    )
    loss: Literal["dapo", "grpo", "dr_grpo"] = setting(
        "dapo",
        "the mean is over all tokens, each completion's, or the most that there could be",
        BINDS_RUN,
        older="dapo",
        replaced_by=("token loss",),
    )
    scale: Literal["group", "batch", "none"] = setting(
        "group", "whose rewards' deviation an advantage is divided by", BINDS_RUN, older="group"
    )
    mask_truncated: bool = setting(False, "leave out of the loss a completion that is cut off", BINDS_RUN, older=False)
    shown: Natural = setting(1, "prompts of each step whose completions go to completions.jsonl", FREE, older=1)
