"""Training curves in TensorBoard's event files."""

from fsa_train.train.curves import CurveWriter, read_curves


def test_a_resumed_run_replaces_its_repeated_epoch_after_a_partial_write(tmp_path):
    killed_writer = CurveWriter(tmp_path)
    for epoch in (1, 2, 3):
        killed_writer.add_scalars({"seconds_of_audio/loss": 9.0}, 1000 * epoch)
        killed_writer.add_scalars({"epoch/dev_objective": 10.0 * epoch}, epoch)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    assert read_curves(tmp_path) == {"dev objective": {1: 10, 2: 20}}

    resumed_writer = CurveWriter(tmp_path)
    for epoch in (2, 3):
        resumed_writer.add_scalars({"epoch/dev_objective": float(epoch)}, epoch)
    assert read_curves(tmp_path) == {"dev objective": {1: 10, 2: 2, 3: 3}}


def test_a_missing_directory_has_no_curves(tmp_path):
    assert read_curves(tmp_path / "missing") == {}
