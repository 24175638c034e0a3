"""No command uses the network unless asked. A preloaded library logs and blocks every attempt, even in native code."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.peer_like import write_ultralytics_file
from tests.segmentation.support import write_stain_dataset, write_tiny_sam
from tests.support import TINY, run_python

GUARD = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
static int refuse(const char *what) {
    FILE *log = fopen(getenv("NETWORK_LOG"), "a");
    fprintf(log, "%s\n", what ? what : "lookup");
    fclose(log);
    errno = ENETUNREACH;
    return -1;
}
static int is_internet(const struct sockaddr *to) {
    return to && (to->sa_family == AF_INET || to->sa_family == AF_INET6);
}
int connect(int fd, const struct sockaddr *to, socklen_t size) {
    return is_internet(to) ? refuse("connect") : syscall(SYS_connect, fd, to, size);
}
ssize_t sendto(int fd, const void *data, size_t length, int flags, const struct sockaddr *to, socklen_t size) {
    return is_internet(to) ? refuse("sendto") : syscall(SYS_sendto, fd, data, length, flags, to, size);
}
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    refuse(name);
    return EAI_FAIL;
}
"""
PROGRAM = """
import json, sys
from sa_yolo.cli import main
for command in json.loads(sys.argv[1]):
    assert main(command) == 0, command
"""


@pytest.fixture
def run_guarded(tmp_path, monkeypatch):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", "guard.so", "-"], input=GUARD, text=True, check=True)
    # Libraries disable telemetry in CI, and this process has disabled it for its children.
    for name in ("CI", "NO_ALBUMENTATIONS_UPDATE", "ORT_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING"):
        monkeypatch.delenv(name, raising=False)
    log = tmp_path / "network.log"
    log.touch()
    variables = {"LD_PRELOAD": str(tmp_path / "guard.so"), "NETWORK_LOG": str(log), "HOME": str(tmp_path)}

    def list_attempts(*arguments):
        run_python(*arguments, **variables)
        return log.read_text()

    return list_attempts


def test_guard_logs_connection(run_guarded):
    program = "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.socket().connect_ex(s.getsockname())"
    assert run_guarded("-c", program) == "connect\n"


def test_commands_open_no_connection(run_guarded, trained, scenes, exports):
    from sa_yolo.cli import COMMANDS

    write_ultralytics_file(Path("peer.pt"))
    write_tiny_sam(Path("sam"))
    write_stain_dataset(Path("boxes"))
    model = str(trained / "best.ckpt")
    image_directory = str(scenes / "images/test")
    data_option = f"--data.path={scenes}"
    commands = [
        ["demo", "--data.synthetic_scenes=20", *TINY, "--trainer.max_epochs=1"],
        ["check", str(scenes), "--out=audit"],
        ["split", str(scenes)],
        ["segment", "boxes", "--sam=sam"],
        ["import", "peer.pt"],
        ["fit", data_option, *TINY, "--model.init=peer.pt", "--trainer.max_epochs=1"],
        ["validate", f"--ckpt_path={model}", data_option],
        ["calibrate", f"--ckpt_path={model}", data_option],
        ["export", model, "--format=openvino", "--int8", data_option, "--max-loss=100", "--out=int8"],
        ["test", "--ckpt_path=int8", data_option],
        ["predict", str(exports["onnx"]), image_directory, "--out=found"],
        ["report", "found", "--out=report"],
        ["defects", "report"],
        ["watch", str(exports["onnx"]), image_directory, "--out=watched", "--once"],
        ["info", model],
        ["doctor", "int8"],
        ["explain", model, image_directory],
        ["study", "splits", data_option, *TINY, "--seeds=1", "--trainer.max_epochs=1"],
    ]
    # `dashboard` exists to call W&B. `review` serves until it is stopped, and has its own tests.
    assert {command[0] for command in commands} == set(COMMANDS) - {"dashboard", "review"}
    assert run_guarded("-c", PROGRAM, json.dumps(commands)) == ""
