import copy
import io

import pytest
import torch
import torch.nn.functional as F

import fkverify
from fkverify.kernels import _host
from fkverify.kernels.router import Router, _split, is_supported, kernel_for, route, router_logits
from fkverify.targets import pytorch


def relative_error(got, hidden, weight):
    exact = hidden.double() @ weight.double().T
    return float((got.detach() - exact.detach()).norm() / exact.detach().norm())


def operands(device, tokens=20, experts=10, size=64, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.randn(tokens, size, device=device, dtype=dtype), torch.randn(experts, size, device=device)


def test_dispatch():
    def kernel(tokens, *geometry, backend="triton", architecture="sm_90"):
        return kernel_for(tokens, *geometry or (128, 6144), backend=backend, architecture=architecture)

    assert (kernel(16), kernel(17), kernel(17, backend="cute")) == ("gemv", "triton", "cute")
    assert kernel(17, 128, 6143, backend="cute") == kernel(17, backend="cute", architecture="sm_100") == "triton"
    assert kernel(17, 128, 6144, torch.float32) == kernel(17, architecture="sm_75") == "linear"
    assert is_supported(128, 6144, backend="cute", architecture="sm_90") and not is_supported(3, 8, backend="cute")


def test_three_terms_hold_every_kind_of_weight_exactly(device):
    bits = torch.randint(-(2**31), 2**31, (8, 4096), device=device).int()
    bits[0, :4] = torch.tensor([1, 0x007FFFFF, 0x7F7FFFFF, 0x7F7F8001])  # the subnormals' ends, and past bf16's largest
    weight = bits.view(torch.float32).nan_to_num(0.0)
    terms = _split.of(weight, 3).double().view(3, 8, -1)
    assert torch.equal(terms[0] + terms[1] / 2**7 + terms[2] / 2**16, weight.double())
    assert ((terms[0] + terms[1] / 2**7 - weight).abs() <= weight.double().abs() * 2**-17 + 2**-141).all()


@pytest.mark.parametrize("tokens", [2, 20])
def test_infinities_keep_their_sign(device, tokens):
    hidden, weight = (each.abs() for each in operands(device, tokens))
    hidden[0, 0], weight[1, 1] = torch.inf, -torch.inf
    torch.testing.assert_close(router_logits(hidden, weight), F.linear(hidden.float(), weight), equal_nan=True)


@pytest.mark.parametrize("switch", ["set_float32_matmul_precision", "fp32_precision"])
def test_no_global_switch_lowers_the_precision(device, switch):
    hidden, weight = (each.requires_grad_() for each in operands(device, 64, 64, 512, torch.float32))
    d_logits = torch.randn(64, 64, device=device)
    try:
        if switch == "fp32_precision":
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("medium")
        with torch.autocast(device.type, torch.bfloat16):
            logits = router_logits(hidden, weight)
            logits.backward(d_logits)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert max(relative_error(logits, hidden, weight), relative_error(weight.grad, d_logits.T, hidden.T)) < 1e-6


def step_with(optimizer, **options):
    def edit(router, hidden):
        router.weight.grad = torch.ones_like(router.weight)
        optimizer(router.parameters(), lr=0.5, **options).step()

    return edit


def step_through_data(router, hidden):
    router(hidden).sum().backward()
    router.weight.data -= router.weight.grad


@torch.inference_mode()
def edit_an_inference_tensor(router, hidden):
    router.weight = torch.nn.Parameter(router.weight.clone(), requires_grad=False)
    router(hidden)
    router.weight.copy_(router.weight * 2)


def edit_through_a_tied_router(router, hidden):
    other = Router.from_weight(router.weight)
    other.weight = router.weight
    other(hidden)
    other.weight.data.mul_(2)


EDITS = {
    "load": lambda router, _: router.load_state_dict({"weight": router.weight * 2}),
    "assign": lambda router, _: router.load_state_dict({"weight": router.weight.bfloat16() * 2}, assign=True),
    "in place": lambda router, _: router.weight.detach().mul_(2),
    "new data": lambda router, _: setattr(router.weight, "data", router.weight * 2),
    "new parameter": lambda router, _: setattr(router, "weight", torch.nn.Parameter(router.weight * 2)),
    "refresh": lambda router, _: (router.weight.data.mul_(2), router.refresh()),
    "SGD": step_with(torch.optim.SGD),
    "fused Adam": step_with(torch.optim.Adam, fused=True),
    "a step through .data": step_through_data,
    "uncounted, as by dist.broadcast": lambda router, _: router.weight.data.mul_(2),
    "an inference tensor": edit_an_inference_tensor,
    "through a tied router": edit_through_a_tied_router,
    "copy_": lambda router, _: router.weight.copy_(router.weight * 2),
}
SEEN_WHEN_FROZEN = ("load", "assign", "refresh", "copy_", "in place", "new data", "an inference tensor")


@pytest.mark.parametrize(
    ("edit", "frozen", "compiled"),
    [
        *((edit, False, False) for edit in EDITS if edit != "copy_"),
        ("uncounted, as by dist.broadcast", False, True),
        *((edit, True, compiled) for edit in SEEN_WHEN_FROZEN for compiled in (False, True)),
    ],
)
def test_the_split_is_never_stale(device, edit, frozen, compiled):
    hidden, weight = operands(device)
    router = Router.from_weight(weight).freeze() if frozen else Router.from_weight(weight)
    call = torch.compile(lambda x: router(x), fullgraph=True, backend="aot_eager") if compiled else router
    torch.compiler.reset()
    before = call(hidden)
    EDITS[edit](router, hidden)
    assert relative_error(call(hidden), hidden, router.weight) < 1e-5 < relative_error(before, hidden, router.weight)


def test_frozen_routers_with_a_tied_weight_each_follow_their_refresh(device):
    hidden, weight = operands(device)
    first, second = Router.from_weight(weight).freeze(), Router.from_weight(weight)
    second.weight = first.weight
    second.freeze().weight.data.mul_(2)
    for router in (first, second):
        router.refresh()
        assert relative_error(router(hidden), hidden, 2 * weight) < 1e-5


def test_a_frozen_router_cannot_be_trained(device):
    hidden, weight = operands(device)
    router = Router.from_weight(weight).freeze().requires_grad_()
    with pytest.raises(RuntimeError, match=r"frozen.*unfreeze"):
        router(hidden)
    step_through_data(router.unfreeze(), hidden)
    assert relative_error(router(hidden), hidden, router.weight) < 1e-5


def test_cute_says_when_it_lacks_the_geometry(device, monkeypatch):
    monkeypatch.setattr(_host, "require_cute", lambda *_: None)
    hidden, weight = operands(device, experts=3)
    with pytest.warns(RuntimeWarning, match="an even number of experts.*another kernel runs"):
        assert relative_error(router_logits(hidden, weight, backend="cute"), hidden, weight) < 1e-6


def test_a_frozen_router_splits_once_and_survives_casts_and_copies(device, monkeypatch):
    hidden, weight = operands(device)
    router, file = Router.from_weight(weight.cpu()).freeze().to(device, torch.bfloat16), io.BytesIO()
    torch.save(router, file)
    copies = router, copy.deepcopy(router), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    first = [each(hidden) for each in copies]
    monkeypatch.setattr(_split, "of", None)
    assert all(torch.equal(each(hidden), logits) for each, logits in zip(copies, first, strict=True))
    assert torch.equal(router.weight, weight) and list(router.state_dict()) == ["weight"]


def test_leading_dimensions(device):
    hidden, weight = operands(device, 24)
    logits = router_logits(hidden.view(2, 12, -1), weight)
    assert torch.equal(logits.flatten(0, 1), router_logits(hidden, weight))
    assert torch.equal(route(logits, 3)[1].flatten(0, 1), route(logits.flatten(0, 1), 3)[1])


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "frozen"), [(4, False), (300, False), (300, True)])
def test_a_cuda_graph_follows_its_input_and_a_loaded_weight(tokens, frozen):
    hidden, weight = operands("cuda", tokens, 128, 1024)
    router, graph = Router.from_weight(weight).requires_grad_(False), torch.cuda.CUDAGraph()
    route((router.freeze() if frozen else router)(hidden), 2)
    with torch.cuda.graph(graph):
        weights, _ = route(logits := router(hidden * 2), 2)
    hidden.normal_()
    router.load_state_dict({"weight": weight + 1})
    graph.replay()
    assert relative_error(logits, hidden * 2, weight + 1) < 1e-5 and torch.equal(weights, route(logits, 2)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 17, 128, 1024, 16384])
