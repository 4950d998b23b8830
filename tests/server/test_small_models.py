"""Without differential privacy, at most a quarter as many numbers as parameters are released of a client."""

import pytest
import torch

import fedveil
from fedveil_core.storage.files import read_records
from support.rare_class import FEATURES, rows_of

QUICK = {"rounds": 2, "encryption.workers": 0, "evaluation.baselines": False}


def simulate(folder, parameters, settings=None):
    """A linear model of 18 parameters, and others that it does not use."""
    model = torch.nn.Linear(FEATURES, 2)
    model.spare = torch.nn.Parameter(torch.zeros(parameters - 18))
    *sites, validation = (rows_of([36, 4], seed) for seed in range(6))
    fedveil.simulate(model, sites, validation, validation, config=QUICK | (settings or {}), out=folder)
    return read_records(folder / "rounds.jsonl")[-1]


def test_a_model_of_a_few_dozen_parameters_is_refused_with_advice_that_works(tmp_path):
    with pytest.raises(fedveil.InputError, match="much of a model of 36 parameters") as refusal:
        simulate(tmp_path / "refused", 36)
    assert str(refusal.value).endswith(
        'Use aggregation.rule = "fedavg", or aggregation.rule = "median", or dp.mechanism = "dp-sgd" and '
        "dp.epsilon = 3. Or use a model of 48 parameters or more, or accept the leak with "
        "encryption.allow_small_model = true."
    )
    ways = [
        {"aggregation.rule": "fedavg"},
        {"aggregation.rule": "median"},
        {"encryption.allow_small_model": True},
    ]
    for at, settings in enumerate([*ways, {"dp.mechanism": "dp-sgd", "dp.epsilon": 3}]):
        assert simulate(tmp_path / str(at), 36, settings)["kept"] is None
    with pytest.raises(fedveil.InputError, match="47 parameters"):
        simulate(tmp_path / "nearly", 47)


@pytest.mark.parametrize(
    ("parameters", "coordinates", "peers"), [(68, 2, 4), (67, 0, 4), (63, 2, 0), (48, 0, 0)]
)
def test_a_smaller_model_spares_fewer_plane_coordinates_and_cosines(tmp_path, parameters, coordinates, peers):
    record = simulate(tmp_path, parameters)
    assert record["kept"] is None and ("error_point" in record["clients"]["client-1"]) == bool(coordinates)
    entries = [entry for entry in read_records(tmp_path / "disclosures.jsonl") if entry["round"] == 2]
    products = sum(
        entry["numbers"]["server"]
        for entry in entries
        if entry["client"] == "client-1" and "products" in entry["kind"]
    )
    # The others are the correction, its sketch, and the course.
    assert products == coordinates + 1 + 8 + 1
    assert any(entry["kind"] == "distances" for entry in entries) == bool(peers)
    assert products + peers + 1 <= parameters / 4  # With the norm.
