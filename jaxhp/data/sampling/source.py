"""What a run needs of a data set."""

from typing import Protocol

import numpy as np

from jaxhp.core.batches import Batch


class Source(Protocol):
    """Numbered examples. A number always gives the same one, so no layout or restart changes what a step sees."""

    def __len__(self) -> int:
        """Returns the number of examples."""

    def batch(self, numbers: np.ndarray) -> Batch:
        """Reads these examples. A negative number is a row of padding, which must count for nothing in the loss.

        Several threads may call it at once. Raises InputError if the data is bad.
        """

    def fingerprint(self) -> str:
        """Identifies the examples, so that a run does not resume on others."""
