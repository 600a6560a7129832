"""The exclusive lock on a directory."""

import errno

import pytest

from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.locking import acquire_lock


def test_a_directory_has_one_holder_at_a_time(tmp_path):
    for _ in range(2):  # The first iteration's lock must have been released.
        with acquire_lock(tmp_path):  # noqa: SIM117
            with pytest.raises(InputError, match="another process"), acquire_lock(tmp_path):
                pass


def test_a_file_system_without_locks_gives_a_warning(tmp_path, monkeypatch, capsys):
    def reject_lock(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", reject_lock)
    with acquire_lock(tmp_path):
        assert "cannot be locked" in capsys.readouterr().err
