"""What a rank tells its launcher between steps."""

from autotune_worker.launch import progress
from autotune_worker.launch.progress import Progress


def test_the_last_whole_note_is_read_from_a_file_that_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_file", file := tmp_path / "progress")
    assert progress.read(file) == Progress()
    progress.note(Progress("in step 1"))
    inode = file.stat().st_ino
    progress.note(last := Progress("in step\n2", 0.5, 1))
    with file.open("a") as unfinished:
        unfinished.write('["in st')
    assert (progress.read(file), file.stat().st_ino) == (last, inode)
