"""Lets the program that owns the process, such as the `jaxhp` command, set it up just before JAX starts.

Only then are the platform and the mesh known, since a run directory may supply them. This module loads no JAX.
"""

from collections.abc import Callable
from contextvars import ContextVar

# It is given the `platform` setting, and the number of host devices that the mesh would need in this process.
before_start: ContextVar[Callable[[str, int], None] | None] = ContextVar("jaxhp.before_start", default=None)
