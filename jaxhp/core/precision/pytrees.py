"""Names for the values that Python's types cannot describe."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any  # arrays in any nest of containers that `jax.tree` knows, or one array
Args: TypeAlias = tuple[Any, ...]  # the arguments of a user's method
Kwargs: TypeAlias = dict[str, Any]
