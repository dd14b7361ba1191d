"""Models as notebooks have them go through a function's life cycle.

`python -m benchmarks.gallery` runs the slow ones too.
"""

import pytest

from tests.known.gallery import GALLERY
from tests.known.life_cycle import live_through

SLOW = {"varying_slopes", "gp_latent", "structural", "mixture"}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("name", [name for name in GALLERY if name not in SLOW])
def test_life_cycle(name, tmp_path):
    live_through(GALLERY[name], tmp_path / "saved.nc")
