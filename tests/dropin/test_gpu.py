"""What only a real GPU shows: huge tensors, streams, threads, graphs and several cards."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from ltx_kernels import attention, linear, patch, rmsnorm, rmsnorm_residual
from reference import assert_rounded_once, random, rmsnorm64
from target import DEVICE

pytestmark = pytest.mark.gpu


def test_more_than_2_to_the_31_elements():
    rows, width = 2**20 + 77, 2048
    x = torch.randn(rows, width, dtype=torch.bfloat16, device=DEVICE)
    weight = random(width)
    output = rmsnorm(x, weight)
    doubled_output, doubled = rmsnorm_residual(x, x, weight)
    for start in (0, rows // 2 - 128, rows - 256):  # Past 2^31 bytes, then past 2^31 elements.
        part = slice(start, start + 256)
        assert_rounded_once(output[part], rmsnorm64(x[part], weight))
        assert_rounded_once(doubled_output[part], rmsnorm64(2 * x[part], weight))
        assert torch.equal(doubled[part], 2 * x[part])


def test_more_rows_than_a_grid_has_in_y_or_z():
    x, weight = random(70000, 2, 16, 8), random(8)
    assert_rounded_once(rmsnorm(x, weight), rmsnorm64(x, weight))


@pytest.mark.parametrize("step", [1, 2], ids=["direct", "copied"])
def test_waits_for_a_slow_producer_on_a_side_stream_and_the_host_does_not(step):
    values, weight = random(64, 512), random(512)
    x = torch.zeros(64, 512 * step, dtype=values.dtype, device=DEVICE)[:, ::step]
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # Loading a kernel for the first time may synchronise, so everything runs once before.
        rmsnorm(x.copy_(values).zero_(), weight)
        stream.synchronize()
        torch.cuda._sleep(600_000_000)  # Clock cycles: about a third of a second.
        output = rmsnorm(x.copy_(values), weight)
        assert not stream.query(), "the call waited for the GPU"
    stream.synchronize()
    assert_rounded_once(output, rmsnorm64(values, weight))


def test_graph_replay_sees_new_inputs():
    x, residual, weight = random(33, 512), random(33, 512), random(512)
    norm = torch.nn.RMSNorm(512, eps=1e-6, device=DEVICE, dtype=x.dtype)
    report = patch(norm)

    def step():
        return rmsnorm(x, weight), *rmsnorm_residual(x, residual, weight), norm(x)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    assert report.kernel_calls == 2
    for _ in range(2):
        for tensor in (x, residual, weight, norm.weight):
            tensor.normal_()
        graph.replay()
        assert_rounded_once(captured[0], rmsnorm64(x, weight))
        for replayed, eager in zip(captured, step(), strict=True):
            assert torch.equal(replayed, eager)


def test_from_a_thread_that_has_not_used_cuda():
    x, out = random(8, 256), random(8, 256)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rmsnorm, x, None, out=out).result()
    assert_rounded_once(out, rmsnorm64(x, None))


@pytest.mark.wgmma
@pytest.mark.parametrize("name", ["linear", "attention"])
def test_tensor_maps_from_a_thread_that_has_not_used_cuda(name):
    x = random(1, 512, 1, 128)
    call = partial(linear, x, x.view(512, 128)) if name == "linear" else partial(attention, x, x, x)
    expected = call()
    call()  # The thread's tensors then come from torch's cache, which needs no context.
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call).result(), expected)


@pytest.mark.parametrize("width", [3072, 65536])
def test_repeated_calls_agree_bit_for_bit(width):
    x, weight = random(200, width), random(width)
    first = rmsnorm(x, weight)
    assert_rounded_once(first, rmsnorm64(x, weight))
    assert all(torch.equal(rmsnorm(x, weight), first) for _ in range(100))


def test_runs_on_the_device_of_its_tensors():
    if torch.cuda.device_count() < 2 or torch.cuda.get_device_capability(1) != (9, 0):
        pytest.skip("needs a second H100")
    x, weight = random(8, 256).to("cuda:1"), random(256)
    with pytest.raises(ValueError, match="weight is on cuda:0, but input is on cuda:1"):
        rmsnorm(x, weight)
    weight = weight.to("cuda:1")
    assert_rounded_once(rmsnorm(x, weight), rmsnorm64(x, weight))
    assert torch.cuda.current_device() == 0
