"""Models that would give a wrong number in silence, and near misses that must work."""

import numpy as np
import pymc as pm
import pytest

import pymc_newhyp as nh
from tests.known.case import column
from tests.lines import FIRST, ROWS, SECOND, baked, exact_score, line, pair, refused, start

COUNTS = FIRST.assign(y=np.arange(40) % 5)


def model_of(mean, rows=FIRST, **options):
    with pm.Model(coords={"row": range(len(rows))}) as model:
        y = pm.Data("y", rows["y"], dims="row")
        pm.Normal("outcome", mean(rows), 1, observed=y, **options)
    return model


def outcome_of(observe):
    with pm.Model() as model:
        observe(pm.HalfNormal("scale"))
    return model


def slope_on(change, rows=FIRST):
    return model_of(lambda rows: pm.Normal("b") * change(column(rows, "x")), rows)


def with_potential(name):
    with line(FIRST) as model:
        pm.Potential(name, pm.logcdf(pm.Normal.dist(model["intercept"]), [1.0, 2.0]).sum())
    return model


def counts():
    return outcome_of(lambda rate: pm.Poisson("outcome", rate, observed=column(COUNTS, "y")))


TIED_TO_THEIR_ROWS = {
    "baked": (lambda: baked(FIRST, "x"), "baked in"),
    "baked_row": (lambda: baked(FIRST[:1], "x"), "baked in"),
    "centred": (lambda: slope_on(lambda x: x - x.mean()), "share its batch"),
    "centred_row": (lambda: slope_on(lambda x: x - x.mean(), FIRST[:1]), "share its batch"),
    "minimum": (lambda: slope_on(lambda x: x - x.min(), FIRST.sort_values("x")), "share its"),
    "prior": (
        lambda: model_of(lambda r: pm.Normal("b", 0, (x := column(r, "x")).std()) * x),
        "prior reads",
    ),
    "latent": (lambda: model_of(lambda r: pm.Normal("u", dims="row"), FIRST[:3]), "latent"),
    "latent_row": (lambda: model_of(lambda r: pm.Normal("u", dims="row"), FIRST[:1]), "latent"),
    "broadcast": (lambda: model_of(lambda r: pm.Normal("b") * pm.Data("x", [1.0])), "one value"),
    "walk": (
        lambda: outcome_of(
            lambda s: pm.GaussianRandomWalk(
                "y", 0, s, init_dist=pm.Normal.dist(), observed=FIRST["y"]
            )
        ),
        "lagged columns",
    ),
    "ar": (
        lambda: outcome_of(
            lambda s: pm.AR("y", [0.5], s, init_dist=pm.Normal.dist(), observed=FIRST["y"])
        ),
        "lagged columns",
    ),
}


@pytest.mark.parametrize("name", TIED_TO_THEIR_ROWS)
def test_a_model_tied_to_its_rows_starts_but_takes_no_others(name):
    build, message = TIED_TO_THEIR_ROWS[name]
    ens = start({name: build()})
    with refused(ens, f"'{name}'.*{message}"):
        ens.update(SECOND.assign(x=SECOND["x"] + 9))


def test_a_baked_model_is_scored_on_its_own_rows_once():
    ens = pair().add("baked", baked(FIRST, "x", "z"), replay=True)
    assert ens["baked"].log_score == pytest.approx(exact_score(FIRST, "x", "z"), abs=0.03)
    with refused(ens, "baked in"):
        ens.update(FIRST, allow_repeat=True)


@pytest.mark.filterwarnings("ignore:Data in")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: model_of(lambda r: pm.Flat("mean"), COUNTS), "improper"),
        (counts, "mass"),
        (lambda: line(COUNTS.assign(y=np.log1p(COUNTS["y"]))), "different outcomes.*LogNormal"),
        (lambda: line(COUNTS[:9]), "9 rows against 40"),
        (lambda: outcome_of(lambda s: pm.Normal("y", 0, s, observed=[1, np.nan])), "1 rows"),
        (lambda: with_potential("censoring"), "potentials={'censoring'"),
        (lambda: with_potential("priority"), "potentials={'priority'"),
        (lambda: "y ~ x", "pm.Model"),
    ],
)
def test_models_without_comparable_evidence_are_refused(build, message):
    with pytest.raises(nh.NewhypError, match=f"'bad'.*{message}"):
        start({"good": line(COUNTS), "bad": build()})


