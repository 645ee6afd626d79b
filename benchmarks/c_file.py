"""The C file against the ONNX file, in two compilers and under their sanitizers; and the oven's policy on a Cortex-M4.

    python -m benchmarks.c_file matrix [CASE ...]
    python -m benchmarks.c_file oven oven.zip      # trains it first, if that file does not exist

On Debian: apt install clang libclang-rt-dev gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm
"""

import argparse
import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import axiom_plants as plants
import gymnasium as gym
import numpy as np

from sb3_axiom import AxiomQRDQN, AxiomSAC, export_c, export_onnx, fit
from sb3_axiom.runtime import OnnxPolicy
from tests.export.c_cases import CASES, build, drive, episodes, largest_gap

BOARD = Path(__file__).with_name("cortex_m4")
SANITIZE = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
BUILDS = {
    "gcc": ["gcc", "-O2", "-fstack-usage"],
    "clang": ["clang", "-O2", "-march=native"],
    "gcc, sanitized": ["gcc", *SANITIZE],
    "clang, sanitized": ["clang", *SANITIZE],
}
CORTEX_M4 = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-std=c99"]
CORTEX_M4 += ["-Wall", "-Wextra", "-Werror", "-nostartfiles", "--specs=nano.specs", "-Wl,--gc-sections"]


def fleet():
    """100 branches under one budget, where bridges that are alike tie."""
    import axiom_fleet

    env, budget = gym.make("BridgeFleet-v0", cap=(4000, 24_000)), {"costs": axiom_fleet.COSTS, "limit": "cap"}
    return AxiomQRDQN("MultiInputPolicy", env, budget=budget, policy_kwargs={"shared_components": True}, seed=0).learn(
        150
    )


