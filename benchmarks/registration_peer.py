"""Rigid, then B-spline registration by elastix. This runs in the peer's environment."""

import sys
import time
from pathlib import Path

import itk

# Overrides of elastix's default parameter maps, which maximize mutual information on 4 levels.
COMMON_OVERRIDES = {
    "RequiredRatioOfValidSamples": ["0.05"],  # the CT need not cover the CBCT
    "ResampleInterpolator": ["FinalLinearInterpolator"],  # as in fedrt
}
OVERRIDES_BY_STAGE = {
    # Starts from the headers' alignment, as fedrt does. Coarser levels can diverge from it.
    "rigid": {
        "AutomaticTransformInitialization": ["false"],
        "AutomaticScalesEstimation": ["true"],
        "NumberOfResolutions": ["2"],
    },
    "bspline": {
        "FinalGridSpacingInPhysicalUnits": ["15"],  # as in fedrt
        "Metric1Weight": ["50"],  # of the bending energy
    },
}


def register_pair(directory):
    fixed, moving = (itk.imread(directory / f"{name}.mha", itk.F) for name in ("cbct", "ct"))
    fixed_mask = itk.imread(directory / "mask.mha", itk.UC)
    parameters = itk.ParameterObject.New()
    for stage, overrides in OVERRIDES_BY_STAGE.items():
        parameter_map = dict(parameters.GetDefaultParameterMap(stage))
        parameters.AddParameterMap(parameter_map | COMMON_OVERRIDES | overrides)
    method = itk.ElastixRegistrationMethod.New(
        fixed,
        moving,
        fixed_mask=fixed_mask,
        parameter_object=parameters,
        number_of_threads=1,
        log_to_console=True,
    )
    start_s = time.process_time()  # after ITK's lazy imports
    method.Update()
    (directory / "cpu_s.txt").write_text(str(time.process_time() - start_s))
    field = itk.transformix_deformation_field(moving, method.GetTransformParameterObject())
    itk.imwrite(field, directory / "field.mha")


if __name__ == "__main__":
    itk.MultiThreaderBase.SetGlobalDefaultNumberOfThreads(1)
    for pair_directory in sys.argv[1:]:
        register_pair(Path(pair_directory))
