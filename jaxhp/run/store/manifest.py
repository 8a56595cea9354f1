"""What a checkpoint holds besides its arrays. Reading it needs neither JAX nor Orbax."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NotRequired, TypedDict

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.rules import ANY_MODEL
from jaxhp.base.errors import InputError, RunError
from jaxhp.base.files.paths import refuse_broken_link
from jaxhp.base.files.remote import AnyPath
from jaxhp.data.sampling.cursors import Cursor

FORMAT_VERSION = 3
MANIFEST = "manifest/metadata"  # its file, within a checkpoint


class DamagedError(Exception):
    """A checkpoint cannot be read, or does not hold what was saved."""


@contextmanager
def unless_damaged(checkpoint: AnyPath) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise RunError(f"{checkpoint} is damaged: {error}. Name an older checkpoint.") from None


class Frozen(TypedDict):
    """The trees in a run's `frozen/`, each a part of the weights that do not train."""

    checksums: dict[str, dict[str, int]]  # by tree and name
    types: dict[str, dict[str, str]]
    at_random: NotRequired[bool]  # how they are rounded for the devices. Format 2 saved them rounded


class Rollback(TypedDict):
    leap: int  # the step that leapt
    step: int  # the first that is trained on other data than before
    sample: int  # the first sample of that step


class Usual(TypedDict):
    level: float
    deviation: float


class RiseRecord(TypedDict):
    """What a `Rise` knows."""

    opening: list[float]  # the run's first losses, without those of a rise
    sample: int  # where the batch of the very first begins
    margin: float  # how far above that one a loss may be
    sound: int  # the last step that was in no rise above the margin
    above: list[float]  # the latest losses since, in margins


class Failure(TypedDict):
    cause: str
    before: int  # the checkpoints before this step are good


class SpikeRecord(TypedDict):
    """What a `SpikeWatch` knows. The dicts are keyed by `loss` and `grad_norm`."""

    history: dict[str, list[float]]  # of the latest steps that were applied
    first: dict[str, float]  # of the first one
    lowest: float | None  # the loss's lowest median over a whole window
    usual: list[dict[str, Usual]]  # for each of the next steps
    sound: int  # the last step whose loss was usual, which vouches for the updates before it
    began: int | None  # the first step of the spike that is going on
    loss_before: float | None  # what the loss must come down to for that spike to end
    calm: int  # steps in a row with no leap
    skips: int  # steps in a row that were skipped for one
    rollbacks: list[Rollback]
    rise: NotRequired[RiseRecord | None]


@dataclass(frozen=True)
class Manifest:
    step: int
    batches: int  # the steps of this run and of those that it was forked from; dropout is keyed by it
    updates: int  # those of them that were not skipped
    inherited_updates: int  # those from before the fork, which the schedule does not count
    samples: int  # the data position
    skips: int  # in a row, up to this step
    loss_scale: dict[str, float]  # scale, clean and overflows
    data: str  # the training data's fingerprint
    windows: int  # in an epoch; holding out another tail changes it, and with it the order
    tokenizer: str | None  # its identity
    settings: Flat
    checksums: dict[str, dict[str, int]]  # by tree (params, and the optimizer's) and name
    # Format 1 has none of these.
    cursors: list[Cursor] | None = None  # each data source's own position
    validation: str | None = None  # what the validation loss is measured on
    val_loss: float | None = None  # if this step was evaluated
    types: dict[str, dict[str, str]] | None = None  # the dtype and shape of each array, by tree and name
    own: list[str] = field(default_factory=list)  # the parts that the user gave in code, as in `Recipe.own`
    constants: dict[str, list[float]] = field(default_factory=dict)  # a sketch of each of the model's, by name
    frozen: Frozen | None = None
    provenance: dict[str, Any] = field(default_factory=dict)  # a `pretrained.Provenance`
    spikes: SpikeRecord | None = None
    changed_after: int = 0  # the last step after which a resume changed what a step computes
    device: str | None = None  # its kind, and the versions of JAX and of a GPU's libraries
    # Nor has format 2 these.
    signature: str | None = None  # of an exact run: the bits of its test steps (`setup.signature`)
    failure: Failure | None = None  # if the run had failed at this step
    code: dict[str, str] = field(default_factory=dict)  # a fingerprint of each of the user's parts (`setup.code`)
    padding: int | None = None  # the tokens of its steps that were only that. None in a run that began by counting them
    reference: Frozen | None = None  # the trained weights as they were before step 1, if the objective needs them
    teacher: int | None = None  # the fingerprint of its weights
    rewards: list[str] = field(default_factory=list)  # the names of the functions

    def require_model_code(self, own: Collection[str], name: str) -> None:
        """Refuses weights that mean nothing without code of the user's that is not among `own`."""
        given = {*own, *(() if set(own).isdisjoint(ANY_MODEL) else ANY_MODEL)}
        if missing := [part for part in self.own if part in (*ANY_MODEL, "attention", "mlp") and part not in given]:
            raise InputError(
                f"{name} was trained with its own {' and '.join(missing)}, whose code jaxhp does not store. In Python, "
                "pass the run's `model` argument again, as in jaxhp.load(run, model=...)."
            )

    @property
    def names(self) -> dict[str, set[str]]:
        """Of the arrays in each tree. `params` has the frozen weights too, of which some may be adapters."""
        names = {tree: set(checksums) for tree, checksums in self.checksums.items()}
        names["params"].update(*self.frozen["checksums"].values() if self.frozen else ())
        return names

    def to_json(self) -> dict[str, Any]:
        body = {"format_version": FORMAT_VERSION, **asdict(self)}
        return body | {"sha256": _digest(body)}


def read_manifest(checkpoint: AnyPath) -> Manifest:
    try:
        body = json.loads((checkpoint / MANIFEST).read_bytes())
        digest, version = body.pop("sha256", None), int(body.pop("format_version"))
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError) as error:
        refuse_broken_link(checkpoint)
        raise DamagedError(f"its manifest cannot be read ({error})") from None
    except OSError as error:
        raise RunError(f"cannot read {checkpoint / MANIFEST} ({error.strerror}). Mend that, and try again.") from None
    signed_as = [n for n in range(1, FORMAT_VERSION + 1) if digest == _digest(body | {"format_version": n})]
    if version > FORMAT_VERSION and not signed_as:  # or else the damage is in the number itself
        raise InputError(
            f"{checkpoint} has format version {version}, but this jaxhp reads up to {FORMAT_VERSION}. Upgrade jaxhp."
        )
    if version not in signed_as:
        raise DamagedError("its manifest does not match its checksum")
    return Manifest(**body)


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
