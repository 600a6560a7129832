"""The commit that results record."""

import json
import shutil
import subprocess

import pytest

from helpers import write_files
from mgdat_kit.utils.version import find_commit


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_checkout_reports_its_commit_and_a_nested_install_does_not(tmp_path):
    def run_git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    write_files(tmp_path, {"site-packages/module.py": "old"})
    run_git("init")
    run_git("add", ".")
    run_git("commit", "--no-gpg-sign", "-m", "Add a module")
    run_git("tag", "--no-sign", "-m", "Release", "v1")
    commit = run_git("rev-parse", "HEAD")
    assert find_commit(tmp_path) == commit
    assert find_commit(tmp_path / "site-packages") is None
    write_files(tmp_path, {"site-packages/module.py": "edited"})
    assert find_commit(tmp_path) == f"{commit}-dirty"


def test_git_url_install_reports_its_commit(tmp_path):
    origin = {"url": "https://example.org/mgdat", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    write_files(tmp_path, {"mgdat-1.0.dist-info/direct_url.json": json.dumps(origin)})
    assert find_commit(tmp_path) == "abc"
