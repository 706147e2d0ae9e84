"""A team's own code location, with ours merged into it. Its recipes are in $TEAM_FOLDER."""

import os
from pathlib import Path

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq

from mm_assets import build_definitions
from tests.orchestration.encoders import RESOURCES


class Catalog(dg.ConfigurableResource):
    table: str


class TableWriter(dg.ConfigurableIOManager):
    """Takes only tables, as a warehouse's does."""

    path: str

    def handle_output(self, context, table):
        pq.write_table(table, self.path)

    def load_input(self, context):
        raise NotImplementedError


@dg.asset(key=["catalog", "clips"])
def clips(compute: Catalog) -> pa.Table:
    rows = pq.read_table(compute.table).to_pylist()
    return pa.Table.from_pylist([rows[0] | {"caption": "from the catalog"}, *rows[1:]])


def team_definitions(table):
    resources = {"compute": Catalog(table=str(table)), "io_manager": TableWriter(path=str(table))}
    return dg.Definitions(assets=[clips], resources=resources, executor=dg.multiprocess_executor)


@dg.definitions
def defs():
    folder = Path(os.environ["TEAM_FOLDER"])
    recipes = {path.parent.name: path for path in folder.glob("*/recipe.yaml")}
    held = build_definitions(recipes.pop("held"), RESOURCES, pool="held")
    ours = build_definitions(recipes.values(), RESOURCES)
    return dg.Definitions.merge(team_definitions(folder / "downstream" / "rows.parquet"), ours, held)
