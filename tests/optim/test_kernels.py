"""Every kernel against the readable update, over dtypes and awkward shapes."""

import copy
import importlib
import os
import shutil
import subprocess
import sys

import pytest
import torch

from hf_lr_extras import AdamW, RAdam, get_scheduler
from hf_lr_extras.optim.kernels import choice, formats
from tests.helpers import ROOT

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
cuda = pytest.mark.cuda
ONE_PASS = [
    ("cpu", "numba"),
    pytest.param(
        "cpu", "triton", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="runs on the GPU instead")
    ),
    pytest.param("cuda", "triton", marks=cuda),
]
KERNELS = [*ONE_PASS, pytest.param("cuda", "torch", marks=cuda)]
MODULES = {"numba": "numba", "triton": "triton", "fused": "fused", "torch": "reference"}


@pytest.fixture
def ran(monkeypatch):
    """The kernel of each batch, in order."""
    found = []
    for kernel, name in MODULES.items():
        module = importlib.import_module(f"hf_lr_extras.optim.kernels.{name}")
        monkeypatch.setattr(module, "run", lambda batch, k=kernel, run=module.run: found.append(k) or run(batch))
    return found


def awkward(dtype, device):
    def new(*shape):
        return torch.randn(shape).to(device, dtype)

    torch.manual_seed(0)
    tensors = [new(), new(0), new(3, 0), new(1), new(127), new(129), new(2048), new(16385), new(37, 5).t()]
    tensors += [new(2, 3, 5, 7).contiguous(memory_format=torch.channels_last), new(9, 40)[:, ::2], new(4100)[1:]]
    return [torch.nn.Parameter(tensor) for tensor in tensors]


def value(optimizer, param):
    if param.dtype == torch.float32:
        return param.detach().cpu()
    return formats.widen(param.detach(), optimizer.state[param].get("remainder")).cpu()


def give_gradients(step, *parameter_lists):
    for params in zip(*parameter_lists, strict=True):
        grad = torch.randn(params[0].shape) * 10 ** torch.randint(-3, 1, params[0].shape).float()
        for p in params:  # In turn with the weight's layout and contiguous.
            layout = torch.preserve_format if step % 2 else torch.contiguous_format
            p.grad = torch.empty_like(p, memory_format=layout).copy_(grad)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize(("device", "kernel"), KERNELS)
def test_kernel_matches_readable_update(ran, device, kernel, dtype, decoupled):
    assert_matches_readable_update(ran, device, kernel, dtype, decoupled)


def test_the_fused_kernel_matches_it_in_the_rectified_updates_that_it_serves(ran, device):
    assert_matches_readable_update(ran, device, "fused", torch.float32, True)


def assert_matches_readable_update(ran, device, kernel, dtype, decoupled):
    ours, plain = awkward(dtype, device), awkward(dtype, "cpu")
    settings = {"lr": 1e-2, "betas": (0.9, 0.95), "weight_decay": 0.1, "decoupled_weight_decay": decoupled}
    fast, readable = RAdam(ours, kernel=kernel, **settings), RAdam(plain, kernel="torch", **settings)
    for step in range(8):
        give_gradients(step, ours, plain)
        if step % 3 == 0:
            torch.testing.assert_close(fast.clip_next_step(9.0).cpu(), readable.clip_next_step(9.0), rtol=1e-5, atol=0)
        ran.clear()
        fast.step()
        assert set(ran) == {"torch" if kernel == "fused" and step < 5 else kernel}
        readable.step()
    for a, b in zip(ours, plain, strict=True):
        torch.testing.assert_close(value(fast, a), value(readable, b), rtol=1e-6, atol=1e-7)
        torch.testing.assert_close(fast.state[a]["exp_avg"].cpu(), readable.state[b]["exp_avg"], rtol=1e-5, atol=1e-7)
        torch.testing.assert_close(
            fast.state[a]["exp_avg_sq"].cpu(), readable.state[b]["exp_avg_sq"], rtol=2e-5, atol=1e-10
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("device", "kernel"), KERNELS)
def test_8bit_kernel_matches_readable_update(ran, device, kernel, dtype):
    """From equal states, only a value within fp32 rounding of a boundary may land on the next level."""
    ours, plain = awkward(dtype, device), awkward(dtype, "cpu")
    settings = {"lr": 1e-2, "betas": (0.9, 0.95), "weight_decay": 0.1, "state_bits": 8}
    fast, readable = RAdam(ours, kernel=kernel, **settings), RAdam(plain, kernel="torch", **settings)
    for step in range(8):
        fast.load_state_dict(readable.state_dict())
        for a, b in zip(ours, plain, strict=True):
            a.data.copy_(b)
        give_gradients(step, ours, plain)
        if step % 3 == 0:
            fast.clip_next_step(9.0), readable.clip_next_step(9.0)
        ran.clear()
        fast.step()
        assert set(ran) == {kernel}
        readable.step()
        for key in ("exp_avg", "exp_avg_sq"):
            a, b = (torch.cat([s[key].cpu().flatten().int() for s in o.state.values()]) for o in (fast, readable))
            assert (a - b).abs().max() <= 1
            assert (a != b).float().mean() < 1e-3
        a, b = (torch.cat([o.state[p]["scales"].cpu() for p in ps]) for o, ps in ((fast, ours), (readable, plain)))
        torch.testing.assert_close(a, b, rtol=1e-5, atol=0)
        a, b = (torch.cat([p.detach().cpu().flatten().float() for p in params]) for params in (ours, plain))
        torch.testing.assert_close(a, b, rtol=2 * torch.finfo(dtype).eps, atol=1e-7)
        assert dtype == torch.float32 or (a != b).float().mean() < 1e-3


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("device", "kernel"), [("cpu", "torch"), *KERNELS])
def test_an_overwritten_weight_stays_whatever_its_remainder(device, kernel, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    every = every[every.isfinite() & ((every == 0) | (every.float().abs() > 1e-30))].to(device)
    p = torch.nn.Parameter(torch.zeros_like(every))
    p.grad = torch.zeros_like(p)
    optimizer = RAdam([p], lr=0.0, kernel=kernel)
    optimizer.step()
    half = 1 << formats.DROPPED_BITS[dtype] - 1
    for stale in (-half, half - 1):
        p.data.copy_(every)
        optimizer.state[p]["remainder"].fill_(stale)
        optimizer.step()
        assert torch.equal(p, every)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("device", "kernel"), [("cpu", "torch"), *KERNELS])
