"""Flax NNX layers that split their weights over the mesh's `tensor` axis.

Each takes whole arrays and returns whole arrays, so they mix freely with Flax's own layers and with plain JAX. Outside
a jaxhp run they are ordinary layers.
"""

from jaxhp.layers.attention.layer import Attention
from jaxhp.layers.embed import Embed
from jaxhp.layers.linear import Linear
from jaxhp.layers.mlp import MLP

__all__ = ["MLP", "Attention", "Embed", "Linear"]
