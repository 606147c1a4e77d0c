import pytest


@pytest.fixture
def sim(simulator, tmp_path, monkeypatch):
    """An empty current folder, and a simulator that serves `sim/` and `lab/` and always says 3."""
    monkeypatch.chdir(tmp_path)
    sim = simulator(answer="Odd. <score>3</score>")
    sim.env()
    sim.env("lab")
    return sim
