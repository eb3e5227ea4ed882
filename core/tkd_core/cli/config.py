"""A service's configuration file: its command's options, one a line."""

from __future__ import annotations

import re
from typing import List

from tkd_core.errors import InputError
from tkd_core.records.text import text_lines

_MOST_LINES, _LONGEST_LINE = 10_000, 5000
_NO_SETTING = re.compile(r"|[#;].*|\[[\w .-]+\]")  # blank, a comment, or a section's heading
_SETTING = re.compile(r"(?:--)?(?P<name>\w[\w-]*)\s*[=:](?P<rest>.*)")
_VALUE = re.compile(r"""(?:|\s*"([^"]*)"|\s*'([^']*)'|\s*([^\s"'].*?))(?:\s+[#;].*)?""")


def read_config(path: str) -> List[str]:
    """Return a configuration file's settings as words of a command line. One with no value is left out."""
    options = []
    for number, line in enumerate(text_lines(path), 1):
        line = line.strip().strip("\x1a\ufeff").strip()
        if number > _MOST_LINES or len(line) > _LONGEST_LINE:
            raise InputError(f"{path} is too long to be a configuration, at line {number}; check --config")
        if _NO_SETTING.fullmatch(line):
            continue
        setting = _SETTING.fullmatch(line)
        value = setting and _VALUE.fullmatch(setting["rest"])
        if not setting or not value:
            raise InputError(f"line {number} of {path} is not a setting; write it like: name = board")
        if text := "".join(value.groups("")):
            options.append(f"--{setting['name'].lower().replace('_', '-')}={text}")
    return options
