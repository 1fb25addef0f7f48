import os

from shoal.cluster.daemon import logs


def test_a_file_keeps_its_end_and_its_writer(tmp_path):
    path = tmp_path / "worker.out"
    with path.open("ab", buffering=0) as writer:
        writer.write(b"old\n" * (2 << 20) + b"latest\n")
        logs.trim_folder(tmp_path)
        writer.write(b"next\n")
    assert path.read_bytes().endswith(b"old\nlatest\nnext\n")
    assert path.stat().st_size == logs.KEPT_BYTES + 5


def test_the_oldest_files_go_unless_they_are_open(tmp_path):
    for number in range(logs.MAX_FILES + 3):
        (tmp_path / str(number)).touch()
        os.utime(tmp_path / str(number), (number, number))
    with (tmp_path / "1").open():
        logs.trim_folder(tmp_path)
    assert {int(path.name) for path in tmp_path.iterdir()} == {1, *range(4, logs.MAX_FILES + 3)}
