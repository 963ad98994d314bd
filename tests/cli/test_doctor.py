"""`dlbench doctor`."""

from pytest_dlbench import cli
from pytest_dlbench.cli.doctor import diagnoses
from pytest_dlbench.cli.doctor.probes import NoiseProbe


def test_the_limit_that_noise_supports():
    taken = [NoiseProbe(ratio=1.03**sign, seconds=1.1**sign, waited=0.5) for sign in (1, -1) * 4]
    noise, busy = diagnoses.of_noise(taken)
    assert "about 10% side by side, and 55% from stored numbers" in noise.advice
    assert busy.text == "50% of samples waited for a core"


def test_the_doctor_survives_a_framework_that_crashes(tmp_path, monkeypatch, capsys):
    (tmp_path / "jax.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(diagnoses, "find_spec", lambda name: name in ("torch", "jax"))
    monkeypatch.setattr(diagnoses, "_NOISE_PROCESSES", 2)
    assert cli.main(["doctor"]) == 1
    said = " ".join(capsys.readouterr().out.split())
    for text in (
        "! jax its process was killed by SIGABRT",
        "tensorflow not installed",
        "FLOP/s",
        "a limit of",
    ):
        assert text in said
