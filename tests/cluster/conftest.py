"""Ray and torchrun contact outside addresses, so nothing here starts unless none is in reach."""

import re
import socket
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session", autouse=True)
def isolated():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        fault = f"this process has the network interfaces {interfaces}"
    elif not Path("~/ray_bootstrap_config.yaml").expanduser().exists():
        fault = "Ray would ask for cloud metadata with this HOME"
    else:
        return
    pytest.exit(f"{fault}.\nRun: tools/loopback-only python -m pytest --cluster", returncode=1)


@pytest.fixture(scope="session")
def documented():
    """The examples that the tests of the docs leave out."""
    page = (ROOT / "docs/distributed.md").read_text()
    training, evaluation, ray = re.findall(
        r"```python\n(# needs a cluster\n.*?)```", page, re.DOTALL
    )
    return {"torchrun": training + evaluation, "ray": ray}
