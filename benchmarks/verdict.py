"""Whether the verdict of ``estimate`` can be trusted on logs with a late effect, drift, pooling, tails or a confounder.

python benchmarks/verdict.py run       # whatever verdict.jsonl does not hold yet
python benchmarks/verdict.py report
"""

import argparse
import json
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import torch as th
from verdict_logs import FRESH, GAMMA, KNOWN

from sb3_axiom import estimate

AIMS = ("gain", "slight", "loss")


def run(generator, seed):
    aim = AIMS[seed % len(AIMS)]
    log, rule, truth = generator(np.random.default_rng([seed, zlib.crc32(generator.__name__.encode())]), aim)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = estimate(rule, log, GAMMA, seed, raw=True)
    low, high = (x * found.per_step for x in found.interval)
    figures = {"truth": truth, "gain": found.gain_per_step, "low": low, "high": high, "coverage": found.coverage}
    alarms = [f"{check.name} {check.result}" for check in found.checks if not check.passed and check.name != "one step"]
    return {
        "aim": aim,
        "verdict": found.verdict,
        "counts": found.is_covered,
        **{name: round(x, 5) for name, x in figures.items()},
        "alarms": alarms,
    }


def summary(logs):
    worse, gains = logs[logs.truth < 0], logs[logs.aim == "gain"]
    counts = {
        "logs": len(logs),
        "worse": len(worse),
        "by less than half the interval": (-worse.truth < (worse.high - worse.low) / 2).sum(),
        "called better": (worse.verdict == "better").sum(),
        "interval holds": ((logs.low <= logs.truth) & (logs.truth <= logs.high)).sum(),
        "plain gains": len(gains),
        "found": (gains.verdict == "better").sum(),
        "any alarm": logs.alarms.map(bool).sum(),
    }
    return pd.Series(counts)


def report(results):
    logs = pd.DataFrame(results)
    groups = dict(list(logs.groupby("generator", sort=False)))
    groups["all sound"] = logs[logs.generator.str.startswith("sound")]
    groups["all fresh"] = logs[logs.generator.isin([x.__name__ for x in FRESH])]
    print(pd.DataFrame({name: summary(x) for name, x in (groups | {"all": logs}).items()}).T.to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["run", "report"])
    parser.add_argument("--generators", nargs="+", help="only these")
    parser.add_argument("--seeds", nargs=2, type=int, default=[102, 117], metavar=("FIRST", "END"))
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    args = parser.parse_args()
    th.set_num_threads(1)
    results = [json.loads(line) for line in args.results.read_text().splitlines()] if args.results.exists() else []
    done = {(result["generator"], result["seed"]) for result in results}
    for seed in range(*args.seeds) if args.task == "run" else ():
        for generator in (x for x in KNOWN + FRESH if not args.generators or x.__name__ in args.generators):
            if (generator.__name__, seed) not in done:
                results.append({"generator": generator.__name__, "seed": seed, **run(generator, seed)})
                with args.results.open("a") as file:
                    file.write(json.dumps(results[-1]) + "\n")
    report(results)


if __name__ == "__main__":
    main()
