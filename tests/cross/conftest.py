"""These tests take minutes, and need a cross compiler and qemu. `make test-cross` runs them."""

import os
import shutil

import pytest


@pytest.fixture(autouse=True, scope="session")
def cross_tools():
    if missing := [tool for tool in ("aarch64-linux-gnu-gcc", "qemu-aarch64-static") if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("TKD_SKIP_NOTHING") else pytest.skip)(f"install {' and '.join(missing)}")
