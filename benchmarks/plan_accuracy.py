"""Holds the rate that `shoal plan` predicts against the one that `shoal bench` measures. Each
should be within 25%. Usage: python benchmarks/plan_accuracy.py [--quick]
"""

import sys

from cpu_suite import model_path

import shoal
from shoal.api.opening import NetworkOptions
from shoal.bench.options import InputOptions
from shoal.diagnosis.outline import outline

MODELS = ("ResNet-8 float", "Wake words int8", "MobileNet v2 uint8", "SSD uint8", "UltraFace")
TOLERANCE = 0.25


def main():
    names, seconds = (MODELS[:1], 1) if "--quick" in sys.argv else (MODELS, 3)
    print("| model | predicted, items/s | measured, items/s | error | bottleneck |")
    print("|---|--:|--:|--:|---|")
    errors = []
    with shoal.Runtime():
        for name in names:
            model = shoal.load(model_path(name))
            predicted = outline(model, NetworkOptions(), InputOptions()).items_per_second
            result = shoal.benchmark(model, time=seconds)
            errors.append(predicted / result.items_per_second - 1)
            rates = f"{predicted:,.1f} | {result.items_per_second:,.1f}"
            print(
                f"| {name} | {rates} | {errors[-1]:+.1%} | {result.bottleneck.kind} |", flush=True
            )
    within = sum(abs(error) <= TOLERANCE for error in errors)
    print(f"\n{within} of {len(errors)} are within {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
