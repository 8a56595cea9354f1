"""Flax NNX layers that split their weights and their work over the mesh.

Called with no `Call`, a layer takes whole arrays and returns whole arrays, so it mixes freely with Flax's own layers
and with plain JAX. In a `jaxhp.Model` each is passed the call. Outside a jaxhp run they are ordinary layers.
"""

from jaxhp.layers.attention.kernels import AttentionShape
from jaxhp.layers.attention.latent import LatentAttention
from jaxhp.layers.attention.layer import Attention
from jaxhp.layers.delta import GatedDeltaNet
from jaxhp.layers.embed import Embed
from jaxhp.layers.experts import Experts
from jaxhp.layers.linear import Linear
from jaxhp.layers.logits import Logits
from jaxhp.layers.mlp import MLP, ClampedSwiGLU
from jaxhp.layers.norms import Gain, LayerNorm, RMSNorm
from jaxhp.layers.per_example import PerExample
from jaxhp.layers.routers import GroupedRouter, NormedRouter, Router
from jaxhp.layers.vocabulary import PositionEmbedding, TokenEmbedding

__all__ = [
    "MLP", "Attention", "AttentionShape", "ClampedSwiGLU", "Embed", "Experts", "Gain", "GatedDeltaNet", "GroupedRouter",
    "LatentAttention", "LayerNorm", "Linear", "Logits", "NormedRouter", "PerExample", "PositionEmbedding", "RMSNorm",
    "Router", "TokenEmbedding",
]  # fmt: skip
