"""Short ways to read a source in a test."""

import io
import tarfile

from mm_assets.recipe.loading import make_recipe
from mm_assets.sources.rows import read_rows


def recipe_for(folder, path, *, top=None, **source):
    return make_recipe(
        {"name": "test", "output": "out", "source": {"path": str(path), **source}, **(top or {})}, folder
    )


def rows_of(folder, path, **source):
    return [row for chunk in read_rows(recipe_for(folder, path, **source)) for row in chunk]


def rows_from(folder, name, content, **source):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return rows_of(folder, name, **source)


def pairs(rows):
    return [(*row.media, *row.texts) for row in rows]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
