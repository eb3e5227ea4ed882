"""The units, their configuration and the installer. No test installs anything outside its own folder."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from samples import ROOT, run

DEPLOY = ROOT / "deploy"
# From the manual of systemd 237: those of its directives that the units have any use for.
KNOWN_TO_237 = {
    "Unit": "After Description Documentation StartLimitBurst StartLimitIntervalSec Wants",
    "Service": "CapabilityBoundingSet Environment EnvironmentFile ExecStart Group KillMode MemoryMax NoNewPrivileges "
    "NotifyAccess ProtectControlGroups ProtectHome ProtectKernelModules ProtectKernelTunables ProtectSystem "
    "ReadWritePaths Restart RestartSec StateDirectory StateDirectoryMode SupplementaryGroups "
    "TimeoutStartSec TimeoutStopSec Type User WatchdogSec WorkingDirectory",
    "Install": "WantedBy",
}


def install(root, *arguments):
    return subprocess.run([DEPLOY / "install", "--root", root, *arguments], capture_output=True, text=True)


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("role", ["agent", "builder", "host"])
def test_a_unit_uses_only_what_systemd_237_knows(role):
    settings = {}
    for section, body in re.findall(r"^\[(\w+)\]\n([^[]*)", (DEPLOY / f"tkd-{role}.service").read_text(), re.MULTILINE):
        found = dict(line.split("=", 1) for line in body.splitlines() if line and not line.startswith("#"))
        assert set(found) <= set(KNOWN_TO_237[section].split())
        settings.update(found)
    assert (settings["Type"], settings["Restart"]) == ("notify", "always")
    assert {"WatchdogSec", "MemoryMax", "User"} <= set(settings)
    assert not re.search(r"%[A-Za-z]|\$", " ".join(settings.values()))  # later versions added specifiers and variables


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("role", ["agent", "builder", "host"])
def test_an_installed_unit_passes_systemds_own_check(tmp_path, role):
    (tmp_path / "venv").symlink_to(Path(sys.executable).parents[1])
    assert install(tmp_path, role, "--venv", tmp_path / "venv").returncode == 0
    unit = tmp_path / f"etc/systemd/system/tkd-{role}.service"
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr


def test_the_installer_runs_twice_keeps_the_owners_settings_and_uninstalls(tmp_path):
    root, key = tmp_path / "root", tmp_path / "a key"
    key.write_text('{"host": "public"}')
    arguments = "agent", "--key", key, "--host", "tcp://[::1]:7470"
    assert install(root, *arguments).returncode == 0
    conf = root / "etc/tkd/agent.conf"
    assert {"host = tcp://[::1]:7470", "key = /etc/tkd/agent.key"} <= set(conf.read_text().splitlines())
    assert (root / "etc/tkd/agent.key").stat().st_mode & 0o777 == 0o640
    conf.write_text(conf.read_text() + "name = mine\n")
    first = contents(root)
    for again in (arguments, ["agent"]):
        assert (install(root, *again).returncode, contents(root)) == (0, first)
    del first["etc/systemd/system/tkd-agent.service"]
    for _ in range(2):
        assert (install(root, "agent", "--uninstall").returncode, contents(root)) == (0, first)


@pytest.mark.parametrize(("known", "groups"), [("video:x:44:\n", "video"), ("render:x:104:\n", "video render")])
def test_the_agent_gets_the_group_render_only_where_there_is_one(tmp_path, known, groups):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/group").write_text(known)
    assert install(tmp_path, "agent").returncode == 0
    assert f"\nSupplementaryGroups={groups}\n" in (tmp_path / "etc/systemd/system/tkd-agent.service").read_text()


def test_the_jetson_guide_gives_another_user_that_users_home():
    flags = re.findall(r"sudo (\S* ?)-u ", (ROOT / "docs/jetson.md").read_text())
    assert set(flags) == {"-H "}


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["agent", "--host", "a|b"],
        ["agent", "--key", "absent"],
        ["host", "--venv", "a b"],
        ["agent", "--key"],
        ["agent", "--key", DEPLOY / "agent.env"],
        ["agent", "--host", "192.0.2.1"],
        ["builder", "--packages", "light"],
        ["agent", "--packages", "light"],
        ["agent", "--python", "python3"],
    ],
)
def test_the_installer_refuses_in_one_line_and_writes_nothing(tmp_path, arguments):
    done = install(tmp_path, *arguments)
    assert (done.returncode, len(done.stderr.splitlines()), contents(tmp_path)) == (2, 1, {})


@pytest.mark.parametrize("arguments", [[], ["light"], ["heavy", "venv"], ["whole", "venv", "/bin/false"]])
def test_the_packages_script_refuses_in_one_line_and_writes_nothing(tmp_path, arguments):
    done = subprocess.run([DEPLOY / "packages", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines()), list(tmp_path.iterdir())) == (2, 1, [])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (re.sub("(?m)^#(?=[a-z])", "", (DEPLOY / "agent.conf").read_text()), "cannot read absent/agent.key"),
        ("host tcp://127.0.0.1:1", "line 1 of conf is not a setting"),
        ("host = tcp://127.0.0.1:1\ncolour = red", "in conf or the command, unrecognized arguments: --colour=red"),
    ],
    ids=["every shipped option is known", "no sign", "unknown"],
)
def test_a_bad_configuration_ends_the_service_with_status_2(tmp_path, content, words):
    (tmp_path / "conf").write_text(content.replace("/etc/tkd/", "absent/"))
    done = run("tkd_agent", "serve", "--config", "conf", "--state", "state", cwd=tmp_path)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    "line",
    ["key=my key#1", ' Key = "my key#1" ', "key = 'my key#1'  # a board's", "\ufeffkey = my key#1\t# copied\r\n"],
)
def test_a_setting_may_have_quotes_and_a_comment(tmp_path, line):
    (tmp_path / "conf").write_text(line, encoding="utf-8")
    done = run("tkd_agent", "serve", "--config", "conf", "--host", "tcp://127.0.0.1:1", "--state", "s", cwd=tmp_path)
    assert "cannot read my key#1: " in done.stderr
