"""tools/loopback-only, run once more inside the namespace that it has made for these tests."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, python_command

pytestmark = pytest.mark.cluster

TOOL = ROOT / "tools/loopback-only"


def test_command_gets_a_working_loopback_and_a_home_of_its_own():
    program = """
        import json, os, socket

        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
        print(json.dumps({
            "namespace": os.readlink("/proc/self/ns/net"),
            "interfaces": [name for _, name in socket.if_nameindex()],
            "names": open("/etc/nsswitch.conf").read().splitlines(),
            "home": os.environ["HOME"],
            "files": os.listdir(os.environ["HOME"]),
            "statistics": os.environ["RAY_USAGE_STATS_ENABLED"],
        }))
    """
    seen = json.loads(subprocess.check_output([TOOL, *python_command(program)]))
    assert seen["namespace"] != os.readlink("/proc/self/ns/net")
    assert seen["interfaces"] == ["lo"]
    assert "hosts: files" in seen["names"]
    assert "ray_bootstrap_config.yaml" in seen["files"]
    assert seen["statistics"] == "0"
    assert not Path(seen["home"]).exists()


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["--check"], 0), (["sh", "-c", "exit 7"], 7), (["/no/such/program"], 127), ([], 2)],
)
def test_exit_code_says_how_it_went(arguments, code):
    assert subprocess.run([TOOL, *arguments], capture_output=True).returncode == code


def test_ending_the_tool_ends_the_command():
    command = [TOOL, "sh", "-c", "echo $$; exec sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tool:
        pid = int(tool.stdout.readline())
        tool.terminate()
    assert tool.returncode == 128 + signal.SIGTERM
    assert not Path(f"/proc/{pid}").exists()