def fitted():
    """With memory, from a table of the oven under a PI controller whose actions have some noise."""
    rng, rows = np.random.default_rng(0), ["measured,wanted,power,reward,day"]
    for day in range(8):
        rule = plants.OvenPI()
        steps = plants.play(plants.Oven(), lambda x, rule=rule: np.clip(rule(x) + rng.normal(0, 5), 0, 100), day)
        table = np.column_stack([steps[key] for key in ("observations", "actions", "rewards")])
        rows += [",".join(map(str, [*row, day])) for row in table]
    columns = {"observations": ["measured", "wanted"], "actions": "power", "rewards": "reward"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log.csv").write_text("\n".join(rows))
        log = {"path": Path(folder, "log.csv"), "columns": columns, "episode": "day"}
        return fit(log, gamma=0.9, memory=True).model


def both(model, folder):
    return export_c(model, folder / "policy.c"), OnnxPolicy(export_onnx(model, folder / "policy.onnx"))


def stated(folder, name):
    return int(re.search(rf"POLICY_{name} (\d+)", (folder / "policy.h").read_text(encoding="utf-8"))[1])


def matrix(args, folder):
    cases, rng = CASES | {"fleet": fleet, "fit": fitted}, np.random.default_rng(0)
    print(f"| case | different actions | {' | '.join(BUILDS)} | stack in gcc | stated |")
    for name in args.cases or cases:
        model = cases[name]()
        source, policy = both(model, folder)
        lines, expected = episodes(policy, model.env.unwrapped.envs[0] if model.env else plants.Oven(), 200)
        odd = np.where(
            rng.random(lines.shape) < 1.5 / lines.shape[1], rng.choice([3e38, -3e38, 1e9, -1, 0.5], lines.shape), lines
        )
        odd[:, 0], gaps = lines[:, 0], []
        for command in BUILDS.values():
            program = build(source, *command)
            gaps.append(largest_gap(program, policy, lines, expected))
            assert np.isfinite(drive(program, odd)[1]).all()  # Wild readings may be refused, but do no harm.
        frames = dict(re.findall(r":([a-z]\w*)[^:\t]*\t(\d+)", next(folder.glob("*policy.su")).read_text()))
        stack = sum(int(frames.pop(x, 0)) for x in ("policy_act", "network"))
        stack += max((int(size) for function, size in frames.items() if function.startswith("node")), default=0)
        cells = [
            name,
            len(np.unique(expected, axis=0)),
            *(f"{gap:.1e}" for gap in gaps),
            stack,
            stated(folder, "STACK_BYTES"),
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        assert max(gaps) <= 1e-4 and 0 < stack <= stated(folder, "STACK_BYTES")


def in_control(folder, policy):
    """Each file runs the oven by itself, so that any difference may grow."""
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"], cwd=folder, check=True)
    library, gaps, returns = ctypes.CDLL(str(folder / "policy.so")), [], []
    for seed in range(1000, 1020):
        states = {"c": np.zeros(policy.state_size, np.float32), "onnx": None}

        def in_c(observation, states=states):
            action = np.zeros(1, np.float32)
            assert library.policy_act(observation.ctypes, action.ctypes, states["c"].ctypes) == 0
            return action

        def in_onnx(observation, states=states):
            action, states["onnx"] = policy.predict(observation, states["onnx"])
            return action

        ours, theirs, pi = (plants.play(plants.Oven(), rule, seed) for rule in (in_c, in_onnx, plants.OvenPI()))
        gaps.append(np.abs(ours["actions"] - theirs["actions"]).max() / 100)
        returns.append([episode["rewards"].sum() for episode in (ours, theirs, pi)])
    print(f"In control of 20 episodes: gap {max(gaps):.1e}; returns of C, ONNX and PI {np.mean(returns, 0).round(2)}")


def oven(args, folder):
    if not args.model.exists():
        AxiomSAC("MlpPolicy", plants.Oven(), memory=True, seed=0).learn(30_000).save(args.model)
    _, policy = both(AxiomSAC.load(args.model), folder)
    print(*re.findall(r"(?:Flash|Stack): .*", (folder / "policy.h").read_text(encoding="utf-8")), sep="\n")
    in_control(folder, policy)
    lines, actions = episodes(policy, plants.Oven(), plants.Oven.length)
    rows = ", ".join(f"{{{measured:#.9g}f, {wanted:#.9g}f}}" for _, measured, wanted in lines)
    taken = ", ".join(f"{x:#.9g}f" for x in actions.ravel())
    (folder / "episode.h").write_text(f"static const float observations[][2] = {{{rows}}}, actions[] = {{{taken}}};\n")

    def run(*command):
        done = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120
        )
        assert not done.returncode, done.stdout
        return done.stdout

    print("| flags | flash | static RAM | stack | state | instructions a step | gap |")
    for flags in (["-Os"], ["-O2"], ["-O2", "-ffp-contract=fast"]):
        compiler = [*CORTEX_M4, *flags, "-T", BOARD / "link.ld", "-I.", "policy.c"]
        run(*compiler, "-Wl,--entry=policy_act", "-o", "alone.elf", "-lm")  # With all that it takes from libm and libc.
        text, data, bss = map(int, run("arm-none-eabi-size", "alone.elf").splitlines()[1].split()[:3])
        run(*compiler, "-DPOLICY_SELF_TEST", BOARD / "main.c", "-o", "test.elf", "-lm")
        qemu = ["qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"]
        printed = run(*qemu, "-icount", "shift=0", "-kernel", "test.elf")
        found = {name: int(number) for name, number in re.findall(r"^(\w+) (\d{10})$", printed, re.MULTILINE)}
        instructions = found["ticks"] * 2e6 / found["ticks_for_two_million"] / len(lines)
        gap = found["gap_in_millionths"] / 1e6 / 100
        cells = [" ".join(flags), text + data, data + bss, found["stack"], 4 * policy.state_size, round(instructions)]
        print(f"| {' | '.join(map(str, cells))} | {gap:.1e} |")
        assert not found["self_test"] and not found["refused"] and gap <= 1e-4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("matrix").add_argument("cases", nargs="*")
    commands.add_parser("oven").add_argument("model", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"matrix": matrix, "oven": oven}[arguments.command](arguments, Path(scratch))