def test_a_nan_is_not_hidden(device, kernel, dtype):
    p = torch.nn.Parameter(torch.ones(3, dtype=dtype, device=device))
    p.grad = torch.tensor([torch.nan, torch.inf, 0], dtype=dtype, device=device)
    optimizer = RAdam([p], kernel=kernel)
    assert not optimizer.clip_next_step(torch.inf).isfinite()
    optimizer.step()
    assert p[0].isnan() and p[1] == -torch.inf and p[2] == 1


@pytest.mark.parametrize("bits", [32, 8])
def test_staging_in_parts_equals_a_contiguous_weight(bits, device):
    torch.manual_seed(0)
    weight = torch.randn(700, 3001, device=device).bfloat16().t()
    params = [torch.nn.Parameter(weight), torch.nn.Parameter(weight.contiguous())]
    optimizers = [RAdam([p], lr=0.1, state_bits=bits) for p in params]
    for _ in range(2):
        grad = torch.randn(weight.shape, device=device).bfloat16()
        for p, optimizer in zip(params, optimizers, strict=True):
            p.grad = grad
            optimizer.step()
    assert torch.equal(*params)


def test_without_numba_fp32_runs_on_the_fused_kernel(monkeypatch):
    monkeypatch.setattr(choice, "_is_installed", lambda library: False)
    p = torch.nn.Parameter(torch.ones(4))
    p.grad = torch.ones(4)
    optimizer = RAdam([p])
    with torch.profiler.profile() as profile:
        for _ in range(8):
            optimizer.step()
    assert sum(event.name == "aten::_fused_adamw_" for event in profile.events()) == 3  # Updates 6 to 8 are rectified.


