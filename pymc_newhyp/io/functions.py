"""What a saved file says of a hypothesis that is a function, which is then built anew."""

from dataclasses import replace
from typing import Any

from pymc_newhyp import hypothesis
from pymc_newhyp.data.rows import Store
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.io import table as table_group
from pymc_newhyp.io.netcdf import Variable
from pymc_newhyp.model.function.source import Source
from pymc_newhyp.model.reader import Reader


def record(source: Source) -> dict[str, Any]:
    return {
        "outcomes": source.recipe.outcomes,
        "first_columns": tuple(source.recipe.entry.call.frame),
        "columns": source.columns,
        "entered": source.entered,
        "first_row": source.first,
        "rows": source.table.count,
        "anchored": source.anchored,
        "independent": source.reading.axes is not None,
        "prior_mass": source.prior_mass,
    }


def resumed(model: Any, facts: Any, table: Table, filled: dict[str, Variable] | None) -> Reader:
    """`filled` has the rows that it entered on, if they lacked a column."""
    if not (facts and hypothesis.is_function(model)):
        then, now = ("a function", "a model") if facts else ("a model", "a function")
        raise NewhypError(
            f"it was saved as {then}, and is now {now}. Pass it as it was first given."
        )
    given, count = hypothesis.wrapped(model), Store({}, facts["entered"])
    columns = {n: x for n, x in table.columns.items() if n in facts["first_columns"]}
    first = replace(table, outcomes=count, columns=columns)
    lead = replace(table_group.unpack(filled), outcomes=count) if filled else None
    source = Source.entering(given.model, given.potentials, first, facts["outcomes"], lead)
    source = replace(
        source,
        table=table.head(facts["entered"]),
        columns=tuple(facts["columns"]),
        first=facts["first_row"],
        anchored=facts["anchored"],
        prior_mass=facts["prior_mass"] and tuple(facts["prior_mass"]),
    )
    if facts["rows"] > facts["entered"]:
        source = source.at(table.head(facts["rows"]), facts["independent"])
    return Reader.of_function(source)
