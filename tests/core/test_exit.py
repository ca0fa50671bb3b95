"""The command's quick exit loses nothing that a user's code has written."""

import subprocess
import sys

CODE = """
import sys
from jaxdef.cli import main

cycle = [open(sys.argv[1], "w")]
cycle.append(cycle)
cycle[0].write("kept")
sys.argv[1:] = ["--help"]
main()
"""


def test_a_file_that_was_left_open_is_flushed(tmp_path):
    subprocess.run([sys.executable, "-c", CODE, tmp_path / "log"], check=True, capture_output=True)
    assert (tmp_path / "log").read_text() == "kept"