def test_numba_keeps_torchs_thread_count_and_survives_forked_workers():
    program = """
import numba, torch
from hf_lr_extras import RAdam
results = []
for threads in (1, 2):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    p = torch.nn.Parameter(torch.randn(100_000))
    optimizer = RAdam([p], kernel="numba")
    for epoch in range(2):
        for _ in torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"):
            p.grad = torch.randn(100_000)
            optimizer.clip_next_step(1.0)
            optimizer.step()
    assert torch.get_num_threads() == numba.get_num_threads() == threads
    results.append(p)
assert torch.equal(*results)
"""
    environment = {**os.environ, "NUMBA_NUM_THREADS": "4", "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200, env=environment)


def test_the_triton_kernel_compiles_in_every_mode_for_every_gpu_with_wide_loads():
    program = """
import itertools, triton
from triton.backends.compiler import GPUTarget
from hf_lr_extras.optim.kernels.triton import KINDS, TILES, launch_options, update_kernel
for arch, dtype, bits, clips in itertools.product((80, 90, 100), KINDS, TILES, (True, False)):
    options = launch_options(dtype, bits) | ({} if clips else {"grad_factor": None})
    constants = {name: options.pop(name) for name in update_kernel.arg_names if name in options}
    types = dict.fromkeys(update_kernel.arg_names, "fp32") | {"table": "*i64", "rows": "i32", "grad_factor": "*fp32"}
    source = triton.compiler.ASTSource(update_kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    kernel = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    ptx = kernel.asm["ptx"]
    assert f".target sm_{arch}" in ptx and ("ld.global.v4" in ptx or "ld.global.v2.b64" in ptx) and kernel.asm["cubin"]
"""
    subprocess.run([sys.executable, "-c", program], check=True, env={**os.environ, "TRITON_INTERPRET": "0"})


@pytest.mark.parametrize(
    ("library", "dtype", "replacement"), [("triton", torch.bfloat16, "torch"), ("numba", torch.float32, "fused")]
)
def test_auto_replaces_a_kernel_that_cannot_be_compiled_and_says_so(
    ran, monkeypatch, caplog, library, dtype, replacement
):
    def without_compiler(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setitem(choice._ONE_PASS, "cpu", library)
    monkeypatch.setattr(choice, "_works", {})
    monkeypatch.setattr(f"hf_lr_extras.optim.kernels.{library}.run", without_compiler)
    p = torch.nn.Parameter(torch.ones(3, dtype=dtype))
    p.grad = torch.ones_like(p)
    optimizer = AdamW([p], lr=0.25, weight_decay=0)
    optimizer.step(), optimizer.step()
    assert p.tolist() == pytest.approx([0.5] * 3) and ran == [replacement] * 2
    [line] = caplog.messages
    assert f"'{replacement}' kernel" in line and "C compiler" in line
    with pytest.raises(RuntimeError, match="C compiler"):
        AdamW([p], kernel=library).step()


@pytest.mark.parametrize(
    ("device", "bits", "gigabytes"),
    [("cpu", 8, 13), pytest.param("cuda", 8, 13, marks=cuda), pytest.param("cuda", 32, 30, marks=cuda)],
)
def test_a_tensor_past_two_to_the_31_elements(bits, gigabytes, device):
    if device == "cpu" and not os.environ.get("HF_LR_EXTRAS_LARGE_TESTS"):
        pytest.skip("on the CPU it takes 13 GB; set HF_LR_EXTRAS_LARGE_TESTS=1")
    if device == "cuda" and torch.cuda.mem_get_info()[0] < (gigabytes + 10) * 1e9:
        pytest.skip(f"needs {gigabytes + 10} GB of GPU memory")
    p = torch.nn.Parameter(torch.ones(2**31 + 4099, dtype=torch.bfloat16, device=device))
    p.grad = torch.ones_like(p)
    p.grad[-1] = 2
    RAdam([p], lr=0.25, betas=(0.5, 0.9), state_bits=bits).step()
    assert p[-1] == 0.5 and p[:-1].min() == p[:-1].max() == 0.75
    del p
    torch.cuda.empty_cache()


@cuda
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_cuda_step_does_not_wait_for_the_device(dtype):
    params = awkward(dtype, "cuda")
    optimizer = RAdam(params)
    give_gradients(1, params)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.clip_next_step(1.0)
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params[0]]["step"] == 2


def test_mixed_dtypes_and_devices_in_one_group(device):
    torch.manual_seed(0)
    kinds = [(torch.float64, "cpu"), (torch.float32, device), (torch.bfloat16, "cpu"), (torch.float16, device)]
    together = [torch.nn.Parameter(torch.randn(50).to(place, dtype)) for dtype, place in kinds]
    apart = copy.deepcopy(together)
    optimizers = [RAdam(together, lr=0.1), *(RAdam([p], lr=0.1) for p in apart)]
    for step in range(8):
        give_gradients(step, together, apart)
        for optimizer in optimizers:
            optimizer.step()
    assert all(map(torch.equal, together, apart))


def test_a_kernel_that_cannot_run_on_the_device_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    p = torch.nn.Parameter(torch.ones(1))
    p.grad = torch.ones(1)
    with pytest.raises(ValueError, match="'triton' does not run on cpu"):
        RAdam([p], kernel="triton").step()


def test_a_compiled_step_is_the_eager_one_and_is_not_compiled_again_for_a_new_rate():
    params = [torch.nn.Parameter(torch.ones(9)) for _ in range(2)]
    optimizers = [RAdam([p]) for p in params]
    schedulers = [get_scheduler("warmup_linear", optimizer, 0, 12) for optimizer in optimizers]
    steps = [optimizers[0].step, torch.compile(optimizers[1].step)]
    for update in range(10):
        give_gradients(update, params[:1], params[1:])
        with torch.compiler.set_stance("fail_on_recompile" if update > 1 else "default"):
            for step, scheduler in zip(steps, schedulers, strict=True):
                step()
                scheduler.step()
    assert torch.equal(*params) and not params[0].eq(1).any()


def test_the_kernels_load_where_no_cache_can_be_written(tmp_path):
    """Root may write anywhere but below a file, so the home and the ``__pycache__`` folders are files."""
    shutil.copytree(ROOT / "hf_lr_extras", tmp_path / "hf_lr_extras", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    program = """
import os, torch, triton, hf_lr_extras.optim.kernels.triton
assert hf_lr_extras.__file__.startswith(os.getcwd()) and os.path.isdir(triton.knobs.cache.dir)
p = torch.nn.Parameter(torch.ones(1))
p.grad = torch.ones(1)
hf_lr_extras.RAdam([p], lr=0.5, kernel="numba").step()
assert p == 0.5
"""
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "__pycache__"))
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, env=os.environ | home)
