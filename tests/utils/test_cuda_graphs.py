"""When graphs are captured, with a mock capture. tests/test_gpu.py tests real ones."""

import pytest
import torch

from mgdat_kit.utils import cuda_graphs


@pytest.fixture
def captured_sizes(monkeypatch):
    """The input size of each capture. Capturing an input of size 9 fails."""
    sizes = []

    class MockGraph:
        def __init__(self, function, inputs, sibling):
            sizes.append(len(inputs[0]))
            if sizes[-1] == 9:
                raise RuntimeError("operation not permitted\nwhen stream is capturing")
            self.replay = lambda inputs: function(*inputs)
            self.outputs = self.replay(inputs)

    monkeypatch.setattr(cuda_graphs, "can_capture", lambda inputs: True)
    monkeypatch.setattr(cuda_graphs, "CapturedGraph", MockGraph)
    return sizes


def run_sizes(mode, sizes):
    runner = cuda_graphs.CudaGraphRunner(torch.sum, mode)
    assert [runner(torch.ones(size)).item() for size in sizes] == sizes


def test_captures_each_recurring_shape_once(captured_sizes):
    run_sizes("auto", [1, 2] * 10 + [3] + [1] * 10)
    assert captured_sizes == [1, 2]


def test_off_captures_nothing(captured_sizes):
    run_sizes("off", [1] * 10)
    assert captured_sizes == []


def test_auto_logs_one_line_and_continues_after_a_failed_capture(captured_sizes, capsys):
    run_sizes("auto", [9] * 10 + [1] * 10)
    assert captured_sizes == [9]
    [line] = capsys.readouterr().err.splitlines()
    assert "continuing without graphs (operation not permitted)" in line


def test_on_raises_after_a_failed_capture(captured_sizes):
    with pytest.raises(RuntimeError, match="not permitted"):
        run_sizes("on", [9] * 10)
