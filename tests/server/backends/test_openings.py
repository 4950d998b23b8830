"""How the server has a weighted sum opened, by what its key holder offers."""

import pytest

from support.harness import Recorder, Trial

pytestmark = pytest.mark.usefixtures("shared_keys")


@pytest.mark.parametrize(("revision", "method", "warnings"), [(1, "OpenMaskedSum", 0), (0, "OpenSum", 1)])
def test_the_uniform_mask_is_used_unless_the_key_holder_is_too_old_for_it(
    tmp_path, monkeypatch, caplog, revision, method, warnings
):
    monkeypatch.setattr("fedveil_crypto.keyholder.service.REVISION", revision)
    recorder, settings = Recorder(), {"clients": 3, "rounds": 2, "data.partition": "iid"}
    trial = Trial(tmp_path, settings, recorder).run()
    twin = Trial(tmp_path, settings | {"encryption.scheme": "none"}).replay(recorder).run()
    assert [called for _, called, _, _ in recorder.messages if called.startswith("Open")] == [method] * 2
    assert trial.model == pytest.approx(twin.model, abs=1e-4)
    assert caplog.text.count("a forged upload can pass") == warnings
