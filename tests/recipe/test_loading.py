import pickle
from pathlib import Path

import pytest

from mm_assets.errors import RecipeError
from mm_assets.recipe import load_recipe

LEAST = "name: mine\nsource:\n  path: rows.csv\noutput: out\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 12))


@pytest.fixture
def load(tmp_path):
    def load(more="", start=LEAST, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes((start + more).encode(encoding))
        return load_recipe(tmp_path / "recipe.yaml")

    return load


def message_of(load, *texts, **options):
    with pytest.raises(RecipeError) as raised:
        load(*texts, **options)
    return str(raised.value)


def test_three_keys_are_enough(load):
    recipe = load()
    assert (recipe.task, recipe.layout, recipe.samples_per_shard) == ("diffusion", "nemo", 1000)
    assert (recipe.validation, recipe.max_rejected) == (0, 0.25)
    assert (recipe.source.media, recipe.source.caption, recipe.source.key) == ("media", "caption", None)
    assert (recipe.media.short_side, recipe.media.frames, recipe.media.min_frames) == (512, 33, 1)
    assert (recipe.text_encoder.model, recipe.video_encoder.model) == ("google-t5/t5-small", "dct")


def test_paths_start_at_the_recipe_also_in_another_process(load, tmp_path):
    recipe = pickle.loads(pickle.dumps(load()))
    assert recipe.resolve("../a/rows.csv") == str(tmp_path.parent / "a/rows.csv")
    assert recipe.resolve("~/rows.csv") == str(Path.home() / "rows.csv")
    assert recipe.resolve("s3://bucket/../rows.csv") == "s3://bucket/../rows.csv"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_recipe(load, encoding):
    text = LEAST + "captions:\n  prefix: café\n"
    assert load(start=text.replace("\n", "\r\n"), encoding=encoding) == load(start=text)


def test_text_stays_as_typed(load):
    recipe = load(start="name: 007\nsource: {path: 2024-01-02, key: no, caption: 1e5}\noutput: 1.10\n")
    assert (recipe.name, recipe.output) == ("007", "1.10")
    assert (recipe.source.path, recipe.source.key, recipe.source.caption) == ("2024-01-02", "no", "1e5")


@pytest.mark.parametrize(("typed", "value"), [("1", 1), ("3", 3), ("true", True), ("yes", True), ("0", False)])
def test_one_window_is_not_every_window(load, typed, value):
    clips = load(f"media:\n  clips: {typed}").media.clips
    assert (clips, type(clips)) == (value, type(value))


def test_ratios_and_rates_may_be_fractions(load):
    media = load("media:\n  fps: 30000/1001\n  buckets:\n    pixels: 4096\n    aspect_ratios: [16:9, 1, 3/4]").media
    assert (media.fps, media.buckets.aspect_ratios) == (30000 / 1001, (16 / 9, 1, 0.75))


@pytest.mark.parametrize("typed", ["catalog/clips", "[catalog, clips]"])
def test_an_asset_key_may_be_written_as_dagster_shows_it(load, typed):
    assert load(start=LEAST.replace("\noutput", f"\n  asset: {typed}\noutput")).source.asset == ("catalog", "clips")


def test_a_section_with_every_line_commented_out_has_its_defaults(load):
    assert load("media:\n  # fps: 24\n").media == load().media


@pytest.mark.parametrize("merged", ["*both", "[*both, {model: other}]"])
def test_anchors_share_settings(load, merged):
    recipe = load(f"text_encoder: &both {{model: wan, device: cpu}}\nvideo_encoder: {{<<: {merged}, device: cuda}}")
    assert (recipe.video_encoder.model, recipe.video_encoder.device) == ("wan", "cuda")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("samples_per_shards: 3", "Did you mean `samples_per_shard`?"),
        ("short_side: 256", "Did you mean `media.short_side`?"),
        ("Media: {fps: 3}", "Did you mean `media`?"),
        ("media.fps: 3", "Write `fps:` on an indented line under `media:`"),
        ("captions: {qqq: 3}", "those known here are clean, prefix, template."),
        ("name: other", "`name` is given twice (line 5)"),
        ("validation: 10%", "validation: should be a number (it is '10%')"),
        ("validation: 10", "less than or equal to 1"),
        ("validation: nan", "validation: should be"),
        ("samples_per_shard: true", "should be a number, not true or false"),
        ("watch: maybe", "should be true or false"),
        ("media: {size: 832x480}", "media.size: should be a list, written [a, b]"),
        ("media: {size: [832]}", "media.size: should have two values"),
        ("media: {size: [1, 2, 3]}", "should have two values"),
        ("media: {fps: 1/0}", "media.fps: should be greater than 0"),
        ("media: {frames: 5, min_frames: 9}", "no clip could pass"),
        ("media: {size: [64, 64], buckets: {pixels: 4096}}", "keep one of them"),
        ("media: {buckets: {pixels: 4096, aspect_ratios: []}}", "should not be an empty list"),
        ("media:\n  fps:3", "media: should be a section"),
        ("text_encoder: t5-small", "such as `model: ...`"),
        ("text_encoder: {device: gpu}", "should be auto, cpu, mps, cuda or cuda:N (it is 'gpu')"),
        ("text_encoder: {batch_size: big}", "should be 'auto', or a whole number"),
        ('text_encoder: {model: "a\\0b"}', "null character"),
        ("filters: {duration: [9, 2]}", "the first is larger"),
        ("filters: {duration: [nan, 2]}", "finite"),
        ("filters: {columns: {score: [5, high]}}", "filters.columns.score: should be a number"),
        ("captions:\n  template: {caption}", "put it in quotes"),
        ("captions: {template: 'a {'}", "lone brace"),
        ("captions: {template: '{caption!r}'}", "one column's name"),
        ("schedule: {cron: daily}", "is no cron line"),
        ("schedule: {cron: '@daily', timezone: Paris}", "is no time zone"),
        ("task: control", "needs source.hint"),
        ("task: clip\nmedia: {clips: true}", "only for `task: diffusion`"),
        ("media:\n\tfps: 3", "line 6, column 1"),
        ("media:\n\tfps: 3", "Indent with spaces"),
        ("captions:\n  template: {caption}, by {artist}", "quote a value"),
        ('layout: "plain\n\n\n', "line 5"),
        ('captions: {prefix: "C:\\data"}', "single quotes"),
        ("---\nname: other", "a file of its own"),
        ("watch: !!python/object/apply:os.getcwd []", "watch: should be true or false"),
        pytest.param("media: " + "[" * 100_000, "nests deeper", id="nesting"),
        pytest.param(BOMB, "aliases expand", id="aliases"),
        pytest.param("media: &own [*own]", "aliases expand", id="ring"),
        pytest.param("#" * 2_000_000, "larger than 1 MB", id="size"),
        pytest.param("".join(f"frame{n}: 1\n" for n in range(500)), "and 490 more", id="many"),
    ],
)
def test_a_mistake_is_named_in_a_short_message(load, more, words):
    message = message_of(load, more)
    assert words in message and "recipe.yaml" in message and len(message) < 1000


def test_all_mistakes_are_listed_at_once(load):
    lines = message_of(load, start="name: my data\nsource: {}\noutpt: out\n").splitlines()[1:]
    assert [line.split(":")[0].strip() for line in lines] == ["name", "source.path", "output", "outpt"]


@pytest.mark.parametrize("line", ["validation: {}", "watch: [{}]", "layout: {}: x", '"{}": 1'])
def test_a_message_shows_no_password(load, line):
    assert "hunter" not in message_of(load, line.format(f"https://me:{'hunter2' * 20}@host/a"))


def test_the_published_recipe_has_no_secrets(load):
    recipe = load(start="name: a\nsource: {path: 'https://me:hunter2@host/a.csv?token=hunter3'}\noutput: out\n")
    assert "hunter" not in str(recipe.public()) and "hunter3" in recipe.source.path


def test_a_trial_has_a_name_and_a_folder_of_its_own(load, tmp_path):
    trial = load(start=LEAST.replace("output: out", "output: out/")).trial(5)
    assert (trial.name, trial.source.limit) == ("mine_trial", 5)
    assert trial.resolve(trial.output) == str(tmp_path / "out-trial")
