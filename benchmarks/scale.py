"""Ten times the patients, and ten times the sites: CPU time and private memory of a simulation.

python benchmarks/scale.py
"""

import multiprocessing
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from fedrt.client.config import SiteSettings
from fedrt.client.data.volumes.io import write_volume
from fedrt.shared.config.presets import STRUCTURES_BY_PRESET
from fedrt.shared.config.study import Study, StudyManifest
from fedrt.simulations.in_process import run_in_process
from fedrt.simulations.phantoms.patients import make_ct_phantom
from fedrt.simulations.phantoms.site_profiles import SITE_PROFILES

COHORT_SIZES = ((1, 20), (1, 200), (5, 4), (50, 4))  # sites, and patients at each
STUDY = Study(
    structures=STRUCTURES_BY_PRESET["male-pelvis"],
    strategies=["multi-site"],
    folds=2,
    training={"rounds": 4, "local_steps": 1},
)


def measure_simulation(data_directory, site_count, run_directory):
    cpu_s, peak_mb, last_sample = Counter(), 0, ("enrolling", time.process_time())

    def record_usage(status):
        nonlocal peak_mb, last_sample
        cpu_s[last_sample[0]] += time.process_time() - last_sample[1]
        last_sample = status.phase, time.process_time()
        anonymous_kb = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]
        peak_mb = max(peak_mb, int(anonymous_kb) // 1024)

    manifest = StudyManifest(
        study=STUDY, sites=[f"site-{n}" for n in range(site_count)], phantoms=True
    )
    settings = dict.fromkeys(
        manifest.sites, SiteSettings.from_data_path(data_directory).with_device("cpu", 1)
    )
    run_in_process(manifest, settings, run_directory, record_usage, split=True)
    return cpu_s, peak_mb


def main():
    print("sites  patients  read and prepare  train and score  report  memory")
    with tempfile.TemporaryDirectory() as name:
        for site_count, patients_per_site in COHORT_SIZES:
            data_directory = Path(name, f"{site_count * patients_per_site} patients")
            for index in () if data_directory.exists() else range(site_count * patients_per_site):
                hu, masks, grid = make_ct_phantom("male-pelvis", SITE_PROFILES[0], index)
                write_volume(hu, grid, data_directory / f"p{index}" / "ct.nii.gz")
                for organ, mask in masks.items():
                    write_volume(
                        mask.to_dense(grid.shape),
                        grid,
                        data_directory / f"p{index}" / f"{organ}.nii.gz",
                    )
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                cpu_s, peak_mb = pool.apply(
                    measure_simulation,
                    (
                        data_directory,
                        site_count,
                        Path(name, f"run-{site_count}-{patients_per_site}"),
                    ),
                )
            preparing_s = cpu_s["enrolling"] + cpu_s["preparing"]
            print(
                f"{site_count:5} {site_count * patients_per_site:9} {preparing_s:15.1f} s "
                f"{cpu_s['training']:14.1f} s {cpu_s['reporting']:5.1f} s {peak_mb:4} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
