"""Runs the demo in a new folder, and draws what it prints as docs/demo.svg. `make picture` runs it."""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

PICTURE = Path(__file__).parent.parent / "docs" / "demo.svg"
_MOST_COLUMNS = 130


def demo_output() -> str:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"ISOTRON_CACHE": folder}
        command = [sys.executable, "-m", "isotron", "train", "demo"]
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def shortened(output: str) -> str:
    """Without the progress that a terminal writes over, all samples but the last, and the closing hints."""
    output = re.sub(r"(?m)^step .* left\n", "", output).partition("\nFinished at")[0]
    for sample in re.findall(r"(?m)^step .*  sample\n(?:    \|.*\n)+", output)[:-1]:
        output = output.replace(sample, "")
    return output.rstrip()


def drawn(output: str) -> str:
    width = min(_MOST_COLUMNS, max(map(len, output.splitlines())) + 1)
    console = Console(record=True, width=width, file=io.StringIO())
    console.print(Text.assemble("$ ", ("isotron train demo", "bold"), "\n", output))
    return re.sub(r"(?s)@font-face \{.*?\}", "", console.export_svg(title=""))  # Those fetch a font.


if __name__ == "__main__":
    PICTURE.write_text(drawn(shortened(demo_output())), "utf-8")
