"""Today's interface, described as `interface.json` has the release's: flat tables, each from a name to plain data."""

import dataclasses
import inspect
import json
import os
import pkgutil
import shutil
import tarfile
from unittest import mock

import pyarrow.parquet as pq
import typer
import yaml

import mm_assets
from mm_assets.cli.commands import app
from mm_assets.training import open_dataset, zero_shot_image_loader, zero_shot_text_loader
from tests.cli.running import run, write_pictures
from tests.release.fingerprints import RECIPES, task_of
from tests.release.stored import history, open_loader, read_json

TASKS = ("diffusion", "clip", "control", "conversation")
BUILDS = ("diffusion-default", "diffusion-size", "clip-buckets", "control-size", "conversation-size")
"""Both layouts, one and several captions, and a kept column for each task."""
PRINTED = ("diffusion-size", "conversation-size")

_LEAST = {"name": "least", "source": {"path": "rows.csv"}, "output": "out"}
_ENCODER = {"revision": "main", "subfolder": "part", "precision": "bf16", "device": "cuda:1", "batch_size": 4}
_EVERY_KEY = RECIPES["diffusion-size"] | {
    "name": "every-key",
    "task": "diffusion",
    "output": "s3://bucket/folder",
    "samples_per_shard": 7,
    "max_rejected": 0.5,
    "watch": True,
    "schedule": {"cron": "@daily", "timezone": "Europe/Paris"},
    "source": {
        "path": "rows.tsv",
        "root": "media",
        "media": "file",
        "caption": ["short", "long"],
        "key": "id",
        "keep": "score",
        "start": "from",
        "end": "to",
        "transform": "tidy:rows",
        "asset": "catalog/clips",
        "immutable": True,
        "limit": 9,
        "encoding": "latin-1",
        "delimiter": ";",
    },
    "text_encoder": _ENCODER | {"model": "t5", "tokenizer": "words", "max_tokens": 77},
    "video_encoder": _ENCODER | {"model": "vae", "normalize": True, "precision": "fp16", "device": "mps"},
    "retention": {"versions": 5, "days": 0.5},
    "compute": {
        "kind": "ray",
        "devices": ["cuda:0"],
        "address": "head:6379",
        "workers": 2,
        "gpus_per_worker": 0.5,
        "cpus_per_worker": 3,
    },
}
SAMPLE_RECIPES = {
    "defaults": _LEAST,
    "defaults of optional sections": _LEAST
    | {"schedule": {"cron": "0 3 * * *"}, "media": {"buckets": {"pixels": 4096}}},
    "every key": _EVERY_KEY,
    "other spellings": _LEAST
    | {
        "task": "control",
        "source": {"path": "rows.csv", "hint": "edges"},
        "media": {"fps": "30000/1001", "buckets": {"pixels": 4096, "aspect_ratios": ["16:9", 1]}},
        "captions": {"clean": "none"},
    },
}

# Their keys are data, not fields.
_OPEN_TABLES = ("time", "pending", "files", "recipe")


def callables(path):
    """The parameters of what `path` imports, and those of a class's public methods. A property has None."""
    found = pkgutil.resolve_name(path)
    described = {"": parameters(found)}
    for owner in getattr(found, "__mro__", ()):
        if owner.__module__.startswith("mm_assets."):
            for name, member in vars(owner).items():
                if not name.startswith(("_", "model_")) and (
                    inspect.isfunction(member) or isinstance(member, property)
                ):
                    described[name] = parameters(getattr(found, name))
    return described


def parameters(function):
    """By name, the `position` of each that may be given by position, and the `default` of each that may be left out."""
    if not (inspect.isfunction(function) or inspect.isclass(function)):
        return None
    if inspect.isclass(function) and issubclass(function, Exception):
        return None
    described = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described[name] = {} if parameter.kind is parameter.KEYWORD_ONLY else {"position": position}
            if parameter.default is not parameter.empty:
                described[name]["default"] = json.loads(json.dumps(parameter.default, default=lambda _: "(an object)"))
    return described


def broken_calls(released, today):
    """Why a call that fitted the `released` parameters may not fit today's, or may mean something else."""
    gone = [f"{name} is gone" for name in released if name not in today]
    required = [
        f"{name} is new and required" for name in today if name not in released and "default" not in today[name]
    ]
    changed = [
        f"the {fact} of {name} is no longer {value!r}"
        for name in released.keys() & today.keys()
        for fact, value in released[name].items()
        if fact not in today[name] or today[name][fact] != value
    ]
    return gone + required + changed


def recipe_values(folder, name):
    path = folder / "sample.yaml"
    path.write_text(yaml.safe_dump(SAMPLE_RECIPES[name]))
    return dict(_leaves(mm_assets.load_recipe(path).model_dump(mode="json")))


def _leaves(data, prefix=""):
    for name, value in data.items():
        yield from _leaves(value, f"{prefix}{name}.") if value and isinstance(value, dict) else [(prefix + name, value)]


def commands():
    """Like `parameters` for each command, "" being the program itself. An argument is known by its position."""
    program, described = typer.main.get_command(app), {}
    for name, command in {"": program, **program.commands}.items():
        described[name] = options = {}
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            facts = {} if parameter.required else {"default": json.loads(json.dumps(parameter.default, default=str))}
            if parameter in arguments:
                options[f"argument {arguments.index(parameter)}"] = facts | {"count": parameter.nargs}
            else:
                flags = (*parameter.opts, *parameter.secondary_opts)
                options |= {flag: facts | {"takes a value": not parameter.is_flag} for flag in flags}
    return described


