"""What each entry point imports."""

import subprocess
import sys


def test_the_server_starts_without_importing_plotly():
    code = "import sys, autotune_server.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "autotune_server.dashboard.site" in loaded and not loaded & {"plotly", "sklearn"}


def test_imports_point_one_way():
    def loaded_by(module):
        code = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())

    heavy = {"torch", "transformers", "deepspeed"}
    assert {"autotune"} == loaded_by("autotune.cli") & {"autotune", "autotune_server", "autotune_worker", *heavy}
    assert {"autotune"} == loaded_by("autotune_server.cli") & {"autotune", "autotune_worker", *heavy}
    assert {"autotune"} == loaded_by("autotune_worker.cli") & {"autotune", "autotune_server", "sqlalchemy", *heavy}
