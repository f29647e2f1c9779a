import subprocess
import sys

SIGNAL_DURING_WAIT_SCRIPT = """
import signal
from fedrt.shared.daemon import install_stop_signal_handlers

stop_event = install_stop_signal_handlers()
with stop_event._cond:  # held at the start and the end of every wait
    signal.raise_signal(signal.SIGTERM)
assert stop_event.wait(20)
"""


def test_signal_sets_the_stop_event_while_its_lock_is_held():
    assert (
        subprocess.run([sys.executable, "-c", SIGNAL_DURING_WAIT_SCRIPT], timeout=30).returncode
        == 0
    )
