import jax
import numpy as np
import pytest

from jaxhp.core.parameters import bind
from jaxhp.engine.generate import Sampling, generate
from jaxhp.models.gpt import GPT
from tests import tiny

pytestmark = pytest.mark.every_jax


@pytest.mark.parametrize("settings", [{}, {"model__family": "llama", "model__kv_heads": 2}], ids=["gpt2", "llama"])
def test_the_cache_gives_what_whole_passes_give_also_past_the_context(settings):
    program = tiny.program(model__layers=2, **settings)
    arch = program.recipe.model.arch
    gpt = bind(GPT(arch), {name: 5 * w for name, w in tiny.random_weights(program).items()})
    whole = jax.jit(lambda gpt, tokens: gpt(tokens))
    history, first = [3, 1, 4, 1, 5], 0
    for token in generate(gpt, arch.max_context, list(history), 25, Sampling(temperature=0), vocab=60):
        first = len(history) - 8 if len(history) - first > 16 else first
        window = history[first:]
        assert token == whole(gpt, np.int32([window + [0] * (16 - len(window))]))[0, len(window) - 1, :60].argmax()
        history.append(token)
    assert len(history) == 30 and len(set(history[5:])) > 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_tokens_are_drawn_in_the_right_shares(options, expected):
    rng, sampling, logits = np.random.default_rng(0), Sampling(**options), np.log([0.1, 0.4, 0.2, 0.3])
    drawn = np.bincount([sampling.choose(logits, rng) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(drawn, expected, atol=0.03)
    assert ((drawn == 0) == (np.array(expected) == 0)).all()
