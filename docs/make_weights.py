"""Redraw weights.png, the picture of the demo's weights."""

import runpy
from pathlib import Path

import pymc_newhyp as nh

docs = Path(__file__).parent
demo = runpy.run_path(str(docs.parent / "examples" / "demo.py"))
nh.plot_weights(demo["ensemble"]).savefig(docs / "weights.png", dpi=110)
