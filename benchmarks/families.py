"""How far each family's batch is from what its pipeline hands its transformer, as a Markdown table.

The pipelines, the rows and the comparison are those of tests/families. A figure is the relative L2 error of the worst
sample, over short, untidy, over-long and empty captions. Storing in bf16 costs up to about 0.002 by itself.
"""

from __future__ import annotations

import argparse
import tempfile

import diffusers
import transformers

from tests.families.builds import Family
from tests.pipelines import NAMES, PIPELINES, tiny_pipeline

COLUMNS = {
    "text": "prompt_embeds",
    "pooled": "pooled_prompt_embeds",
    "latents": "latents",
    "condition": "condition",
    "image_embeds": "image_embeds",
}


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main(names: list[str]) -> None:
    for library in (diffusers.utils, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    row("family", "pipeline", *COLUMNS, "mask")
    row(*["---"] * (len(COLUMNS) + 3))
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            errors = Family(name).build(folder, tiny_pipeline(name)).errors()
        figures = [f"{errors[tensor]:.4f}" if tensor in errors else "" for tensor in COLUMNS.values()]
        mask = "".join("differs" if error else "equal" for tensor, error in errors.items() if tensor.endswith("_mask"))
        row(name, f"`{PIPELINES[name][0]}`", *figures, mask)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES, metavar="FAMILY")
    main(**vars(parser.parse_args()))
