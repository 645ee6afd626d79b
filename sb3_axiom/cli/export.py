"""Write a trained model as one ONNX file, as C, as safetensors, or in a plugin's format."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_axiom.cli import options

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="PATH", help="a run's or a fit's folder, a model's zip or a safetensors file")
    add("-o", "--output", required=True, metavar="FILE", help="ends in .onnx, .c, .safetensors or a plugin's suffix")
    add("--load-best", action="store_true", help="take best_model.zip, not the final model")
    add("--algo", help="the algorithm's name, where the zip does not tell it")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules to import first")
    add("--opset", type=options.integer, metavar="N", help="from 15 to 20 (default: 17)")
    add("--metadata", help="entries of your own, stored as text", **options.PAIRS)
    add("--options", help="further options of the exporter", **options.PAIRS)
    add = parser.add_argument_group("what SB3's own zip does not record").add_argument
    add("--frame-stack", type=options.count, metavar="N", help="VecFrameStack's size (default: the run's)")
    add("--channels", choices=["first", "last"], help="where the env's images have their channels (default: last)")
    statistics = parser.add_mutually_exclusive_group().add_argument
    statistics("--vec-normalize", metavar="PKL", help="saved statistics (default: the run's, or those beside the zip)")
    statistics("--no-vec-normalize", action="store_const", const=False, dest="vec_normalize", help="there were none")


def run(args: argparse.Namespace) -> None:
    from sb3_axiom import registry
    from sb3_axiom.export.exporters import export_model, options_of
    from sb3_axiom.zoo.config.expressions import parse_pairs
    from sb3_axiom.zoo.config.registration import import_packages

    output = Path(args.output)
    names = ("opset", "metadata", "frame_stack", "channels", "vec_normalize")
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.metadata:
        given["metadata"] = dict(map(_entry, args.metadata))
    import_packages(args.gym_packages)
    known = options_of(registry.exporter(output))
    for name in given:
        if known is not None and name not in known:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to a {output.suffix} file")
    given |= parse_pairs("--options", args.options or [])
    export_model(load_model(Path(args.source), args.load_best, args.algo), output, **given)
    print(f"Wrote {output} ({output.stat().st_size:,} bytes)")


def _entry(pair: str) -> tuple[str, str]:
    key, colon, value = pair.partition(":")
    if not (key and colon):
        raise ValueError(f"--metadata takes KEY:VALUE, not {pair!r}")
    return key, value


def load_model(source: Path, best: bool = False, algo: str | None = None) -> "BaseAlgorithm":
    """A saved model with no env."""
    from sb3_axiom.export import load_safetensors
    from sb3_axiom.files.fit_folder import WEIGHTS, estimate_of
    from sb3_axiom.zoo.runs.trained import load_trained

    if source.is_dir() and estimate_of(source):
        source /= WEIGHTS
    if source.suffix.lower() == ".safetensors":
        if best or algo:
            raise ValueError(f"--load-best and --algo do not apply to {source}, which holds one model and its class")
        return load_safetensors(source, device="cpu")
    return load_trained(source, best, algo=algo).model
