"""FedAvg under NVIDIA FLARE, as its recipes do it. This runs in FLARE's environment."""

import argparse
import os
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import PocEnv, SimEnv

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["simulated", "deployed"])
    parser.add_argument("network", choices=["PayloadNetwork", "TextbookNetwork"])
    parser.add_argument("size", type=int, help="weights in each tensor, or structures")
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--format", default="pytorch")
    options = parser.parse_args()
    directory = Path.cwd()
    os.environ["NVFLARE_POC_WORKSPACE"] = str(directory / "deployed")
    recipe = FedAvgRecipe(
        model={"class_path": f"flare_site.{options.network}", "args": {"size": options.size}},
        min_clients=2,
        num_rounds=options.rounds,
        train_script=str(Path(__file__).with_name("flare_site.py")),
        train_args=f"{directory} {options.size} {options.steps}",
        server_expected_format=options.format,
    )
    is_deployed = options.mode == "deployed"
    environment = (
        PocEnv(num_clients=2) if is_deployed else SimEnv(num_clients=2, workspace_root="work")
    )
    recipe.execute(environment).get_result()
