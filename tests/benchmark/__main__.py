"""Times the kit beside its peers, checks that they agree, and prints a Markdown table."""

import argparse
import itertools
import os
import re
import sys
import warnings
from pathlib import Path

import torch

import xaikit as xk
from tests.benchmark import gpu_rows, host_rows, interface_rows, python_rows, transformer_rows
from tests.benchmark.timing import clock, measure

HEADER = "Work | Images | xaikit | Floor | Peer | Peer's time | Speed-up | Target | Difference"
MODELS = ["resnet18", "densenet121", "shapes", "vit", "none"]  # "none" costs nothing to run


def photos(name, count):
    """At least `count` samples for the model, and how the command line names them."""
    if name == "shapes":
        return xk.make_shapes(count), []
    if folder := os.environ.get("XAIKIT_REFERENCE_DATA"):
        images, boxes = (
            Path(folder, "imagenet/images"),
            Path(folder, "imagenet/LOC_val_solution.csv"),
        )
        options = ["--images", images, "--annotations", boxes, "--resize", "whole"]
        return xk.load_samples(images, boxes, resize="whole")[:count], options
    return xk.load_samples()[:count], []


def rows_for(name, samples, source):
    """The model's rows, and the time of one pass through it."""
    if name == "none":
        return host_rows.rows(samples), 0
    if name in gpu_rows.MODELS:
        return gpu_rows.rows(name), 0
    if name == "vit":
        return transformer_rows.rows(samples), 0
    s = python_rows.Setting(name, samples)
    forward = python_rows.forward_row(s)
    one_pass = min(clock(forward.ours, s.batch)[0] for _ in range(40)) / s.batch
    rows = itertools.chain(
        [forward],
        python_rows.explainer_rows(s),
        python_rows.metric_rows(s),
        [python_rows.table_row(s)],
        python_rows.axiom_rows(s),
        interface_rows.widget_rows(s),
        interface_rows.start_up_rows(s, source),
    )
    return rows, one_pass


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=gpu_rows.MODELS if on_gpu else MODELS)
    parser.add_argument("--images", nargs="+", type=int, default=[1, 200])
    parser.add_argument("--seconds", type=float, default=20, help="a slower row uses fewer images")
    parser.add_argument("--only", default="", help="a pattern for the names of the rows to run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["TQDM_DISABLE"] = "1"
    disagreements = []
    for name in options.models:
        samples, source = photos(name, max(24, *options.images))
        rows, one_pass = rows_for(name, samples, source)
        print(f"\n### {name}\n\n| {HEADER} |\n{'|---' * 9}|")
        for row in (row for row in rows if re.search(options.only, row.name)):
            counts = [min(count, len(samples)) for count in options.images]
            for count, times, gap in measure(row, counts, options.seconds):
                cells = [row.name, str(count), duration(times[0])]
                cells.append(duration(row.passes * one_pass) if row.passes else "")
                if row.theirs:
                    ratio, target = times[1] / times[0], row.target
                    verdict = (
                        f"{target}× {'met' if ratio >= target else 'missed'}" if target else ""
                    )
                    agreement = f"{gap:.0e}" if row.tolerance else f"({gap:.0e})"
                    cells += [row.peer, duration(times[1]), f"{ratio:.1f}×", verdict, agreement]
                    if row.tolerance and not gap <= row.tolerance:
                        disagreements.append(f"{name}: {row.name}")
                print(f"| {' | '.join(cells + [''] * (9 - len(cells)))} |", flush=True)
    if disagreements:
        sys.exit(f"Results differ from the peer's in {'; '.join(disagreements)}")


main()
