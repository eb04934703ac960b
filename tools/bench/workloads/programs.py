"""The whole programs, each in processes of its own."""

import importlib.util
import re
import sys

from ..measure import Side
from ..processes import TOOLS, NoFigure, output_of
from ..programs.compare import rate_of
from ..workload import Workload, once

GRPO_STEPS, GRPO_DEADLINE_S = 5, 180


class Programs(Workload):
    def rate(self, program: str, side: str) -> Side:
        return rate_of(f"bench.programs.{program}", side)

    @once
    def _grpo_output(self) -> str:
        if not importlib.util.find_spec("trl"):
            raise NoFigure("did not run: trl is not installed")
        from huggingface_hub import try_to_load_from_cache

        if not try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json"):
            raise NoFigure("did not run: examples/trl_grpo.py has not fetched its model yet")
        example = TOOLS.parent / "examples" / "trl_grpo.py"
        return output_of([sys.executable, example, f"--steps={GRPO_STEPS}"], GRPO_DEADLINE_S)

    def grpo(self, steps: str) -> Side:
        """The share that the example prints for its "first" or its "later" steps."""
        found = re.search(rf"{steps}[a-z ]* steps: ([\d.]+)% in rlshm", self._grpo_output())
        assert found, "the example printed no share"
        return float(found[1]) / 100
