"""Function calls in a separate Python process, by default in an interpreter that has k2.

The arguments and the result are exchanged through a file. When it is run as a module, this file is
the child process, which needs only torch, k2 and Python 3.11.
"""

import importlib.util
import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent


def find_k2_python() -> str | None:
    """Return this interpreter if it has k2, and otherwise the value of K2_PYTHON, if any."""
    return sys.executable if importlib.util.find_spec("k2") else os.environ.get("K2_PYTHON")


def load_module(path: Path) -> ModuleType:
    """Execute a Python file without importing its package, and return it as a module."""
    spec = importlib.util.spec_from_file_location(f"loaded_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_k2_conversion() -> ModuleType:
    """Return `fsa_train/fsa/k2_conversion.py` as a module, without the rest of the package."""
    # Python does not import the parent packages of a module that is already in sys.modules.
    for name in ("storage_keys", "k2_conversion"):
        if f"fsa_train.fsa.{name}" not in sys.modules:
            path = ROOT / "fsa_train" / "fsa" / f"{name}.py"
            sys.modules[f"fsa_train.fsa.{name}"] = load_module(path)
    return sys.modules["fsa_train.fsa.k2_conversion"]


def load_k2_engine() -> ModuleType:
    """Return `fsa_train/engine/k2.py` as a module, without the rest of the package."""
    load_k2_conversion()
    return load_module(ROOT / "fsa_train" / "engine" / "k2.py")


def call_in_process(
    script: Path, function_name: str, *arguments: Any, python: str | None = None
) -> Any:
    """Call a function of a Python file in a new process, and return its result.

    Args:
        script: The file that defines the function.
        function_name: The name of the function.
        *arguments: Its arguments. These and the result may contain only tensors and built-in types.
        python: The interpreter. The default is that of `find_k2_python`.
    """
    with tempfile.TemporaryDirectory() as directory:
        exchange_path = Path(directory) / "exchange.pt"
        torch.save(arguments, exchange_path)
        command = [python or find_k2_python(), "-m", "benchmarks.k2_process"]
        subprocess.run([*command, script, function_name, exchange_path], cwd=ROOT, check=True)
        return torch.load(exchange_path)


def call_k2_peer(function_name: str, *arguments: Any) -> Any:
    """Call a function of `k2_peer.py` in an interpreter that has k2, and return its result."""
    return call_in_process(ROOT / "benchmarks" / "k2_peer.py", function_name, *arguments)


def call_in_isolation(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a top-level function in a new process of this interpreter, and return its result.

    This measures fsa-train in the same way as k2, unaffected by the memory of earlier jobs.
    """
    script = Path(inspect.getfile(function))
    return call_in_process(script, function.__name__, *arguments, python=sys.executable)


def main() -> None:
    """Make the call that `call_in_process` requested, and replace its arguments by the result."""
    script, function_name, exchange_path = sys.argv[1:]
    function = getattr(load_module(Path(script)), function_name)
    torch.save(function(*torch.load(exchange_path)), exchange_path)


if __name__ == "__main__":
    main()