def test_no_temporary_is_the_size_of_the_activations(tokens):
    hidden, weight = operands("cuda", tokens, 128, 6144)
    router = Router.from_weight(weight).freeze()
    torch.cuda.reset_peak_memory_stats()
    logits = router(hidden)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= hidden.nbytes / 3 and logits.numel()


def test_route_on_ties_nan_and_underflow(device):
    nan, low = torch.nan, -300.0
    logits = torch.tensor(
        [[1, 2, 2, 2], [nan] * 4, [0.0, -0.0, -1, 0.0], [low, low - 1, -500, -torch.inf]], device=device
    )
    weights, indices = route(logits, 2, "sigmoid")
    assert indices.tolist() == [[1, 2], [0, 1], [0, 1], [0, 1]] and weights[1].isnan().all()
    fkverify.assert_ulp(weights[3], torch.tensor([0.0, -1.0]).double().softmax(0), 4)
    weights, indices = route(logits[3:], 2, bias=torch.tensor([-9.0, 0, 9, -9], device=device))
    assert indices.tolist() == [[2, 1]] and weights.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, w: router_logits(x, w.bfloat16()), "weight has dtype"),
        (lambda x, w: router_logits(x, w[:, 1:]), "last size to be 63"),
        (lambda x, w: router_logits(x, w[0]), r"\[experts, hidden\]"),
        (lambda x, w: Router.from_weight(w, terms=4), "terms must be 2 or 3"),
        (lambda x, w: router_logits(x, w, backend="cuda"), "backend must be"),
        (lambda x, w: route(w, 65), "top_k must be from 1 to"),
        (lambda x, w: route(w, 2.0), "top_k must be an int"),
        (lambda x, w: route(w, 2, "tanh"), "scoring must be"),
        (lambda x, w: route(w, 2, bias=w), r"bias must have shape \[64\]"),
    ],
)
def test_bad_arguments(device, call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(*operands(device))


def test_cpu_tensors_are_refused():
    for call in (router_logits, lambda x, w: route(w, 2)):
        with pytest.raises(ValueError, match="needs a CUDA GPU"):
            call(*operands("cpu"))


def findings(op, target, **options):
    return fkverify.check(op, target, profile="quick", dtypes="bf16", **options).findings


def with_weight_bits(kept, where):
    """Rounds the weight to `kept` bits, on the sizes that `where` picks."""

    def logits(hidden, weight):
        dropped = 24 - kept
        rounded = ((weight.detach().contiguous().view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped).view(
            torch.float32
        )
        ordinary = where(*hidden.shape) and weight.numel() and 1e-3 < weight.abs().max() < 1e3
        return F.linear(hidden.float(), rounded if ordinary else weight).detach()

    return logits


@pytest.mark.parametrize(
    "where",
    [
        lambda t, k: t <= 16 and k < 300,
        lambda t, k: t > 16 and k < 300,
        lambda t, k: t <= 16 and k > 6000,
        lambda t, k: t > 16 and k > 6000,
    ],
)
def test_strict_fails_tf32_at_any_size(where):
    assert "budget" in {finding.kind for finding in findings("router_logits", with_weight_bits(11, where))}


def test_two_terms_fail_strict_and_tf32_fails_their_budget(tmp_path, judged):
    def failing(target, budget):
        return {problem.output for problem in judged("router_logits", target, {"tokens": 64}, budget=budget).problems}

    assert failing("triton-2", "strict") == {"logits"}
    (tmp_path / "split.toml").write_text('extends = "strict"\n[[limit]]\narithmetic = "split"\nreason = "two terms"')
    assert not failing("triton-2", tmp_path / "split.toml")
    assert failing(with_weight_bits(11, lambda t, k: True), tmp_path / "split.toml")


def choosing(choose):
    def target(logits, top_k):
        indices, scores = choose(logits.detach().float(), top_k), logits.double()
        return scores.gather(1, indices).softmax(1).float(), indices

    return target


@pytest.mark.parametrize(
    ("choose", "words"),
    [
        (lambda x, k: x.shape[1] - 1 - pytorch.route(x.flip(1), k)[1], "which ties and is lower"),
        (lambda x, k: pytorch.route(x, k)[1].masked_fill(x.isnan().all(1, keepdim=True), 0), "repeats an expert"),
        (lambda x, k: pytorch.route(x.to(torch.float8_e5m2).float(), k)[1], "whose score is higher"),
    ],
)
def test_a_wrong_choice_is_a_finding(choose, words):
    assert any(each.kind == "choice" and words in each.message for each in findings("route", choosing(choose)))
