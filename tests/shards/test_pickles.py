import io
import os
import pickle

import numpy as np
import pytest
import torch

from mm_assets.shards.pickles import load_bfloat16, load_pickle
from mm_assets.shards.tensors import floats_to_bfloat16


class Call:
    """Unpickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_tensors_and_plain_data_load(protocol):
    grid = np.arange(6).reshape(2, 3)
    arrays = [grid.astype(np.float16), np.asfortranarray(grid), grid.astype(">f4"), grid > 2, np.float32(1.5)]
    tensor = torch.arange(12.0).reshape(3, 4).bfloat16()[1:, ::2]
    loaded = load_pickle(pickle.dumps({"arrays": arrays, "tensor": tensor, "plain": ("a", 1, None)}, protocol))
    assert all(np.array_equal(ours, theirs) for ours, theirs in zip(loaded["arrays"], arrays, strict=True))
    assert torch.equal(loaded["tensor"], tensor) and loaded["plain"] == ("a", 1, None)


def test_pickles_that_would_run_code_run_nothing(tmp_path):
    mark = tmp_path / "ran"
    call = Call(os.mkdir, str(mark))
    legacy = saved(call, _use_new_zipfile_serialization=False)
    attempts = [
        (load_pickle, pickle.dumps(call)),
        (load_pickle, pickle.dumps(Call(eval, f"__import__('os').mkdir({str(mark)!r})"))),
        (load_pickle, pickle.dumps(Call(torch.storage._load_from_bytes, legacy))),
        (load_pickle, pickle.dumps(np.array([call], object))),
        (load_bfloat16, saved(call)),
        (load_bfloat16, saved([torch.ones(2, dtype=torch.bfloat16), call])),
        (load_bfloat16, legacy),
    ]
    for load, data in attempts:
        with pytest.raises(pickle.UnpicklingError):
            load(data)
        assert not mark.exists()


@pytest.mark.parametrize("change", [torch.clone, lambda t: t[1:], lambda t: t[:1], lambda t: t.mT, torch.Tensor.float])
def test_a_saved_tensor_loads_as_torch_loads_it(change):
    tensor = change(torch.randn(3, 1, 4, 4, generator=torch.Generator().manual_seed(0)).bfloat16())
    for data in (saved(tensor), saved(tensor, _use_new_zipfile_serialization=False)):
        assert np.array_equal(load_bfloat16(data).view(np.int16), tensor.bfloat16().view(torch.int16))


def test_floats_round_to_bf16_as_in_torch():
    values = np.append(np.random.default_rng(0).standard_normal(1000), [1 + 2**-8, 1 + 3 * 2**-8, np.inf, 0])
    expected = torch.from_numpy(values.astype(np.float32)).bfloat16().view(torch.int16)
    assert np.array_equal(floats_to_bfloat16(values).view(np.int16), expected)
