"""Copying data to a node's disk."""

from pathlib import Path

from dccbench.cluster.staging import stage


def test_each_form_of_one_data_set_is_found_where_it_was_staged(tmp_path):
    folder, disk, fingerprint = tmp_path / "unpacked", str(tmp_path / "disk"), "f" * 64
    archives = [tmp_path / "python.tar.gz", tmp_path / "binary.tar.gz"]
    folder.mkdir()
    for file in (folder / "train", *archives):
        file.write_text(file.name)

    for _ in range(2):
        assert Path(stage(str(archives[0]), disk, fingerprint)).read_text() == "python.tar.gz"
        assert Path(stage(str(folder), disk, fingerprint), "train").read_text() == "train"
        assert Path(stage(str(archives[1]), disk, fingerprint)).read_text() == "binary.tar.gz"
