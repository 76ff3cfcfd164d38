"""Times the Python and C++ bindings against their baselines, and prints a Markdown table.

Each run is a process of its own, so that it has its own peak memory, and the variants run in rotating order.
Use scripts/bindings-bench, which builds what this needs.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Variant:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Sample:
    seconds: float
    peak_mib: float


def run_variant(variant: Variant) -> Sample:
    environment = os.environ | variant.environment
    command = ["time", "--format", "peak_kib %M", *variant.command]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{variant.name} failed: {result.stderr}")
    metrics = dict(re.findall(r"^(seconds|peak_kib|baseline_kib) (\S+)$", result.stderr, re.MULTILINE))
    peak_kib = float(metrics["peak_kib"]) - float(metrics.get("baseline_kib", 0))
    return Sample(float(metrics["seconds"]), peak_kib / 1024)


def print_rows(case: str, variants: list[Variant], round_count: int) -> None:
    """The first variant is clarena, and each baseline gets a row."""
    for variant in variants:
        run_variant(variant)  # fills the driver's kernel cache
    samples: dict[str, list[Sample]] = {variant.name: [] for variant in variants}
    for round_index in range(round_count):
        first = round_index % len(variants)
        for variant in variants[first:] + variants[:first]:
            samples[variant.name].append(run_variant(variant))

    def describe_runs(runs: list[Sample]) -> str:
        seconds = statistics.median(run.seconds for run in runs)
        return f"{seconds * 1000:.3g} ms, {max(run.peak_mib for run in runs):,.0f} MiB"

    clarena_runs = samples.pop(variants[0].name)
    for name, baseline_runs in samples.items():
        pairs = zip(clarena_runs, baseline_runs, strict=True)
        ratio = statistics.median(baseline.seconds / run.seconds for run, baseline in pairs)
        print(
            f"| {case} | {describe_runs(clarena_runs)} | {name} | {describe_runs(baseline_runs)} | {ratio:.2f}x |",
            flush=True,
        )


def list_cases(programs: Path, layer: Path) -> dict[str, list[Variant]]:
    workloads = [sys.executable, str(Path(__file__).with_name("workloads.py"))]
    cases = {
        name: [Variant(allocator, [*workloads, name, allocator]) for allocator in ("clarena", "MemoryPool")]
        for name in ("frames", "settled-frames", "arrays-4KiB", "arrays-64MiB")
    }
    for name in ("loop", "small-loop"):
        with_clarena, default = (
            [str(programs / program), name] for program in ("loop-clarena", "loop-default")
        )
        cases[f"compute-{name}"] = [
            Variant("clarena", with_clarena),
            Variant("the default allocator", default),
            Variant("the layer", default, {"OPENCL_LAYERS": str(layer)}),
            Variant("clarena with no queue declared", with_clarena, {"UNDECLARED_QUEUE": "1"}),
        ]
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--layer", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("filter", nargs="?", default="", help="a part of the cases' names")
    arguments = parser.parse_args()
    print("| Case | clarena | Baseline | Its time and memory | Speed-up |\n|---|--:|---|--:|--:|")
    for case, variants in list_cases(arguments.programs, arguments.layer).items():
        if arguments.filter in case:
            print_rows(case, variants, arguments.rounds)


if __name__ == "__main__":
    main()
