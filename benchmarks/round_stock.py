"""Stock Flower, deployed as its documentation says: TLS, node keys, SQLite and FedAvg."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import numpy as np
import peers
from cryptography.hazmat.primitives import serialization as keys
from cryptography.hazmat.primitives.asymmetric import ec
from round_stubs import TENSOR_COUNT, compute_tensor_size

from fedrt.server.deployment.certificates import initialize_coordinator

ROUND_TIMEOUT_S = 300  # for each round

PROJECT = """
[project]
name = "stock"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "benchmark"
[tool.flwr.app.components]
serverapp = "stock:server"
clientapp = "stock:client"
"""
APP = """
import time
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()

@server.main()
def main(grid, context):
    def record_time(round_number, arrays):
        assert len(arrays) == {tensor_count}
        with open({times!r}, "a") as times:
            print(time.time(), file=times)

    rng = np.random.default_rng(0)
    initial = ArrayRecord([rng.standard_normal({size}, np.float32) for _ in range({tensor_count})])
    FedAvg(fraction_evaluate=0).start(grid, initial, num_rounds={rounds}, evaluate_fn=record_time)

@client.train()
def train(message, context):
    offset = np.float32(np.random.default_rng().uniform(-0.1, 0.1))
    arrays = ArrayRecord([a + offset for a in message.content["arrays"].to_numpy_ndarrays()])
    metrics = MetricRecord({{"num-examples": 20}})
    return Message(RecordDict({{"arrays": arrays, "metrics": metrics}}), reply_to=message)
"""


def measure_flower_round_s(scratch_directory, megabytes, rounds):
    """Return the mean duration of `rounds` rounds with two sites, after one warm-up round."""
    initialize_coordinator(scratch_directory, "127.0.0.1")
    times_path, authority = scratch_directory / "times.txt", scratch_directory / "authority.pem"
    times_path.touch()
    (scratch_directory / "app").mkdir()
    (scratch_directory / "app/pyproject.toml").write_text(PROJECT)
    size = compute_tensor_size(megabytes)
    app = APP.format(times=str(times_path), size=size, tensor_count=TENSOR_COUNT, rounds=rounds + 1)
    (scratch_directory / "app/stock.py").write_text(app)
    (scratch_directory / "config.toml").write_text(
        f'[superlink.lab]\naddress = "127.0.0.1:8000"\nroot-certificates = "{authority}"\n'
    )
    path = f"{peers.ensure_peer_installed('flower')}{os.pathsep}{os.environ['PATH']}"
    with ExitStack() as stack:
        log = stack.enter_context((scratch_directory / "log.txt").open("w"))
        environment = os.environ | {"FLWR_HOME": str(scratch_directory), "PATH": path}
        options = {"cwd": scratch_directory, "env": environment, "stdout": log, "stderr": log}

        def start_process(command):
            process = subprocess.Popen(command.split(), start_new_session=True, **options)
            stack.callback(_stop_process, process)

        start_process(
            "flower-superlink --ssl-ca-certfile authority.pem --ssl-certfile server.pem "
            "--ssl-keyfile server.key --enable-supernode-auth --database state.db "
            "--disable-runtime-dependency-installation"
        )
        for index in range(2):
            _write_keys(scratch_directory / f"site{index}")
            register = f"flwr supernode register site{index}.pub lab".split()
            _wait_until(
                lambda register=register: not subprocess.call(register, **options),
                scratch_directory,
            )
            start_process(
                "flower-supernode --superlink 127.0.0.1:8000 --root-certificates authority.pem "
                f"--auth-supernode-private-key site{index} --port {9094 + index}"
            )
        subprocess.check_call(["flwr", "run", "app", "lab"], **options)
        for count in range(1, rounds + 3):
            _wait_until(
                lambda count=count: len(times_path.read_text().split()) >= count, scratch_directory
            )
    return np.diff(np.loadtxt(times_path))[1:].mean()


def _write_keys(path):
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(keys.Encoding.PEM, keys.PrivateFormat.OpenSSH, keys.NoEncryption())
    public = key.public_key().public_bytes(keys.Encoding.OpenSSH, keys.PublicFormat.OpenSSH)
    path.write_bytes(private)
    path.with_suffix(".pub").write_bytes(public)


def _wait_until(condition, scratch_directory):
    deadline = time.monotonic() + ROUND_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(
                f"Stock Flower timed out:\n{(scratch_directory / 'log.txt').read_text()[-2000:]}"
            )
        time.sleep(1)


def _stop_process(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
