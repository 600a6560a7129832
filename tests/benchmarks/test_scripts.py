import pytest

from helpers import ROOT, run_script

SCRIPTS = [
    path for path in sorted(ROOT.glob("benchmarks/*.py")) if "__main__" in path.read_text("utf-8")
]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_every_benchmark_starts_from_any_directory(script, tmp_path):
    process = run_script(script, "--help", cwd=tmp_path)
    assert process.returncode == 0 and process.stdout.startswith("usage:"), process.stderr
