"""The models whose weights the benchmarks move."""

from typing import Any

from torch import nn


def linear() -> Any:
    return nn.Linear(7000, 7000)


def gpt2() -> Any:
    """The 149 entries and 498 MB of GPT-2's state dict, with the output layer tied to the embedding."""
    width, words = 768, 50257

    def block() -> Any:
        attention = [nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)]
        return nn.ModuleList(
            [*attention, nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)]
        )

    tokens, head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
    head.weight = tokens.weight
    return nn.ModuleList(
        [tokens, nn.Embedding(1024, width), *(block() for _ in range(12)), nn.LayerNorm(width), head]
    )


def policy(width: int = 64) -> Any:
    """A small policy of 6 tensors."""
    return nn.Sequential(
        nn.Linear(17, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 6)
    )


def wide_policy() -> Any:
    return policy(256)


def experts() -> Any:
    """The 18,432 tensors of 48 layers with 128 experts each. They have 1 KB, so their number is the cost."""

    def expert() -> Any:
        return nn.ModuleDict({name: nn.Linear(16, 16, bias=False) for name in ("gate", "up", "down")})

    return nn.ModuleList(nn.ModuleList(expert() for _ in range(128)) for _ in range(48))
