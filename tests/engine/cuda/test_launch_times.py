from contextlib import closing

import pytest

from convserve.engine.devices import Options, open_backend
from tests.engine.cuda.harness import assert_close, random_inputs
from tests.engine.cuda.networks import small_classifier
from tests.engine.cuda.reference import evaluate

pytestmark = pytest.mark.usefixtures("cache")


def test_every_launch_of_a_chosen_bucket_is_timed_and_the_model_still_answers():
    graph = small_classifier()
    inputs = random_inputs(graph, 3)
    with closing(open_backend(graph, None, Options("cuda", 5, tune=False, batch_sizes=(3,)))) as backend:
        assert [backend.plan(count).batch_size for count in (1, 3, 4)] == [3, 3, 5]
        times = backend.time_launches(inputs, repeats=2)
        assert len(times) == len(backend.plan(3).launches)
        assert all(time.ms > 0 and time.estimated_cycles > 0 for time in times)
        assert_close(backend.run(inputs)["output0"], evaluate(graph, inputs)["output0"])
