import copy
import subprocess
import sys

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_newhyp import NewhypError, log_evidence
from pymc_newhyp.model.bambi.translation import translate

pytestmark = pytest.mark.filterwarnings(r"ignore:::bambi.*")


@pytest.fixture(autouse=True, scope="module")
def python_linker():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def make_rows(size, seed):
    rng = np.random.default_rng(seed)

    def labels(*levels):
        return rng.permutation(np.resize(levels, size))

    trials = rng.integers(3, 9, size)
    grades = ["low", "mid", "high"]
    return pd.DataFrame(
        {
            "y": rng.normal(1, 2, size),
            "x": rng.uniform(-1, 3, size),
            "z": rng.uniform(1, 2, size),
            "f": labels("b", "a", "c"),
            "g": labels("north", "south", "east", "west"),
            "site": labels(30, 10, 20),
            "n": trials,
            "k": rng.binomial(trials, 0.4),
            "positive": rng.gamma(3, 1, size) + 1,
            "share": rng.beta(2, 2, size),
            "bit": labels(0, 1),
            "flag": labels(True, False),
            "answer": labels("yes", "no"),
            "grade": pd.Categorical(labels(*grades), grades, ordered=True),
            "status": labels("none", "right", "left"),
            "floor": rng.uniform(0, 1, size),
        }
    )


OWN, NEW = make_rows(40, 0), make_rows(12, 1)


def model_of(formula, rows=OWN, aliases=None, **options):
    model = bmb.Model(bmb.Formula(*formula.split(";")), rows, **options)
    if aliases:
        model.set_alias(aliases)
    return model


def some_point(model):
    rng = np.random.default_rng(2)
    return {k: rng.normal(0, 0.2, np.shape(v)) for k, v in model.initial_point().items()}


def evaluate(model, outputs, point):
    function = pytensor.function(model.value_vars, outputs, on_unused_input="ignore")
    return function(*(point[value.name] for value in model.value_vars))


def row_log_likelihood(model, point):
    return evaluate(model, model.logp(model.observed_RVs, sum=False), point)[0]


def posterior_at(model, point):
    variables = model.free_RVs + model.deterministics
    values = evaluate(model, model.replace_rvs_by_values(variables), point)
    dims = {v.name: model.named_vars_to_dims.get(v.name, ()) for v in variables}
    return xr.Dataset(
        {
            v.name: (("chain", "draw", *dims[v.name]), value[None, None])
            for v, value in zip(variables, values, strict=True)
        },
        {"chain": [0], "draw": [0]} | {d: list(model.coords[d]) for v in dims.values() for d in v},
    )


def assert_same_values(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-12, strict=True)


def held_values(translation):
    return {data.name: data.get_value() for data in translation.model.data_vars}


WIDE = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=2))
PROPER = {
    "Intercept": bmb.Prior("Normal", mu=0, sigma=3),
    "x": bmb.Prior("Laplace", mu=0, b=1),
    "sigma": bmb.Prior("Exponential", lam=1),
}
CASES = [
    ("y ~ 1", {}),
    ("y ~ x * f + np.log(z) + flag", {}),
    ("y ~ 0 + f + scale(x):f + center(z)", {"family": "t"}),
    ("y ~ bs(x, df=4) + poly(z, 2) + S(f)", {"center_predictors": False}),
    ("y ~ x + (x | g) + (0 + f | site)", {}),
    ("y ~ (1 | g:answer)", {"noncentered": False, "priors": {"group_specific": WIDE}}),
    ("y ~ x; sigma ~ z + (1 | g)", {}),
    (
        "y ~ f + (1 | g)",
        {"aliases": {"y": "out", "Intercept": "a", "f": "b", "1|g": "u", "sigma": "s"}},
    ),
    ("y ~ hsgp(x, m=5, c=2)", {}),
    ("y ~ 0 + hsgp(x, z, m=3, c=3, iso=False, centered=True)", {}),
    ("np.log(positive) ~ x", {"priors": {"sigma": 2.0}}),
    ("bit ~ x", {"family": "bernoulli", "link": "probit"}),
    ("flag ~ x", {"family": "bernoulli"}),
    ("answer ~ x", {"family": "bernoulli"}),
    ("f[c] ~ x", {"family": "bernoulli"}),
    ("p(k, n) ~ x", {"family": "binomial"}),
    ("p(k, 9) ~ 1", {"family": "beta_binomial"}),
    ("k ~ x + offset(np.log(n))", {"family": "poisson"}),
    ("k ~ site", {"family": "negativebinomial", "categorical": "site"}),
    ("positive ~ x", {"family": "gamma", "link": "log"}),
    ("share ~ x", {"family": "beta"}),
    ("f ~ x + g + (z | site)", {"family": "categorical"}),
    ("f ~ 1", {"family": "categorical"}),
    ("grade ~ x + f", {"family": "cumulative"}),
    ("grade ~ x", {"family": "sratio"}),
    ("censored(y, status) ~ x", {}),
    ("truncated(positive, floor, 50) ~ x", {}),
    ("constrained(positive, lb=0) ~ x", {"auto_scale": False, "priors": PROPER}),
]