@pytest.mark.parametrize(("code", "message"), [(3, "3 levels"), (-1, "code -1"), (0.5, "whole")])
def test_codes_outside_the_groups_are_refused(code, message):
    rows = FIRST.assign(g=np.arange(40) % 3)
    ens = start({"a": model_of(lambda r: pm.Normal("u", shape=3)[column(r, "g")], rows)})
    with refused(ens, f"'a'.*{message}"):
        ens.update({"g": [0, code], "y": [0.1, 0.2]})


def test_counts_take_no_fraction_and_no_density_beside_them():
    ens = start({"a": counts()})
    with refused(ens, "'a'.*'y' has 1.5 in row 1"):
        ens.update({"y": [1, 1.5]})
    with refused(ens, "mass"):
        ens.add("b", line(COUNTS))


def test_one_column_cannot_feed_two_meanings():
    ens = start({"a": line(FIRST, "x"), "b": line(FIRST.assign(x=FIRST["x"] ** 2), "x")})
    with refused(ens, "'b'.*'x' holds other values"):
        ens.update(SECOND)


def test_a_model_that_cannot_draw_gives_no_forecast():
    def logp(value, scale):
        return pm.logp(pm.Normal.dist(0, scale), value)

    ens = start({"a": outcome_of(lambda s: pm.CustomDist("y", s, logp=logp, observed=FIRST["y"]))})
    with refused(ens, "'a'.*random="):
        ens.add("b", line(SECOND), strength=8)


def test_an_hsgp_takes_no_rows_outside_its_boundary():
    def process(rows):
        gp = pm.gp.HSGP(m=[4], L=[5.0], cov_func=pm.gp.cov.ExpQuad(1, 2.0))
        return gp.prior("f", column(rows, "x")[:, None])

    ens = start({"gp": model_of(process)})
    with refused(ens, "row 1.*boundary"):
        ens.update({"x": [0.0, 9.0], "y": [0.1, 0.2]})


@pytest.mark.parametrize("options", [{"shape": 40}, {"dims": "row"}])
def test_outcomes_of_fixed_length_resize_and_other_containers_stay(options):
    model = model_of(lambda rows: pm.Normal("mean", 0, pm.Data("z", 3.0)), **options)
    ens = start({"a": model}).update(ROWS[40:41]).update(ROWS[41:])
    assert ens["a"].log_score == pytest.approx(exact_score(ROWS), abs=0.03)


def test_a_discrete_latent_for_each_row_is_refused_before_any_sampling():
    with pm.Model() as model:
        pm.Normal("y", 2 * pm.Bernoulli("side", 0.5, shape=40), observed=np.linspace(-1, 3, 40))
    with pytest.raises(nh.NewhypError, match="'side'.*pm.Mixture"):
        nh.log_evidence(model)


def test_a_model_of_named_tensors_is_refused():
    import pymc.dims as pmd

    with pm.Model(coords={"row": range(2)}) as model:
        pmd.Normal("y", pmd.Normal("mu"), observed=pmd.Data("o", np.ones(2), dims=("row",)))
    with pytest.raises(nh.NewhypError, match="pymc.dims"):
        nh.log_evidence(model)


def test_an_icar_prior_with_a_free_scale_is_refused():
    with pm.Model() as model:
        areas = pm.ICAR("areas", W=1 - np.eye(3, dtype=int), sigma=pm.HalfNormal("scale"))
        pm.Normal("y", areas[pm.Data("area", [0, 1])], observed=[0.1, 0.2])
    with pytest.raises(nh.NewhypError, match=r"'areas'.*sigma \* pm.ICAR"):
        nh.log_evidence(model)


def test_an_outcome_at_a_pole_of_the_density_is_refused():
    model = outcome_of(lambda shape: pm.Beta("y", shape, 1, observed=[0.4, 0.0, 0.7]))
    with pytest.raises(nh.NewhypError, match="infinite at one of the outcomes"):
        nh.log_evidence(model, random_seed=1)
