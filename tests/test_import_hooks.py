import subprocess
import sys

PROGRAM = """
import sys
import fedrt
assert "torch" not in sys.modules
from monai.networks.nets import SegResNet
"""


def test_monai_imports_after_fedrt_which_loads_no_torch():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
