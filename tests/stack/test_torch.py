"""What every operator promises as part of a PyTorch program."""

import subprocess
import sys
import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode

import cute_kernels as ck
from cute_kernels.launch.explain import make_call
from cute_kernels.launch.operator import OPERATORS
from tests.attention.test_safety import capture
from tests.calls import NAMES, as_list, assert_identical, cloned, effects, example, tensors_of

every_operator = pytest.mark.parametrize("name", NAMES)


def test_every_operator_is_covered():
    assert set(NAMES) == set(OPERATORS) < set(ck.__all__)


@every_operator
def test_opcheck(device, name):
    op, arguments = example(name, device)
    operator, call = make_call(op, **arguments)
    call = operator.allocate(call)
    torch.library.opcheck(operator.torch_op.overload, tuple(operator.torch_op.flatten(call)))


@every_operator
def test_one_compiled_graph_serves_every_batch(device, name):
    torch.compiler.reset()
    op = getattr(ck, name)
    options = dict(backend="aot_eager", fullgraph=True, dynamic=True)
    compiled = torch.compile(lambda **call: op(**call), **options)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        for batch, stance in ((3, "default"), (5, "fail_on_recompile")):
            _, call = example(name, device, batch)
            with torch.compiler.set_stance(stance):
                assert_identical(effects(compiled, cloned(call)), effects(op, cloned(call)))


def test_a_layer_under_inductor(device):
    torch.compiler.reset()
    _, attention = example("xqa_append_decode", device)
    qkv, weight = attention.pop("qkv"), torch.ones(128, dtype=torch.bfloat16, device=device)

    def layer(x, residual, attention):
        normed = ck.fused_add_rms_norm(x * 2, residual, weight)
        return ck.xqa_append_decode(normed, **attention)[0] * 2

    compiled = torch.compile(layer, fullgraph=True)
    ours, eager = ([qkv, qkv.clone(), cloned(attention)] for _ in range(2))
    assert_identical(compiled(*ours), layer(*eager))
    assert_identical([ours[1], tensors_of(ours[2])], [eager[1], tensors_of(eager[2])])


@pytest.mark.gpu
def test_inductors_cuda_graphs():
    op, call = example("xqa_decode", "cuda")
    compiled = torch.compile(lambda **call: op(**call), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        call["q"].normal_()
        assert_identical(compiled(**call), op(**call))


@every_operator
def test_meta_and_fake_tensors_get_shapes(name):
    op, call = example(name, "cpu")
    expected = [(x.shape, x.dtype) for x in as_list(op(**cloned(call)))]
    mode = FakeTensorMode()
    for convert in (lambda x: x.to("meta"), mode.from_tensor):
        result = op(**call | {key: convert(value) for key, value in tensors_of(call).items()})
        assert [(x.shape, x.dtype) for x in as_list(result)] == expected


@every_operator
def test_backward_raises(device, name):
    op, call = example(name, device)
    in_place = {"state", "residual", *["x"] * (name == "fused_add_rms_norm")}
    source = next(
        x for k, x in tensors_of(call).items() if x.is_floating_point() and k not in in_place
    )
    source.requires_grad_()
    result = next(x for x in as_list(op(**call)) if x.is_floating_point())
    with pytest.raises(RuntimeError, match=f"{name} is forward-only"):
        (result.sum() + source.sum()).backward()


def test_a_compiled_backward_raises_only_when_it_runs():
    weight = torch.ones(8, requires_grad=True)
    out = torch.compile(ck.rms_norm, backend="aot_eager", fullgraph=True)(torch.ones(2, 8), weight)
    with pytest.raises(RuntimeError, match="forward-only"):
        out.sum().backward()


def test_dlpack_arrays_are_written_in_place(device):
    library = pytest.importorskip("numpy" if device == "cpu" else "cupy")
    x, residual = library.ones((2, 3, 64), dtype="float32")
    ck.fused_add_rms_norm(x, residual, library.full(64, 3, dtype="float32"), eps=0.0)
    assert (residual == 2).all() and abs(x - 3).max() < 1e-6


def test_importing_loads_no_compiler_and_makes_no_context():
    code = (
        "import sys, torch, cute_kernels, cute_kernels.compat\n"
        "assert not torch.cuda.is_initialized()\n"
        "assert not {'cutlass', 'tvm_ffi', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
@every_operator
def test_pdl_behind_a_producer_that_writes_every_input_late(name):
    from tests.late_writer import write_late

    op, call = example(name, "cuda")
    expected = effects(op, cloned(call) | {"enable_pdl": False})
    live = cloned(call)
    buffers = [
        torch.empty_like(x, memory_format=torch.contiguous_format)
        for x in tensors_of(call).values()
    ]
    offsets = torch.tensor([0] + [-(-x.nbytes // 256) * 256 for x in buffers]).cumsum(0).tolist()
    source, target = torch.zeros(2, offsets[-1], dtype=torch.uint8, device="cuda")
    for (key, value), offset in zip(tensors_of(call).items(), offsets, strict=False):
        held, live[key] = (
            x[offset : offset + value.nbytes].view(value.dtype).view(value.shape)
            for x in (source, target)
        )
        held.copy_(value)
    op(**cloned(call))  # leaves a workspace, so that no other kernel comes between the two
    for _ in range(3):
        target.fill_(0xFF)
        write_late(source.view(torch.int32), target.view(torch.int32))
        assert_identical(effects(op, live | {"enable_pdl": True}), expected)


@pytest.mark.gpu
@every_operator
def test_a_graph_and_two_threads_give_the_eager_bits(name):
    op, call = example(name, "cuda")
    expected = effects(op, cloned(call))
    graph, replayed = capture(lambda: effects(op, cloned(call)))
    graph.replay()
    torch.cuda.synchronize()
    results = [replayed]

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.extend(effects(op, cloned(call)) for _ in range(20))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert len(results) == 41
    for result in results:
        assert_identical(result, expected)
