"""Turns metalsafe on in the children of `metalsafe run`, which puts this folder on their PYTHONPATH.

metalsafe.pth would do the same, but Python skips that file if macOS has flagged it as hidden.
"""

import importlib
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _FOLDER]

if not importlib.util.find_spec("_metalsafe_boot") and os.environ.get("_METALSAFE_PREFIX") == sys.prefix:
    sys.path.append(os.path.normpath(os.path.join(_FOLDER, "../../..")))  # an editable install needs a .pth file too
if importlib.util.find_spec("_metalsafe_boot"):  # or else the child is another environment's Python
    importlib.import_module("_metalsafe_boot").start()

# Python runs only the first module of this name, and Homebrew and Debian have their own.
_this = sys.modules.pop(__name__)
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
sys.modules.setdefault(__name__, _this)
