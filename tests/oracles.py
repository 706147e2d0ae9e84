"""NeMo 2.4.0 and Megatron-Energon 5.2.0 as judges: run from their own wheels, never copied.

They are installed apart from the project, whose own Energon is newer:

    .venv/bin/pip install --no-deps --target .venv/oracles -r tests/oracles.txt

That folder is never put on `sys.path`, because NeMo's wheel brings top-level `tests` and `examples` of its own.
"""

import importlib
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parent.parent
ORACLES = Path(sys.prefix) / "oracles"


def require():
    """Skip the calling test if the oracles are not installed; in CI, fail it."""
    if (ORACLES / "nemo").is_dir() and (ORACLES / "megatron" / "energon").is_dir():
        return
    import pytest

    message = f"NeMo is not installed: pip install --no-deps --target {ORACLES} -r tests/oracles.txt"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def import_nemo(name, stubs=None):
    """One of NeMo's modules, without running its packages' `__init__`, which import the whole framework.

    `stubs` maps further module names to the attributes that stand in for them.
    """
    require()
    stubs = {
        "nemo.utils": {"logging": logging.getLogger("nemo")},
        "nemo.lightning.io.mixin": {"IOMixin": type("IOMixin", (), {})},
    } | (stubs or {})
    for stub, attributes in stubs.items():
        module = _hollow(stub)
        for attribute, value in attributes.items():
            setattr(module, attribute, value)
    _hollow(name.rpartition(".")[0])
    return importlib.import_module(name)


def use_energon_5():
    """Make `megatron.energon` mean 5.2.0 in this process."""
    assert "megatron.energon" not in sys.modules, "another Energon is already imported"
    sys.modules["megatron"] = ModuleType("megatron")
    sys.modules["megatron"].__path__ = [str(ORACLES / "megatron")]


def run_on_energon_5(script, *arguments, timeout=300):
    """Run Python source, or a file, in a process where Energon is 5.2.0, and return what it printed.

    The script may call `tests.oracles.import_nemo`.
    """
    require()
    body = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')" if isinstance(script, Path) else script
    source = f"import tests.oracles; tests.oracles.use_energon_5()\n{body}"
    command = [sys.executable, "-c", source, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def _hollow(name):
    """The module `name` and its parents: empty ones for NeMo's and for any that is not installed."""
    if name in sys.modules:
        return sys.modules[name]
    parent, _, child = name.rpartition(".")
    above = _hollow(parent) if parent else None
    if name.split(".")[0] != "nemo":
        try:
            return importlib.import_module(name)
        except ImportError:
            pass
    module = sys.modules[name] = ModuleType(name)
    module.__path__ = [str(ORACLES.joinpath(*name.split(".")))]
    if above is not None:
        setattr(above, child, module)
    return module
