"""Score trained models on the held-out pages."""

import argparse
from collections.abc import Sequence

from axiom_extraction.scoring import score
from sb3_axiom.zoo import load_trained


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m axiom_extraction", description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a model's zip")
    parser.add_argument("--pages", type=int, default=500, metavar="N", help="how many held-out pages (default: 500)")
    args = parser.parse_args(argv)
    try:
        for run in args.runs:
            if (trained := load_trained(run)).statistics:
                raise ValueError(f"{run} was trained with normalize; give score() its policy.onnx, as an OnnxPolicy")
            result = score(trained.model, args.pages)
            print(f"{run}: F1 {result.f1:.3f} ± {result.standard_error:.3f}, {result.share_of_best:.1%} of the best")
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"best {result.best:.3f}, fixed thresholds {result.fixed_thresholds:.3f}, fixed {result.fixed:.3f}")


if __name__ == "__main__":
    main()
