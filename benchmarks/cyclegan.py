"""Time to the same MAE on simulated CBCT: the `fast` recipe against `paper` in 32 bits.

    python benchmarks/cyclegan.py DATA [--steps 3000] [--threads 2] [--device cuda]

DATA is a cohort of CTs, such as OpenKBP. Its first 18 patients get a CBCT with the `xvi` profile,
and one in three is held out. Scoring is not timed.

On a CPU, `paper` is scaled down fourfold, in the side of its slices and in the width of its layers.
Both recipes then see the same slices of 128 x 128.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from single_site import ROUND_STEPS, SingleSiteBenchmark

from fedrt.client.config import SiteSettings
from fedrt.client.data.discovery import find_cases
from fedrt.client.device import Device
from fedrt.shared.config.study import Study
from fedrt.simulations.cbct.cohort import write_pseudo_cbct

PATIENT_COUNT = 18
CHECKPOINT_COUNT = 10  # of `paper`, evenly spaced in time
RELATIVE_TOLERANCE = 0.05  # `paper` has converged once it is this close to its best
STEP_COUNTS = (25, 50, 100, 200, 400, 800, 1600)  # of `fast`, each a separate training
MAES = ("mae", "mae_body")  # `fast` must match both, since whole slices are mostly air
CPU_PLAN = {"patch": (128, 128, 1), "channels": (8, 16, 32, 64, 128)}
FAST_VARIANTS = {"fast, unpaired": {"paired_weight": 0}, "fast": {}}


def write_cbct_cases(data_directory, directory):
    for patient in sorted(path for path in data_directory.iterdir() if path.is_dir())[
        :PATIENT_COUNT
    ]:
        shutil.copytree(patient, directory / "ct" / patient.name)
    site = SiteSettings(data=directory / "ct")
    write_pseudo_cbct(site, directory / "cbct", profile="xvi", report_progress=lambda _: None)
    return [
        case
        for case in find_cases(directory / "cbct", aliases=site.aliases, dicom_config=site.dicom)
        if case.modality == "CBCT"
    ]


def print_result(name, duration_s, scores):
    maes = f"MAE {scores['mae']:5.1f} HU, in the body {scores['mae_body']:5.1f}"
    print(f"{name:28} {duration_s:6.1f} s   {maes}", flush=True)
    return duration_s, scores


def measure_paper_recipe(paper, steps):
    """Return the seconds until the whole-slice MAE converges, and the minimum of each MAE."""
    _, uncorrected = print_result("uncorrected", 0, paper.score_networks([]))
    interval = max(1, steps // (CHECKPOINT_COUNT * ROUND_STEPS))
    curve = [
        print_result(
            f"paper, step {index * ROUND_STEPS}", duration_s, paper.score_networks([network])
        )
        for index, (duration_s, network) in enumerate(paper.iter_rounds(steps), 1)
        if index % interval == 0
    ]
    best_maes = {name: min(scores[name] for _, scores in curve) for name in MAES}
    if best_maes["mae"] > uncorrected["mae"] / 2:
        raise SystemExit("`paper` has not halved the MAE, which is too easy to beat. Add --steps.")
    threshold = best_maes["mae"] * (1 + RELATIVE_TOLERANCE)
    duration_s = next(duration_s for duration_s, scores in curve if scores["mae"] <= threshold)
    return print_result(
        f"paper, within {RELATIVE_TOLERANCE:.0%} of its best", duration_s, best_maes
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=3000, help="of `paper`: a multiple of 100")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = Device.from_name(options.device, options.threads)
    device.activate(deterministic=False)

    with tempfile.TemporaryDirectory() as name:
        cases = write_cbct_cases(options.data, directory := Path(name))
        test_cases, training_cases = cases[::3], cases[1::3] + cases[2::3]

        def create_benchmark(device, **changes):
            study = Study(task="cbct-to-ct", strategies=["single-site"], **changes)
            return SingleSiteBenchmark(study, training_cases, test_cases, device, directory)

        plan_overrides = CPU_PLAN if device.torch_device.type == "cpu" else {}
        paper = create_benchmark(
            replace(device, autocast_dtype=None), recipe="paper", plan=plan_overrides
        )
        paper_s, best_maes = measure_paper_recipe(paper, options.steps)
        for recipe, synthesis in FAST_VARIANTS.items():
            fast = create_benchmark(device, synthesis=synthesis)
            for steps in STEP_COUNTS:
                duration_s, scores = print_result(
                    f"{recipe}, {steps} steps", *fast.train_and_score(steps)
                )
                if all(scores[name] <= best_maes[name] for name in MAES):
                    print(f"`{recipe}` is {paper_s / duration_s:.1f} times as fast (target: 3)")
                    break
            else:
                print(f"`{recipe}` does not reach it in {steps} steps")


if __name__ == "__main__":
    main()
