"""Linear resizing with no smoothing, against ONNX Runtime's in floats."""

import numpy as np
import pytest

from shoal.jobs.preprocess.linear import resize_linear

from support.onnx_models import parse, session


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize("seed", range(10))
def test_it_is_within_a_step_at_any_sizes(channels, seed):
    random = np.random.default_rng(seed)
    height, width, new_height, new_width = random.choice([1, 2, 7, 33, 120], 4).tolist()
    pixels = random.integers(0, 256, (width, height, *channels), np.uint8).swapaxes(0, 1)
    planes = {"x": np.atleast_3d(pixels).transpose(2, 0, 1)[None].astype(np.float32)}
    sizes = [*planes["x"].shape[:2], new_height, new_width]
    model = parse('y = Resize <mode = "linear"> (x, "", "", sizes)', planes, sizes=sizes)
    (expected,) = session(model).run(None, planes)
    found = resize_linear(pixels, (new_width, new_height), (0, 0, width, height))
    assert found.shape == (new_height, new_width, *channels)
    np.testing.assert_allclose(np.atleast_3d(found), expected[0].transpose(1, 2, 0), atol=1)
