"""`python -m rlshm.trl JOB`: a generator that uses transformers."""

import argparse

from .._errors import Error
from ._generator import serve


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rlshm.trl", description="Generates completions for a GRPOTrainer, with transformers."
    )
    parser.add_argument("job", help="the job that the trainer's RolloutFunc names")
    parser.add_argument("--name", default="trl", help="the RolloutFunc's name, if it was given one")
    parser.add_argument("--device", help='such as "cuda:1"; by default a GPU if there is one')
    options = parser.parse_args()
    try:
        serve(options.job, name=options.name, device=options.device)
    except Error as error:
        raise SystemExit(f"{parser.prog}: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