def dagster_names(folder, task):
    """For a recipe with every trigger, and a name that Dagster cannot take as it is."""
    source = {"path": "rows.csv", "asset": "catalog/rows"} | ({"hint": "hint"} if task == "control" else {})
    triggers = {"watch": True, "schedule": {"cron": "@daily"}}
    path = folder / "names.yaml"
    path.write_text(yaml.safe_dump({"name": "4k-set", "task": task, "source": source, "output": "out", **triggers}))
    definitions = mm_assets.build_definitions([path])
    names = {f"resource {key}": type(resource).__name__ for key, resource in definitions.resources.items()}
    for kind, things in (
        ("job", definitions.jobs),
        ("sensor", definitions.sensors),
        ("schedule", definitions.schedules),
    ):
        names |= {f"{kind} {thing.name}": True for thing in things}
    for asset in definitions.assets:
        settings = getattr(asset.op.config_schema.config_type, "fields", {})
        for spec in asset.specs:
            key = spec.key.to_user_string()
            names |= {f"asset {key}": True, f"op of {key}": asset.op.name, f"group of {key}": spec.group_name}
            names |= {f"partitions of {key}": spec.partitions_def and spec.partitions_def.name}
            names |= {f"pool of {key}": asset.op.pool, **{f"config {name} of {key}": True for name in settings}}
        names |= {f"check {check.name} of {check.asset_key.to_user_string()}": True for check in asset.check_keys}
    return names


def fields(data, prefix=""):
    """The type of each field of JSON data, by its path. A null, or a number that can be one, has the type "any"."""
    found = {}
    for name, value in data.items():
        path = prefix + name
        found[path] = "any" if value is None or name in ("advice", "encoder_busy") else type(value).__name__
        if isinstance(value, dict) and name not in _OPEN_TABLES:
            found |= fields(value, f"{path}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            found |= fields(value[0], f"{path}[].")
    return found


def with_any(released, today):
    """`today`, with "any" for the type of each field that the release gave no type."""
    return {path: "any" if released.get(path) == "any" else kind for path, kind in today.items()}


def printed_fields(project):
    """Of each command's JSON, on a copy of a built project that has a row set aside."""
    project = shutil.copytree(project, project.with_name(f"{project.name}-copy"), symlinks=True)
    write_pictures(project)
    packed = pq.read_table(project / "out/current/index.parquet")["key"][0].as_py()
    rejected = pq.read_table(project / "out/current/rejects.parquet")["key"][0].as_py()
    calls = {
        "build": ["build", "recipe.yaml"],
        "plan": ["plan", "recipe.yaml"],
        "verify": ["verify", "out"],
        "show": ["show", "out"],
        "show a packed row": ["show", "out", packed],
        "show a rejected row": ["show", "out", rejected],
        "pin": ["pin", "out/current"],
        "unpin": ["unpin", "out/versions/1"],
        "init": ["init", "rows.csv", "--task", "clip", "--output", "new.yaml"],
        "a mistake": ["build", "absent.yaml"],
    }
    printed = {name: run(project, *arguments, "--json").json() for name, arguments in calls.items()}
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="2"):
        printed["rank"] = run(project, "build", "recipe.yaml", "--json").json()
    recipe = project / "recipe.yaml"
    for command, result in (("build", mm_assets.build(recipe, instance=history())), ("plan", mm_assets.status(recipe))):
        printed[f"{command} from Python"] = {
            name: getattr(result, name) for name in printed[command] if name in dir(result)
        }
    return {f"{name}: {path}": kind for name, data in printed.items() for path, kind in fields(data).items()}


def published_fields(project):
    version = project / "out/current"
    samples = open_dataset(version)
    sample = samples[0]
    names = [file.relative_to(version.resolve()).as_posix() for file in version.resolve().rglob("*")]
    return {
        **{f"file {name}": True for name in sorted(names)},
        **{f"member {name}": True for name in _members(version)},
        **{f"sample {name}": True for name in sample},
        **fields(sample["json"], "json "),
        **fields(read_json(version / "manifest.json"), "manifest "),
        **{
            f"{table} {column.name}": str(column.type)
            for table in ("index", "rejects")
            for column in pq.read_schema(version / f"{table}.parquet")
        },
    }


def _members(version):
    with tarfile.open(version / "train-00000.tar") as tar:
        return sorted({name.partition(".")[2] for name in tar.getnames()})


def batch_fields(project):
    """Of the first batch of each way to batch."""
    task = task_of(project.name)
    ways = {
        "diffusion": {"padded": {}, "packed": {"max_seq_length": 8192}, "buckets": {"seq_length": None}},
        "conversation": {"padded": {}, "packed": {"packed": True}},
    }.get(task, {"padded": {}})
    loaders = {way: open_loader(task, project, **options) for way, options in ways.items()}
    if task == "clip":
        (project / "classes/cat").mkdir(parents=True, exist_ok=True)
        write_pictures(project / "classes/cat")
        loaders["zero-shot images"] = zero_shot_image_loader(project / "classes", 2)
        loaders["zero-shot texts"] = zero_shot_text_loader(["cat"])
    return {f"{way}: {name}": kind for way, loader in loaders.items() for name, kind in _kinds(next(iter(loader)))}


def _kinds(batch):
    for name, value in batch.items():
        if dataclasses.is_dataclass(value):
            yield from ((f"{name}.{inner}", kind) for inner, kind in _kinds(vars(value)))
        else:
            yield name, f"{value.dtype}, {value.ndim} axes" if hasattr(value, "ndim") else type(value).__name__
