"""A program written against the first release keeps working. `interface.json` may be added to, never taken from."""

import pkgutil

import pytest
import typer

import mm_assets
from mm_assets import training
from mm_assets.cli.commands import app
from tests.cli.running import run_process
from tests.release import interface
from tests.release.fingerprints import build_fixed
from tests.release.stored import HERE, PROJECTS, open_loader, read_json, taken_away

RELEASED = read_json(HERE / "interface.json")


@pytest.mark.parametrize("path", RELEASED["imports"])
def test_each_import_path_takes_the_calls_that_it_took(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    today = interface.callables(path)
    for member, parameters in RELEASED["imports"][path].items():
        assert member in today
        assert interface.broken_calls(parameters or {}, today[member] or {}) == [], member


@pytest.mark.parametrize("module", [mm_assets, training], ids=lambda module: module.__name__)
def test_each_exported_name_stays_exported(module):
    paths = (path.partition(":") for path in RELEASED["imports"])
    assert {name for owner, _, name in paths if owner == module.__name__} <= set(module.__all__)


@pytest.mark.parametrize("name", PROJECTS)
def test_every_loader_takes_the_shared_options_and_has_the_documented_attributes(shared, name):
    shared_options = RELEASED["imports"]["mm_assets.training:Loader"][""]
    options = {option: facts["default"] for option, facts in shared_options.items() if "default" in facts}
    loader = open_loader(PROJECTS[name], shared / name, **options)
    samples = len(read_json(shared / name / "expected.json")["samples"]["2"]["train"])
    assert isinstance(loader, training.Loader)
    assert (len(loader.dataset), loader.samples_per_epoch) == (samples, samples)
    assert len(loader) == len(loader.sampler) == (samples + 1) // 2
    assert not any(loader.left_out.values())
    assert [source.version for source in loader.sources] == [2]


def test_an_opened_dataset_finds_a_sample_by_its_key(shared):
    samples = training.open_dataset(shared / "plain/out/current", split=None)
    assert samples.path == str((shared / "plain/out/versions/2").resolve())
    assert [samples[number]["json"]["clip"] for number in samples.indices("row-3")] == [0, 1]
    assert samples["row-3"]["json"]["clip"] == 0


def test_the_energon_task_encoder_takes_the_options_of_the_diffusion_loader():
    encoder = pkgutil.resolve_name("mm_assets.training.energon:DiffusionTaskEncoder")
    lengths = {"seq_length": 64, "max_seq_length": 128, "pad_to_multiple_of": 8, "text_embedding_padding_size": 16}
    assert not any(encoder(max_frames=2, patch_spatial=2, patch_temporal=1, **lengths).left_out.values())


def test_a_mistake_is_raised_as_the_exported_error(tmp_path):
    with pytest.raises(mm_assets.MMAssetsError):
        mm_assets.load_recipe(tmp_path / "absent.yaml")


def test_the_package_runs_as_a_module(tmp_path):
    assert run_process(tmp_path, "--version").stdout.startswith("mm-assets ")


@pytest.mark.parametrize("name", RELEASED["recipes"])
def test_recipe_keys_keep_their_defaults_and_their_meaning(tmp_path, name):
    assert taken_away(RELEASED["recipes"][name], interface.recipe_values(tmp_path, name)) == {}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_each_command_takes_the_arguments_and_flags_that_it_took(command):
    assert interface.broken_calls(RELEASED["commands"][command], interface.commands()[command]) == []


@pytest.mark.parametrize("task", interface.TASKS)
@pytest.mark.parametrize("arguments", [["demo"], ["init", "rows.csv"]], ids=["demo", "init"])
def test_the_task_flag_takes_each_task(arguments, task):
    name, *rest = arguments
    command = typer.main.get_command(app).commands[name]
    assert task in command.make_context(name, [*rest, "--task", task]).params.values()


@pytest.mark.parametrize("task", RELEASED["dagster"])
def test_each_task_keeps_its_names_in_dagster(tmp_path, task):
    assert taken_away(RELEASED["dagster"][task], interface.dagster_names(tmp_path, task)) == {}


@pytest.mark.parametrize(
    ("part", "describe", "name"),
    [
        pytest.param(part, describe, name, id=f"{part}-{name}")
        for part, describe in (
            ("printed", interface.printed_fields),
            ("published", interface.published_fields),
            ("batches", interface.batch_fields),
        )
        for name in RELEASED[part]
    ],
)
def test_a_new_build_has_the_released_fields_with_their_types(shared, part, describe, name):
    released = RELEASED[part][name]
    assert taken_away(released, interface.with_any(released, describe(build_fixed(shared, name)))) == {}