def bambi_log_likelihood(spec, posterior, rows):
    """Bambi's predicted parameters, put into SciPy where its own log likelihood falls short."""
    groups_last = posterior.transpose(..., *(d for d in posterior.dims if "__factor_dim" in d))
    tree = xr.DataTree.from_dict({"posterior": groups_last})  # as fit() lays them out
    response = spec.response_term
    bounded = response.is_censored or response.is_truncated or response.is_constrained
    if not (response.categorical or bounded):
        tree = spec.compute_log_likelihood(tree, data=rows, inplace=False)
        return tree["log_likelihood"][response.alias or response.name].values[0, 0]

    predicted = spec.predict(tree, data=rows, inplace=False)["posterior"].dataset
    predicted = predicted.isel(chain=0, draw=0)
    if response.categorical:
        p, labels = predicted["p"], rows[response.name].to_numpy()
        if p.ndim == 1:
            return np.log(np.where(labels == response.success, p, 1 - p))
        return np.log(p.sel({p.dims[1]: xr.DataArray(labels, dims="__obs__")})).values
    normal = stats.norm(predicted["mu"].values, predicted["sigma"].values)
    if response.is_censored:
        sides = [rows["status"] == "left", rows["status"] == "right"]
        return np.select(
            sides, [normal.logcdf(rows.y), normal.logsf(rows.y)], normal.logpdf(rows.y)
        )
    lower, upper = (rows.floor, 50) if response.is_truncated else (0, np.inf)
    return normal.logpdf(rows.positive) - np.log(normal.cdf(upper) - normal.cdf(lower))


@pytest.mark.parametrize(("formula", "options"), CASES, ids=[case[0] for case in CASES])
def test_matches_bambi_on_its_own_and_held_out_rows(formula, options, monkeypatch):
    spec = model_of(formula, **options)
    translation = translate(spec)
    model, point = translation.model, some_point(translation.model)
    (observed,) = model.observed_RVs
    outcome = model.rvs_to_values[observed]
    if outcome.owner:  # PyMC widens every integer container that is observed
        assert isinstance(outcome.owner.op.scalar_op, pytensor.scalar.Cast)
        (outcome,) = outcome.owner.inputs
    assert outcome is model[f"{observed.name}:observed"]
    assert_same_values(translation.prepare(OWN), held_values(translation))

    # Bambi passes drop_first, which PyMC no longer takes.
    hsgp = pm.gp.HSGP
    monkeypatch.setattr(pm.gp, "HSGP", lambda drop_first, **kwargs: hsgp(**kwargs))
    spec.build()
    original = spec.backend.model
    same_point = {name.replace("_centered", ""): value for name, value in point.items()}
    assert observed.name == original.observed_RVs[0].name
    np.testing.assert_allclose(
        evaluate(model, model.logp(), point), evaluate(original, original.logp(), same_point)
    )

    posterior = posterior_at(model, point)
    expected = bambi_log_likelihood(spec, posterior, NEW)
    log_likelihood = pytensor.function(
        model.value_vars, model.logp([observed], sum=False)[0], on_unused_input="ignore"
    )
    for rows in (slice(None), slice(3, 4)):
        pm.set_data(translation.prepare(NEW[rows]), model=model)
        np.testing.assert_allclose(log_likelihood(**point), expected[rows])


