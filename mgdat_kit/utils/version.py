"""The versions that produced a result."""

import importlib.metadata
import json
import shutil
import subprocess
from pathlib import Path

VERSION = "0.3.0"


def find_commit(package_parent: Path = Path(__file__).parents[2]) -> str | None:
    """Return the commit of the checkout or `pip install git+URL` in `package_parent`, or None.

    A checkout with uncommitted changes to tracked files gets the suffix "-dirty".
    """
    if (package_parent / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        process = subprocess.run(command, cwd=package_parent, capture_output=True, text=True)
        return process.stdout.strip() or None
    for distribution in importlib.metadata.distributions(name="mgdat", path=[str(package_parent)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")  # PEP 610
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def get_version_info() -> dict[str, str | None]:
    """Return the `version` entry of a results file."""
    return {"mgdat": VERSION, "commit": find_commit(), "torch": importlib.metadata.version("torch")}
