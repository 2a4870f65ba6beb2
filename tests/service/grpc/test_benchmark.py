import re

import pytest

from tests.service.test_benchmarks import run

pytestmark = pytest.mark.system


def test_the_cpu_benchmark_loads_both_protocols_and_bare_grpcio():
    output = run("grpc_cpu", "--connections 2 --rounds 1 --calls 200")
    assert re.search(r"gRPC takes [\d.]+× HTTP's CPU time .* grpcio alone [\d.]+×", output), output