@pytest.mark.parametrize(
    ("formula", "family"), [("y ~ x + f + (f | g); sigma ~ z", "t"), ("f ~ x + g", "categorical")]
)
def test_reports_the_variables_that_fit_reports(formula, family):
    spec = model_of(formula, family=family)
    spec.build()
    model = translate(spec).model
    ours = posterior_at(model, some_point(model))
    centered = {n: n.removesuffix("_centered") for n in ours if n.endswith("_centered")}
    sampled = ours.drop_vars(centered.values()).rename(centered)
    tree = xr.DataTree.from_dict({"posterior": sampled})
    reported = spec.backend._clean_results(tree, False, False)["posterior"].dataset

    original = spec.backend.model
    names = {v.name for v in original.unobserved_RVs} - set(spec.conditional_parameters)
    assert set(ours) - set(centered) == names
    for name in names:
        dims = tuple(original.named_vars_to_dims.get(name, ()))
        assert ours[name].dims[2:] == dims
        assert all(model.coords[dim] == original.coords[dim] for dim in dims)
        xr.testing.assert_allclose(ours[name], reported[name].transpose(*ours[name].dims))


def test_potentials_read_the_intercept_that_bambi_gives_them():
    spec = model_of("y ~ x", potentials=[(("Intercept", "x"), lambda a, b: -((a - b) ** 2))])
    model = translate(spec).model
    point = some_point(model)
    expected = -((point["Intercept_centered"] - point["x"]) ** 2)
    np.testing.assert_allclose(evaluate(model, model.potentiallogp, point), expected)


def test_leaves_the_users_model_and_context_alone():
    rows = OWN.copy()
    spec = model_of("f ~ x + g + (1 | site)", rows, family="categorical")
    terms = spec.parameters["p"].terms
    before = str(spec), copy.deepcopy(terms["g"].prior.args)
    with pm.Model("outer") as outer:
        translation = translate(spec)
    translation.prepare(NEW)
    assert not spec.built and spec.backend is None and not outer.named_vars
    assert str(spec) == before[0]
    assert_same_values(terms["g"].prior.args, before[1])
    assert "Intercept" in translation.model.named_vars
    pd.testing.assert_frame_equal(rows, OWN)


def test_equal_arrays_keep_containers_of_their_own():
    rows = OWN.assign(k=OWN.n, m=OWN.n)
    prepare = translate(model_of("p(k, n) ~ offset(m)", rows, family="binomial")).prepare
    values = prepare(pd.DataFrame({"k": [1], "n": [2], "m": [3]}))
    assert {name: value.item() for name, value in values.items()} == {
        "p:offset": 3,
        "p(k, n):trials": 2,
        "p(k, n):observed": 1,
    }


def test_sparse_dot_is_the_same_model(monkeypatch):
    monkeypatch.setattr(bmb.config, "SPARSE_DOT", True)
    spec = model_of("y ~ (f | g)")
    model = translate(spec).model
    spec.build()
    point = some_point(model)
    np.testing.assert_allclose(
        row_log_likelihood(model, point), row_log_likelihood(spec.backend.model, point)
    )


def test_importing_the_adapter_does_not_import_bambi():
    code = "import sys, pymc_newhyp.model.bambi.translation; sys.exit('bambi' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("formula", "family", "expected"),
    [
        ("answer ~ x", "bernoulli", {"answer": ["yes", "no"]}),
        ("answer[yes] ~ x", "bernoulli", {"answer": ["no", "yes"]}),
        ("f[c] ~ x", "bernoulli", {"f": ["not c", "c"]}),
        ("f ~ x", "categorical", {"f": ["a", "b", "c"]}),
        ("grade ~ x", "cumulative", {"grade": ["low", "mid", "high"]}),
        ("flag ~ x", "bernoulli", {}),
    ],
)
def test_levels_label_the_codes(formula, family, expected):
    assert translate(model_of(formula, family=family)).levels == expected


