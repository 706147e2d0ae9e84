"""A build with the driver that every build uses, and without Dagster's history, which would take most of the time."""

import time

from mm_assets.compute.choice import runner_for, width_of
from mm_assets.compute.driver import Driver
from mm_assets.engine.progress import SILENT, Listener, spending
from mm_assets.engine.running import output_of
from mm_assets.engine.whole import run_whole
from mm_assets.planning.plan import make_plan
from mm_assets.publishing.dataset import is_published, publish
from mm_assets.publishing.record import published_warnings
from mm_assets.recipe import as_recipe
from mm_assets.report.summary import Tally
from mm_assets.stages import graph


def drive(recipe, models=None, runner=None, listener=SILENT, retry=False):
    """`models` replace the recipe's, by role."""
    start, recipe = time.perf_counter(), as_recipe(recipe)
    pipeline, storage = graph.pipeline(recipe), output_of(recipe)
    models, tally = {**pipeline.models(), **(models or {})}, Tally(pipeline)
    listener = Listener(tally, listener)
    planned = make_plan(pipeline, models, retry, listener)
    with Driver(pipeline, planned.plan, planned.pending, listener) as driver:
        runner = runner or runner_for(recipe.compute)
        for _ in driver.phases(lambda: run_whole(pipeline, planned.plan)):
            driver.run_phase(runner, models, width_of(recipe.compute))
    if not is_published(pipeline, storage, planned.plan, planned.states):
        with spending(listener, "publish"):
            publish(pipeline, storage)
    return tally.result(storage, time.perf_counter() - start, planned.plan, published_warnings(storage))
