import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from lampwork.system import disk_cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(key, fresh):
    if (content := disk_cache.fetch(name := disk_cache.digest(key))) is None:
        disk_cache.store(name, content := fresh)
    return content


def test_each_key_has_its_own_private_entry(root):
    assert [fetch(["a", "b"], b"1"), fetch(["ab"], b"2"), fetch(["a", "b"], b"3")] == [
        b"1",
        b"2",
        b"1",
    ]
    if os.name == "posix":
        assert not any(path.stat().st_mode & 0o077 for path in [root, *root.rglob("*")])


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        pytest.param(lambda path: path.chmod(0o666), marks=pytest.mark.posix),
    ],
)
def test_a_doubtful_entry_is_replaced(root, damage):
    fetch(["key"], b"old")
    damage(*root.glob("*/*"))
    assert fetch(["key"], b"new") == fetch(["key"], b"newer") == b"new"


def test_an_unusable_directory_only_loses_the_caching(root):
    root.write_text("not a directory")
    assert [fetch(["key"], b"1"), fetch(["key"], b"2")] == [b"1", b"2"]


def test_a_write_that_fails_leaves_nothing_behind(root):
    fetch(["key"], b"1")
    (path,) = root.glob("*/*")
    path.unlink()
    path.mkdir()
    assert fetch(["key"], b"2") == b"2"
    assert [*root.glob("*/*")] == [path]


def test_the_least_recently_used_go_first(root, monkeypatch):
    monkeypatch.setattr(disk_cache, "FOLDERS", 1)
    monkeypatch.setattr(disk_cache, "SIZE_LIMIT", 25_000)
    for name in "abac":
        for path in root.glob("*/*"):
            os.utime(path, (0, path.stat().st_mtime - 10))
        fetch([name], bytes(10_000))
    assert [len(fetch([name], b"")) for name in "acb"] == [10_000, 10_000, 0]


def test_concurrent_writers(root):
    def fetch_all(_):
        return all(fetch([str(n)], bytes([n]) * 9000) == bytes([n]) * 9000 for n in range(40))

    with ThreadPoolExecutor(4) as writers:
        assert all(writers.map(fetch_all, range(4)))
    assert len(list(root.glob("*/*"))) == 40


@pytest.mark.linux
def test_the_usual_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("LAMPWORK_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert disk_cache.directory() == tmp_path / ".cache/lampwork"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert disk_cache.directory() == tmp_path / "other/lampwork"


@pytest.mark.posix
def test_a_user_with_no_home_has_no_cache(monkeypatch, tmp_path):
    for name in ("LAMPWORK_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert fetch("key", fresh=b"code") == b"code"
    assert not list(tmp_path.iterdir())
