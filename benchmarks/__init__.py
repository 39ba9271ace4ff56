"""Measures the project's figures. Each module is a command, and says how to run it."""

import os

# No benchmark reads or writes the user's store of trials, so none is changed by what ran before it.
os.environ["AUTOTUNE_REUSE_DIR"] = ""