@pytest.mark.parametrize(
    ("formula", "family", "columns", "expected"),
    [
        ("y ~ 1", "gaussian", [], {}),
        ("p(k, n) ~ 1", "binomial", ["n"], {"trials": NEW.n}),
        ("truncated(positive, floor, 50) ~ 1", "gaussian", ["floor"], {"lower": NEW.floor}),
        ("censored(y, status) ~ 1", "gaussian", [], {"lower": -np.inf, "upper": np.inf}),
    ],
)
def test_rows_without_outcomes_can_be_drawn(formula, family, columns, expected):
    translation = translate(model_of(formula, family=family))
    (observed,) = translation.model.observed_RVs
    values = translation.prepare(NEW[columns])
    assert set(values) == set(held_values(translation)) - {f"{observed.name}:observed"}
    for name, value in expected.items():
        np.testing.assert_array_equal(values[f"{observed.name}:{name}"], value)
    pm.set_data(values, model=translation.model)
    assert pm.draw(observed, random_seed=0).shape == (len(NEW),)


@pytest.fixture(scope="module")
def mixed():
    formula = "f ~ scale(x) + C(grade) + binary(answer, 'yes') + I(n ** 3) + flag + (z | site) + g"
    return translate(model_of(formula, family="categorical"))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    positions=st.lists(st.integers(0, len(OWN) - 1), max_size=4),
    text=st.sampled_from([object, "string", "category", "reversed"]),
    integer=st.sampled_from(["int8", "Int64", float, object, "category"]),
    flag=st.sampled_from(["boolean", int, object]),
)
def test_any_rows_in_any_types_code_as_they_did(mixed, positions, text, integer, flag):
    rows = OWN.iloc[positions, ::-1].astype({"n": integer, "site": integer, "flag": flag})
    for name in ("f", "g", "grade", "answer"):
        backwards = pd.CategoricalDtype(["unused", *sorted(set(OWN[name]))[::-1]], ordered=True)
        rows[name] = rows[name].astype(object).astype(backwards if text == "reversed" else text)
    expected = {name: value[positions] for name, value in held_values(mixed).items()}
    assert_same_values(mixed.prepare(rows), expected)


def with_value(column, value):
    rows = NEW.astype({column: object})
    rows.loc[5, column] = value
    return rows.set_axis(rows.index[::-1])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_value("g", "up"), "Row 5 .* 'up' for 'g'"),
        (with_value("f", "d"), "Row 5 .* 'd' for 'f'"),
        (with_value("grade", "top"), r"Row 5 .* 'top' for 'C\(grade\)'"),
        (with_value("site", 40), "Row 5 .* 40 for 'site'.*pd.Categorical"),
        (with_value("x", np.nan), "'x' has a missing value in row 5"),
        (with_value("f", None), "'f' has a missing value in row 5"),
        (with_value("x", "1.5"), "'x' held numbers .* row 5 .* '1.5'"),
        (with_value("z", np.inf), "'z' is inf in row 5"),
        (NEW.drop(columns="z"), "no column 'z'"),
        (pd.concat([NEW, NEW[["z"]]], axis=1), "2 columns named 'z'"),
    ],
)
def test_bad_rows_are_refused_by_column_and_row(mixed, monkeypatch, rows, message):
    monkeypatch.setattr("formulae.config.EVAL_UNSEEN_CATEGORIES", "silent")
    with pytest.raises(NewhypError, match=message):
        mixed.prepare(rows)


@pytest.mark.parametrize(
    ("formula", "family", "rows", "message"),
    [
        ("y ~ np.log(z)", "gaussian", with_value("z", -1), r"log\(z\)' is nan in row 5"),
        ("y ~ f/x", "gaussian", NEW, "Write the terms out"),
        ("k ~ x", "poisson", with_value("k", 2.5), "'k' is 2.5 in row 5 .* whole"),
        ("p(k, n) ~ x", "binomial", with_value("k", 99), "row 5 .* greater than"),
        ("p(k, n) ~ x", "binomial", NEW[["x"]], "no column 'n'"),
        ("censored(y, status) ~ x", "t", with_value("status", "interval"), "row 5 .* status"),
        ("censored(y, status) ~ x", "t", NEW[["x", "y"]], "no column 'status'"),
        ("y ~ hsgp(x, m=5, c=2)", "gaussian", with_value("x", 99), "row 5 .* larger c"),
    ],
)
def test_values_that_the_model_cannot_take_are_refused(formula, family, rows, message):
    prepare = translate(model_of(formula, family=family)).prepare
    with pytest.raises(NewhypError, match=message):
        prepare(rows)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ I(x - np.mean(x))",
        "y ~ I(x - np.min(x))",
        "y ~ np.cumsum(x)",
        "y ~ (0 + I(x - np.median(x)) | g)",
        "I(y - np.mean(y)) ~ x",
        "y ~ I(x * outside)",
    ],
)
def test_transforms_that_depend_on_the_batch_are_refused(formula):
    prepare = translate(model_of(formula, extra_namespace={"outside": OWN.z.to_numpy()})).prepare
    for rows in (NEW, OWN):
        with pytest.raises(NewhypError, match="which rows share a batch"):
            prepare(rows)


