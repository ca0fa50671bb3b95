"""Whatever the damage, a reader returns a valid data set or a one-line InputError."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdef.core.errors import InputError
from jaxdef.data import load_data

# Structure sits at both ends of these files; negative positions count from the end.
POSITIONS = st.integers(0, 20) | st.integers(-60, 160) | st.integers(0, 50_000)
EDITS = st.lists(
    st.tuples(POSITIONS, st.binary(min_size=1, max_size=4), st.sampled_from(["set", "set", "cut"])),
    min_size=1,
    max_size=3,
)
EXAMPLES = 80


def damage(data, edits):
    for position, patch, action in edits:
        at = position % max(len(data), 1)
        data = data[:at] + (patch + data[at + len(patch) :] if action == "set" else b"")
    return data


def clean_files(official, form):
    if form == "a.npz":
        buffer = io.BytesIO()
        np.savez_compressed(buffer, x_test=official.gray, y_test=official.labels)
        return {form: buffer.getvalue()}
    if form == "a.tgz":
        return {form: official.tar(official.cifar("cifar-100-binary"))}
    return official.cifar(form) if "cifar" in form else getattr(official, form)()


@pytest.mark.filterwarnings("ignore:.*invalid escape")
@pytest.mark.parametrize(
    "form", ["idx", "idx_gz", "cifar-10-batches-bin", "cifar-100-python", "a.tgz", "a.npz"]
)
def test_damaged_files(official, tmp_path, form):
    files = clean_files(official, form)

    @settings(max_examples=EXAMPLES, derandomize=True, database=None, deadline=None)
    @given(st.sampled_from(sorted(files)), EDITS)
    def check(name, edits):
        official.write(tmp_path, files | {name: damage(files[name], edits)})
        try:
            data = load_data(tmp_path / form if form in files else tmp_path)
        except InputError as error:
            assert str(error).startswith(str(tmp_path))
            assert "\n" not in str(error)
        else:
            assert data.test.pixels.shape == (len(data.test), *data.image_shape)
            assert 0 <= data.test.labels.min() <= data.test.labels.max() < data.num_classes
            if form in ("idx_gz", "a.tgz"):
                official.check(data, gray=form == "idx_gz")

    check()
