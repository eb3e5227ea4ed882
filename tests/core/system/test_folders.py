import subprocess
import sys

from tkd_core.system.folders import scratch_folder

KILLED = """
import os, sys
from tkd_core.system.folders import scratch_folder
with scratch_folder(sys.argv[1]):
    os._exit(9)
"""


def test_a_scratch_folder_deletes_a_killed_processs_and_no_other(tmp_path):
    (tmp_path / "tkd-scratch-of-the-users").mkdir()
    with scratch_folder(str(tmp_path)) as living:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path])
        assert len(list(tmp_path.iterdir())) == 3
        with scratch_folder(str(tmp_path)) as new:
            assert {*tmp_path.iterdir()} == {living, new, tmp_path / "tkd-scratch-of-the-users"}
    assert len(list(tmp_path.iterdir())) == 1
