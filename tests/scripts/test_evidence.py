import pytest

from evidence import read_log

SELFTEST = """selftest on cuda:0 (NVIDIA H100 80GB HBM3, sm_90)
pass gemm.sm90:128x64 odd_k: 10% of the tolerance, 1 ms
pass gemm bad_shape: 0% of the tolerance, 0 ms
skip gemm.tiny odd_k: it is too large
2 passed, 0 failed, 1 skipped
"""
BENCHMARK = """benchmark on cuda:0 (NVIDIA H100 80GB HBM3, sm_90), PyTorch 2.11
| case | kernel | µs | error / allowed |
| 16×16 | gemm.sm90:128x64 | 10.5 | 0.30 |
"""


@pytest.mark.parametrize(("log", "level"), [(SELFTEST, "checked"), (BENCHMARK, "measured")])
def test_only_kernels_that_ran_are_recorded(log, level):
    assert list(read_log(log, "abc")) == [
        ("sm_90", "gemm.sm90", level, "NVIDIA H100 80GB HBM3", "abc")
    ]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (SELFTEST.replace("skip ", "FAIL "), "a failure"),
        (BENCHMARK.replace("0.30", "WRONG 3"), "a failure"),
        (SELFTEST.partition("2 passed")[0], "its end"),
        (SELFTEST.partition("\n")[2], "names the device"),
    ],
)
def test_a_log_of_a_bad_run_is_refused(log, cause):
    with pytest.raises(ValueError, match=cause):
        list(read_log(log, "abc"))
