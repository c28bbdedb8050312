import os

import pytest

from lampwork.system.atomic_files import write_files


@pytest.mark.posix
def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(0o600)
    link.symlink_to(real)
    write_files({link: b"new"})
    assert link.is_symlink() and real.read_bytes() == b"new"
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "name", ["missing/second", "folder", pytest.param("pipe", marks=pytest.mark.posix)]
)
def test_a_failure_names_the_file_and_changes_nothing(tmp_path, name):
    (first := tmp_path / "first").write_bytes(b"old")
    (tmp_path / "folder").mkdir()
    if name == "pipe":
        os.mkfifo(tmp_path / "pipe")
    before = os.listdir(tmp_path)
    with pytest.raises(OSError, match=os.path.basename(name)):
        write_files({first: b"new", tmp_path / name: b"new"})
    assert first.read_bytes() == b"old"
    assert sorted(os.listdir(tmp_path)) == sorted(before)
