"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import dataclasses
import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mm_assets.cli import texts
from mm_assets.cli.diff import diff as diff_versions
from mm_assets.cli.output import Printer, command, tell
from mm_assets.cli.show import show as show_dataset

if TYPE_CHECKING:
    from mm_assets.report.summary import BuildResult

app = typer.Typer(
    help="make for multimodal training data: from a table of media and captions to shards that a trainer reads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class TaskName(StrEnum):
    diffusion = "diffusion"
    clip = "clip"
    control = "control"
    conversation = "conversation"


class TrainerName(StrEnum):
    automodel = "automodel"
    fastvideo = "fastvideo"


Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="The recipe's YAML file.")]
DatasetPath = Annotated[str, typer.Argument(metavar="DATASET", help="An output, its current, or its versions/N.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mm-assets {version('mm-assets')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="By default demo, or demo-TASK.")] = None,
    task: Annotated[TaskName, typer.Option(help="The kind of dataset.")] = TaskName.diffusion,
    build: Annotated[bool, typer.Option(help="Build it too.")] = True,
    as_json: Json = False,
) -> None:
    """Make a small source and its recipe, and build it."""
    with command(as_json) as show:
        from mm_assets.home import remember_recipe
        from mm_assets.starters.demo import DEMOS, write_demo

        recipe = write_demo(folder or Path(DEMOS[task.value].name.replace("_", "-")), task.value)
        if build:
            tell(f"Building {recipe}")
            result = _build(recipe)
            show(result.to_json(), texts.demo_text(recipe, result))
        else:
            remember_recipe(recipe)
            show({"recipe": str(recipe)}, texts.demo_text(recipe, None))


@app.command()
def init(
    source: Annotated[str, typer.Argument(help="A table, a glob, a folder or a URL.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The recipe to write.")] = Path("recipe.yaml"),
    task: Annotated[TaskName | None, typer.Option(help="By default conversation or diffusion, as fits.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="PIPELINE", help="The diffusers pipeline to train: a hub name or a folder.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the recipe if it is there.")] = False,
    as_json: Json = False,
) -> None:
    """Look at a table or folder and write a commented recipe for it."""
    with command(as_json) as show:
        from mm_assets.starters.init import write_recipe

        written = write_recipe(source, output, task.value if task else None, force, model)
        found = {"recipe": str(output), "rows": written.guess.rows, "warnings": written.warnings}
        show(found | written.recipe.public(), texts.init_text(written))


@app.command()
def build(
    recipe: RecipePath,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A trial of the first N rows, in the folder OUTPUT-trial.")
    ] = None,
    ranks: Annotated[
        bool, typer.Option(help="Under torchrun or in a Slurm array, build only this rank's shards and do not publish.")
    ] = True,
    retry: Annotated[
        bool, typer.Option("--retry", help="Try again every row that was set aside as faulty, and fetch its URL again.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Bring the dataset up to date."""
    with command(as_json) as show:
        if not (ranks and _build_as_rank(recipe, limit, show, retry)):
            result = _build(recipe, limit, retry)
            show(result.to_json(), texts.build_text(result))


def _build_as_rank(path: Path, limit: int | None, show: Printer, retry: bool) -> bool:
    """False, with nothing done, in a process that is no rank."""
    from mm_assets.cli.progress import progress_lines
    from mm_assets.compute.ranks import build_rank, rank_in
    from mm_assets.recipe import load_recipe

    if (rank := rank_in(os.environ)) is None:
        return False
    recipe = load_recipe(path)
    result = build_rank(recipe.trial(limit) if limit else recipe, rank, progress_lines(f"[rank {rank.number}] "), retry)
    publishing = shlex.join(["mm-assets", "build", str(path), *(["--limit", str(limit)] if limit else [])])
    show({**result.to_json(), "publish_with": publishing}, texts.rank_text(result, publishing))
    return True


def _build(path: Path, limit: int | None = None, retry: bool = False) -> BuildResult:
    from mm_assets.recipe import load_recipe

    recipe = load_recipe(path)

    from mm_assets.cli.progress import progress_bars
    from mm_assets.home import remember_recipe
    from mm_assets.orchestration.building import build

    try:
        with progress_bars() as bars:
            return build(recipe, limit=limit, listener=bars, retry=retry)
    finally:
        remember_recipe(path)


@app.command()
def plan(recipe: RecipePath, as_json: Json = False) -> None:
    """Say what build would do and why. Writes nothing, loads no model."""
    with command(as_json) as show:
        from mm_assets.planning.status import status

        found = status(recipe)
        show(dataclasses.asdict(found), texts.plan_text(found))


@app.command()
def verify(dataset: DatasetPath, as_json: Json = False) -> None:
    """Read a published dataset back and check all of it."""
    with command(as_json) as show:
        from mm_assets.shards.verify import verify

        found = verify(dataset)
        show({"ok": not found.problems, **dataclasses.asdict(found)}, texts.verify_text(found))
    if found.problems:
        raise typer.Exit(1)


app.command("show")(show_dataset)
app.command("diff")(diff_versions)


@app.command()
def export(
    dataset: DatasetPath,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    trainer: Annotated[TrainerName, typer.Option("--for", help="The trainer that is to read it.")],
    split: Annotated[str, typer.Option(help="Each split needs a folder of its own.")] = "train",
    as_json: Json = False,
) -> None:
    """Write a version for a trainer that reads no tars. Encodes nothing."""
    with command(as_json, interrupted="Nothing was exported.") as show:
        from mm_assets.exporting.folder import export as export_split

        result = export_split(dataset, folder, trainer.value, split=split)
        show(dataclasses.asdict(result), texts.export_text(result))


@app.command()
def pin(dataset: DatasetPath, as_json: Json = False) -> None:
    """Keep this version until it is unpinned, and print its fixed path."""
    _pin(dataset, True, as_json)


@app.command()
def unpin(dataset: DatasetPath, as_json: Json = False) -> None:
    """Let a pinned version be removed like any other."""
    _pin(dataset, False, as_json)


def _pin(path: str, pinned: bool, as_json: bool) -> None:
    with command(as_json) as show:
        from mm_assets.publishing.versions import set_pinned

        dataset = set_pinned(path, pinned)
        show({"path": dataset.path, "version": dataset.manifest.version, "pinned": pinned}, dataset.path)


@app.command()
def rollback(
    dataset: DatasetPath,
    version: Annotated[int, typer.Argument(metavar="N", help="The version's number.")],
    as_json: Json = False,
) -> None:
    """Make version N current, until the source or the recipe next changes."""
    with command(as_json) as show:
        from mm_assets.publishing.rollback import roll_back

        path = roll_back(dataset, version).path
        show({"path": path, "version": version}, f"Version {version} is current: {path}")


@app.command()
def forget(
    recipe: RecipePath,
    keys: Annotated[list[str], typer.Argument(metavar="KEY...", help="The rows' keys.")],
    even_if_unknown: Annotated[
        bool, typer.Option("--even-if-unknown", help="Take a key that no version has, which is else a likely typo.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Erase rows from every version, pinned ones too, and from work/, and keep them out."""
    with command(as_json) as show:
        from mm_assets.publishing.forgetting import forget as forget_rows
        from mm_assets.recipe import load_recipe
        from mm_assets.stages.graph import pipeline_for_erasing

        erased = forget_rows(pipeline_for_erasing(load_recipe(recipe)), keys, even_if_unknown)
        show(dataclasses.asdict(erased), texts.forget_text(erased))


@app.command()
def ui(
    recipes: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RECIPE...]", help="By default those used here, and those in recipes/ and here."),
    ] = None,
    host: Annotated[str, typer.Option(help="The UI has no login, so it listens on loopback.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", "-p", min=1, max=65535)] = 3000,
) -> None:
    """Dagster's UI and daemon, with the history of command-line builds."""
    with command():
        from mm_assets.orchestration.serving import serve

        serve(recipes or [], host, port)