@pytest.mark.parametrize("ordered", [False, True])
def test_groups_may_come_late(ordered):
    groups = pd.CategoricalDtype(["centre", "west", "east", "north", "south"], ordered)
    translation = translate(model_of("y ~ 0 + (x | g)", OWN.astype({"g": groups})))
    model, point = translation.model, some_point(translation.model)
    rows = with_value("g", "centre")
    pm.set_data(translation.prepare(rows), model=model)
    at = posterior_at(model, point).squeeze().sel(g__factor_dim=rows.g.to_numpy())
    expected = stats.norm.logpdf(rows.y, at["1|g"] + at["x|g"] * rows.x.to_numpy(), at["sigma"])
    np.testing.assert_allclose(row_log_likelihood(model, point), expected)


def test_a_prior_that_ties_groups_together_gains_no_groups():
    rows = OWN.assign(g=pd.Categorical(OWN.g, ["centre", *sorted(set(OWN.g))]))
    prior = bmb.Prior("ZeroSumNormal", sigma=bmb.Prior("HalfNormal", sigma=1))
    translation = translate(model_of("y ~ (1 | g)", rows, priors={"1|g": prior}, noncentered=False))
    assert len(translation.model.coords["g__factor_dim"]) == 4
    with pytest.raises(NewhypError, match="ordered=True"):
        translation.prepare(with_value("g", "centre"))


def test_table_holds_the_rows_that_bambi_kept():
    rows = OWN.assign(x=OWN.x.mask(OWN.index == 3), z=np.nan).set_axis([0] * len(OWN))
    table = translate(model_of("y ~ x", rows, dropna=True)).table
    np.testing.assert_array_equal(table.y, OWN.y.drop(3))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("weighted(y, z) ~ x", {}, "no evidence"),
        ("k ~ x", {"family": "binomial"}, r"Check that its build\(\)"),
        ("truncated(positive, 0) ~ x", {}, "prior of 'sigma' has sigma=nan"),
        ("y ~ hsgp(x, by=f, m=4, c=2)", {}, "uses `by`"),
        ("counts(k, n) ~ x", {"family": "multinomial"}, "several values per row"),
        ("censored(floor, z, status) ~ x", {}, "interval censoring"),
        ("positive ~ x", {"family": "poisson"}, "row 0 of the model's data.*whole"),
        ("y ~ x", {"potentials": [("mu", lambda mu: -mu.sum())]}, "potential reads 'mu'"),
        (
            "y ~ x; sigma ~ z",
            {"rows": OWN.assign(z=OWN.z.mask(OWN.index == 3)), "dropna": True},
            "Drop the incomplete rows",
        ),
    ],
)
def test_unsupported_models_are_refused(formula, options, message):
    with pytest.raises(NewhypError, match=message):
        translate(model_of(formula, **options))


@pytest.mark.parametrize("family", ["cumulative", "sratio"])
def test_an_ordinal_level_with_no_rows_is_named_and_the_advice_works(family):
    rng = np.random.default_rng(0)
    grades = pd.Categorical(rng.choice([1, 2, 4], 40), [1, 2, 3, 4], ordered=True)
    rows = pd.DataFrame({"x": rng.normal(size=40), "y": grades})
    with pytest.raises(NewhypError, match=r"\['3'\] have none.*remove_unused_categories"):
        log_evidence(bmb.Model("y ~ x", rows, family=family))
    rows["y"] = rows["y"].cat.remove_unused_categories()
    assert -60 < log_evidence(bmb.Model("y ~ x", rows, family=family), random_seed=1).value < -40
