import os
import pickle
import shutil

import pytest
import torch

from mm_assets.shards.dataset import Dataset
from mm_assets.shards.layouts import read_diffusion
from mm_assets.shards.verify import verify
from mm_assets.training import diffusion_loader, open_dataset
from tests.cli.running import run
from tests.projects import tars_of
from tests.trainers.projects import assert_rounded, expected, pipeline_project
from tests.trainers.readers import bridge_batches, bridge_patchify
from tests.training.energon_reader import one_pass, task_encoder


def bridge_project(folder, name, **settings):
    return pipeline_project(folder, name, clips=(1, 4) if name == "wan" else (), layout="bridge", **settings)


def first_files(path):
    dataset = Dataset(path)
    return dataset.read(*dataset.index(["shard", "offset", "size"]).to_pylist()[0].values())


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_megatron_bridge_reads_every_wan_sample_of_each_split_with_the_pipelines_values(tmp_path):
    project = bridge_project(tmp_path, "wan", rows=9, validation=0.3)
    result, rows = project.build(), {row["id"]: row for row in project.rows}
    assert "Megatron-Bridge" not in str(result.warnings)
    for split in ("train", "val"):
        keys = []
        for batch in bridge_batches(result.path, "wan", split):
            latents = batch["video_latents"][:, 0].split(batch["seq_len_q"].tolist())
            texts = batch["context_embeddings"][:, 0].split(512)
            for info, latent, text in zip(batch["video_metadata"], latents, texts, strict=True):
                wanted = expected("wan", rows.pop(info["key"]))
                assert_rounded(latent, bridge_patchify(wanted["latent"]))
                assert_rounded(text, wanted["text"])
                keys.append(info["key"])
        assert sorted(keys) == sorted(Dataset(result.path).index(["key"], split)["key"].to_pylist())
    assert not rows


def test_megatron_bridge_reads_every_flux_sample_with_the_pipelines_values(tmp_path):
    project = bridge_project(tmp_path, "flux")
    rows = {row["id"]: row for row in project.rows}
    for batch in bridge_batches(project.build().path, "flux"):
        for number, info in enumerate(batch["image_metadata"]):
            wanted = expected("flux", rows.pop(info["key"]))
            assert_rounded(batch["latents"][number], wanted["latent"])
            assert_rounded(batch["prompt_embeds"][number], wanted["text"])
            assert_rounded(batch["pooled_prompt_embeds"][number], wanted["pooled"])
    assert not rows


@pytest.mark.parametrize("name", ["wan", "flux"])
def test_the_layout_holds_what_the_others_do_and_nothing_is_encoded_twice(tmp_path, name):
    project = bridge_project(tmp_path / "p", name)
    for row in project.rows:
        row["text"] = [row["text"], "a dog"][: 1 + len(row["text"]) % 2]
    project.save()
    first = project.build()
    assert verify(first.path).problems == [] and "more_texts.pickle" in first_files(first.path)
    assert tars_of(project.from_nothing()) == tars_of(first.path)

    shutil.rmtree(project.out / "work")
    shutil.rmtree(project.out / "catalog")
    project.set(layout="plain")
    plain = project.build()
    assert (plain.version, plain.texts_encoded, plain.media_encoded) == (2, 0, 0)
    batches = [list(diffusion_loader(each.path, batch_size=1)) for each in (first, plain)]
    assert len(batches[0]) == 6
    for ours, theirs in zip(*batches, strict=True):
        assert ours.keys() == theirs.keys() and ("pooled_prompt_embeds" in ours) == (name == "flux")
        assert all(torch.equal(value, theirs[key]) for key, value in ours.items() if torch.is_tensor(value))
    assert len(list(one_pass(first.path, task_encoder("ours", dataset=first.path)))) == 6

    tars = tars_of(first.path)
    project.set(layout="bridge")
    again = project.build()
    assert (again.texts_encoded, again.media_encoded) == (0, 0) and tars_of(again.path) == tars


@pytest.mark.parametrize("name", ["wan", "flux"])
def test_show_diff_the_report_and_forget_work(tmp_path, name):
    project = bridge_project(tmp_path, name)
    first = project.build()
    project.set_text(2, "a dog")
    second = project.build()
    assert (second.texts_encoded, second.media_encoded) == (1, 0)
    assert "data:image" in (project.out / "current/report.html").read_text()
    shown = run(tmp_path, "show", "out", "row-2")
    assert shown.status == 0 and "a dog" in shown.stdout
    changed = run(tmp_path, "diff", first.path, second.path).stdout
    assert "row-2" in changed and "row-3" not in changed and "re-encoded" not in changed

    assert run(tmp_path, "forget", project.path, "row-2").status == 0
    for path in (first.path, second.path):
        assert verify(path).problems == [] and "row-2" not in open_dataset(path)
    assert sum(len(batch.get("image_metadata") or batch["video_metadata"]) for batch in bridge_batches(path, name)) == 5


def test_a_pickle_that_hands_torch_a_call_runs_nothing(tmp_path):
    class Call:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    inner = pickle.dumps(Call(os.mkdir, (str(tmp_path / "ran"),)), 2)[2:-1]
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        read_diffusion({"pth": b"", "pickle": b"\x80\x02ctorch\nfrom_numpy\n" + inner + b"\x85R."})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "settings", "warning"),
    [
        ("wan_i2v", {}, "trains without `condition`, `image_embeds`"),
        ("wan", {"text_encoder": {"max_tokens": 600}}, "cuts embeddings at 512 tokens"),
        ("wan", {"video_encoder": {"model": "dct"}}, "those of dct are not"),
    ],
)
def test_what_megatron_bridge_would_train_wrongly_on_is_warned_of(tmp_path, name, settings, warning):
    found = pipeline_project(tmp_path, name, rows=1, layout="bridge", **settings).status().warnings
    # Another VAE than the pipeline's is warned of under any layout.
    assert [warning in each for each in found if "video_encoder.model is" not in each] == [True]
