"""Gives each Python process that has this folder on its path the device that REHEARSAL_DEVICE names."""

import os
import sys
import traceback
from pathlib import Path

if pose := os.environ.get("REHEARSAL_DEVICE"):
    sys.path.append(str(Path(__file__).parents[2]))
    try:
        from rehearsal.simulated import install

        install(pose)
    except Exception:  # Python would only warn, and the program would then run on the CPU unnoticed.
        traceback.print_exc()
        os._exit(1)
