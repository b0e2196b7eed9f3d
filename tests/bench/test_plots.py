import pytest
from matplotlib.image import imread

from forerun.bench.compare import Result
from forerun.bench.plots import plot_spec

RESULT = Result(80.0, 160.0, 2.0, 1.1, True, 3.0, 100.0, [0.8, 0.7, 0.6], True)


@pytest.mark.parametrize("sides", [1, 2, 5])
@pytest.mark.parametrize("settings", [1, 3, 8])
def test_nothing_runs_off_the_picture(tmp_path, sides, settings):
    families = dict.fromkeys(["edit", "refactor", "qa", "code", "prose", "math", "all"], RESULT)
    results = {" ".join([f"dspark_confidence=0.{side}5"] * settings): families for side in range(sides)}
    plot_spec(tmp_path / "a.png", "plain", results, ["a caption"])
    pixels = imread(tmp_path / "a.png")
    assert (pixels[:, [0, -1]] == 1).all() and (pixels[[0, -1]] == 1).all()
