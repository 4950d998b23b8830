from fedveil._deploy.kit import TEST
from support.parties import make_kits, results, start


def test_a_server_without_test_rows_measures_on_its_validation_rows(tmp_path):
    kits = make_kits(tmp_path, {"clients": 1, "rounds": 1})
    (kits / "server" / TEST).unlink()
    summary, _ = results(start(kits, "server", "client-1"))
    metrics = summary["metrics"]
    assert (summary["test_accuracy"], metrics["measured_on"]) == (None, "validation")
    assert metrics["accuracy"] == summary["validation_accuracy"]
    assert metrics["rows"] == {"malignant": 33, "benign": 55}
