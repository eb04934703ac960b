"""TRL's `GRPOTrainer` with its generators in other processes.

The trainer takes `rollout_func=rlshm.trl.RolloutFunc("run-7")`. A generator is `python -m rlshm.trl run-7`,
or a program that calls `serve`.
"""

from ._exchange import Request
from ._generator import serve
from ._trainer import RolloutFunc, last_checkpoint
from ._transformers import generate

__all__ = ["Request", "RolloutFunc", "generate", "last_checkpoint", "serve"]
