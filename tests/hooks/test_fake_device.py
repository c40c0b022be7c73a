"""Under `Device.active()` a target's code finds a GPU. This file's code is a target's."""

import functools
import io

import pytest
import torch
import triton
from triton.tools.mxfp import MXFP4Tensor

from fkverify.emulation.unrounded import roundings_off
from fkverify.errors import CannotVerify
from fkverify.running import devices

MAKERS = {
    "string": lambda: torch.ones(2, device="cuda"),
    "device": lambda: torch.tensor([1.0, 1.0], device=torch.device("cuda", 0)),
    "index": lambda: torch.full((2,), 1.0, device=torch.cuda.current_device()),
    "like": lambda: torch.ones_like(torch.zeros(2), device="cuda:0"),
    "method": lambda: torch.zeros(1).new_ones(2, device="cuda"),
    "cuda": lambda: torch.ones(2).cuda(),
    "to": lambda: torch.ones(2, dtype=torch.int8).to("cuda", torch.float32),
    "pinned": lambda: torch.ones(2, pin_memory=True).pin_memory().to(device="cuda", non_blocking=True),
    "legacy": lambda: torch.ones(2, dtype=torch.int8).type(torch.cuda.FloatTensor),
    "module": lambda: torch.nn.LayerNorm(2, device="cuda").cuda().to("cuda").weight,
    "default": lambda: within(torch.device("cuda"), lambda: torch.ones(2)),
    "loaded": lambda: torch.load(saved(torch.ones(2)), map_location="cuda"),
    "triton's": lambda: MXFP4Tensor(size=(2,), device="cuda").random().to(torch.float32) * 0 + 1,
}


def within(context, function):
    with context:
        return function()


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def as_the_verifier(source):
    return eval(source, {"__name__": "fkverify.checking.judge", "torch": torch})


@pytest.mark.parametrize("way", MAKERS)
def test_a_tensor_asked_for_on_cuda_is_made_on_the_cpu(way):
    with devices.load("cpu").active():
        made = MAKERS[way]()
        assert made.is_cuda and made.get_device() == 0
    assert made.is_cpu and made.dtype == torch.float32 and made.tolist() == [1, 1]


def test_there_is_one_gpu_and_it_is_the_chosen_one(emulated):
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1 and torch.version.hip is None
    assert torch.cuda.get_device_capability("cuda") == (9, 0) and torch.cuda.get_device_name() == "NVIDIA H100"
    assert triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"] == 232448
    with pytest.raises(RuntimeError, match="no cuda:1"):
        torch.ones(1, device="cuda:1")


def test_streams_events_and_generators_work_and_graphs_are_named_as_missing(emulated):
    start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(side):
        first = torch.randn(4, device="cuda", generator=torch.Generator(device="cuda").manual_seed(3))
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.manual_seed(3)
    assert torch.equal(first, torch.randn(4, device="cuda")) and start.elapsed_time(end) > 0
    with pytest.raises(CannotVerify, match="CUDA graphs"):
        torch.cuda.CUDAGraph()


def test_autocast_for_cuda_narrows_and_reaches_custom_functions(emulated):
    class Widened(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled() and (x @ x).dtype == torch.float16
        assert Widened.apply(x @ x).dtype == torch.float32
    assert (x @ x).dtype == torch.float32


def test_autocast_for_cuda_widens_what_cudas_does_and_the_cpus_stays_as_it_was():
    def dtypes(device):
        with torch.autocast(device, torch.bfloat16):
            return {each.dtype for each in (x.softmax(0), x.sum(), x.exp(), torch.layer_norm(x, [2]))}

    x = torch.ones(2, dtype=torch.bfloat16)
    with devices.load("cpu").active():
        assert (dtypes("cuda"), dtypes("cpu")) == ({torch.float32}, {torch.bfloat16})
    assert dtypes("cpu") == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_of_16_bit_floats_may_keep_its_fp32_sum(emulated, dtype):
    row, column = torch.tensor([[1, 2**-12]], dtype=dtype), torch.ones(2, 1, dtype=dtype)
    with devices.load("cpu").active():  # blocks may nest
        total = torch.mm(row, column, out_dtype=torch.float32)
    assert total.item() == 1 + 2**-12
    torch.addmm(total, row, column, out_dtype=torch.float32, alpha=2, out=total)
    assert total.item() == 3 + 3 * 2**-12
    with pytest.raises(RuntimeError):
        torch.mm(row, column.float(), out_dtype=torch.float32)


def test_the_verifier_gets_the_real_functions_and_nothing_outlasts_the_block(monkeypatch):
    def state():
        return torch.zeros, torch.cuda.is_available, torch.Tensor.to, torch.autocast.__enter__, type(torch.cuda)

    before, cached = state(), functools.cache(lambda: torch.cuda.is_available())
    with devices.load("cpu").active():
        assert as_the_verifier("torch.zeros, torch.cuda.is_available") == before[:2] != state()[:2]
        imported = torch.cuda.is_available
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: "patched")
            assert torch.cuda.is_available() == "patched"
        assert cached() is True
    assert state() == before and imported() == cached() == torch.cuda.is_available()


def test_an_op_that_is_registered_for_cuda_alone_runs_meanwhile():
    @torch.library.custom_op("test_fake_device::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    with devices.load("cpu").active():
        assert double(torch.ones(1)) == 2
        assert torch.histc(torch.tensor([0, 2, 2]), bins=3, min=0, max=2).tolist() == [1, 0, 2]
        with roundings_off() as off:
            assert off.value(double(torch.ones(1).bfloat16() / 3)) == 2 / 3
        with pytest.raises(NotImplementedError, match="none in Python for CUDA"):
            torch.ops.aten._fused_dropout(torch.ones(1), 0.5)
    with pytest.raises(NotImplementedError):
        double(torch.ones(1))


def test_what_a_library_cached_before_any_gpu_was_faked_stays_in_every_block():
    cached = functools.cache(lambda: torch.cuda.is_available())
    before = cached()
    for _ in range(2):
        with devices.load("cpu").active():
            assert torch.cuda.is_available() and cached() == before


def test_an_unsorted_top_k_has_cudas_order():
    x, device = torch.tensor([[3.0, 7, 1, 5, 9, 8]]), devices.load()
    with device.active():
        assert x.to(device.torch).topk(4, sorted=False).indices.tolist() == [[1, 4, 5, 3]]
        assert x.to(device.torch).T.topk(3, 0, largest=False, sorted=False).values.tolist() == [[3], [1], [5]]


@pytest.mark.parametrize("name", ["index_add", "index_add_", "scatter_add", "scatter_add_"])
def test_a_16_bit_sum_at_indices_rounds_after_each_addition(name):
    with (device := devices.load()).active():
        total, terms = (torch.zeros(rows, 32, dtype=torch.bfloat16, device=device.torch) for rows in (2, 300))
        places = torch.ones(300, dtype=torch.int64, device=device.torch)
        places = places[:, None].expand(300, 32) if "scatter" in name else places
        summed = getattr(total, name)(0, places, terms.requires_grad_() + 1)
        assert summed[:, 0].tolist() == [0, 256] and (summed is total) == name.endswith("_")
        assert torch.autograd.grad(summed.sum(), terms)[0].eq(1).all()
