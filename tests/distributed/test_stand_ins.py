"""Placement and memory within one process. ``meta`` stands in for a GPU, and a fake group or threads for the ranks."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from hf_lr_extras import AdamW, Muon, RAdam
from hf_lr_extras.esm.model import attention, encoder, initial, loading
from hf_lr_extras.optim.kernels import matrices
from hf_lr_extras.optim.kernels.state import local
from hf_lr_extras.optim.zero import Partition
from hf_lr_extras.settings import RunError
from hf_lr_extras.trainer import sharding
from hf_lr_extras.trainer.checkpoints import sharded
from hf_lr_extras.trainer.overriding import overriding
from tests.costs import Collectives, peak_bytes
from tests.helpers import make_trainer, tiny_model


@contextmanager
def fake_group(ranks):
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


class MetaAsGpu(Collectives):
    """Records collectives, and lets a meta tensor be copied back to the host, as ones."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        return super().__torch_dispatch__(func, types, args, kwargs)


def offloaded(shard, mesh):
    """As FSDP2 offloads: the shard is on the host, and the mesh is of GPUs."""
    return DTensor(shard, DTensor.from_local(shard, mesh, [Shard(0)])._spec, requires_grad=False)


OPTIMIZERS = {"radam": RAdam, "8 bits": partial(AdamW, state_bits=8), "muon": Muon}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_stays_beside_an_offloaded_weight_and_collectives_stay_on_the_gpu(monkeypatch, name):
    with fake_group(2):
        mesh = dist.DeviceMesh("meta", [0, 1])
        monkeypatch.setattr(torch, "meta", SimpleNamespace(device_count=lambda: 2), raising=False)
        p = torch.nn.Parameter(offloaded(torch.ones(4, 128, dtype=torch.bfloat16), mesh))
        p.grad = offloaded(torch.ones(4, 128, dtype=torch.bfloat16), mesh)
        optimizer = OPTIMIZERS[name]([p], lr=0.5)
        with MetaAsGpu() as gpu:
            optimizer.clip_next_step(1.0)
            optimizer.step()
        assert gpu.devices == {"meta"} and local(p).max() < 1
        room = sharded._empty_beside(p, p.shape, torch.float32)
        optimizer.load_state_dict(optimizer.state_dict())
        state = [value for value in optimizer.state[p].values() if isinstance(value, torch.Tensor)]
        assert {(type(each), len(each), local(each).device.type) for each in (room, *state)} == {(DTensor, 8, "cpu")}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_model_on_two_devices_keeps_each_state_beside_its_weight(name):
    """numba would crash on a meta tensor's address."""
    params = [torch.nn.Parameter(torch.ones(4, 128, device=device)) for device in ("cpu", "meta")]
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer = OPTIMIZERS[name](params, lr=0.5)
    with MetaAsGpu():
        optimizer.clip_next_step(100.0)
        optimizer.step()
    for p in params:
        assert {value.device for value in optimizer.state[p].values() if isinstance(value, torch.Tensor)} == {p.device}
    assert params[0].max() < 1


def test_a_resume_needs_no_more_memory_than_training(tmp_path):
    def peak(checkpoint):
        flags = {"optim": "radam", "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        flags |= {"per_device_train_batch_size": 1}
        model = partial(tiny_model, hidden_size=128, intermediate_size=128, num_hidden_layers=3)
        return peak_bytes(lambda: make_trainer(tmp_path, model(), **flags).train(checkpoint))

    training = peak(None)
    assert peak(str(tmp_path / "checkpoint-2")) < 1.1 * training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sharded_state_is_in_memory_once_while_it_loads(tmp_path, dtype, loopback):
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False, dtype=dtype) for _ in range(32)))
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
        model(torch.ones(64, dtype=dtype)).sum().backward()
        trained, resumed = RAdam(model.parameters()), RAdam(model.parameters())
        trained.step()
        saved = get_optimizer_state_dict(model, trained)
        dcp.save({"optimizer": saved}, checkpoint_id=tmp_path / sharded.FOLDER)
        with overriding(resumed, copies_loaded_state=False):
            peak = peak_bytes(lambda: sharded.load_optimizer(resumed, model, tmp_path, SimpleNamespace(fsdp_version=2)))
        assert peak < 1.1 * 32 * 64 * 64 * (8 if dtype == torch.float32 else 10)
        torch.testing.assert_close(list(resumed.state.values()), list(trained.state.values()), rtol=0, atol=0)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("shards", [1, 2], ids=["ddp", "replicas of two shards"])
def test_muons_temporaries_do_not_grow_with_the_ranks(monkeypatch, shards):
    def peak(ranks):
        with fake_group(ranks) as group:
            tensors = [torch.ones(64 // shards, 64) for _ in range(64)]
            if shards > 1:
                mesh = dist.init_device_mesh("cpu", (ranks // shards, shards))
                tensors = [DTensor.from_local(each, mesh, [Replicate(), Shard(0)]) for each in tensors]
            optimizer = Muon(params := list(map(torch.nn.Parameter, tensors)), process_group=group, precision="float32")
            for p in params:
                p.grad = torch.ones_like(p)
            optimizer.step()
            return peak_bytes(optimizer.step)

    monkeypatch.setitem(matrices._STACK_ELEMENTS, "cpu", 2 * 64 * 64)
    assert peak(16) < 1.1 * peak(2)


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_threads(ranks, function):
    """``function(process group)`` on each rank of a real gloo group."""

    def run(rank):
        group, gloo = dist.ProcessGroup(store, rank, ranks), dist.ProcessGroup.BackendType.GLOO
        group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, ranks))
        group._set_default_backend(gloo)
        return function(group)

    store = dist.HashStore()
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, range(ranks)))


class TestMuonOnFiveRanks:
    SHAPES = ((6, 5), (7,), (4, 6), (4, 6), (3, 3), (30, 12), (2, 4, 3), (4, 6), (9,), (5, 8), (4, 6))
    """In partitions of 115, one matrix lies on four ranks, one rank shares two matrices, and the last has padding."""
    SETTINGS = MappingProxyType({"lr": 0.1, "weight_decay": 0.1, "precision": "float32", "kernel": "torch"})

    @pytest.fixture(autouse=True)
    def draw(self, loopback):
        torch.manual_seed(0)
        self.start, *self.grads = ([torch.randn(shape) for shape in self.SHAPES] for _ in range(4))

    def replica(self, process_group):
        params = list(map(torch.nn.Parameter, copy.deepcopy(self.start)))
        optimizer = Muon(params, process_group=process_group, **self.SETTINGS)
        for grads in self.grads:
            for p, grad in zip(params, grads, strict=True):
                p.grad = grad
            optimizer.step()
        return self.flattened(params)

    def flattened(self, tensors):
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
        return torch.nn.functional.pad(flat, (0, -len(flat) % 5))

    def partition(self, process_group):
        buffer, rank = self.flattened(self.start), process_group.rank()
        parts = buffer.split_with_sizes([*(sizes := [each.numel() for each in self.start]), len(buffer) - sum(sizes)])
        params = [part.view(shape) for part, shape in zip(parts, self.SHAPES, strict=False)]
        flat, state = buffer.chunk(5)[rank].clone(), {}
        partition, [group] = Partition(flat, params, process_group), Muon([flat], **self.SETTINGS).param_groups
        for grads in self.grads:
            flat.grad = self.flattened(grads).chunk(5)[rank]
            partition.update(state, group, {p for p in params if p.dim() > 1})
        return flat

    def test_replicas_equal_one_process(self):
        torch.testing.assert_close(on_threads(5, self.replica), [self.replica(None)] * 5, rtol=0, atol=1e-5)

    def test_zero_partitions_equal_one_process(self):
        torch.testing.assert_close(torch.cat(on_threads(5, self.partition)), self.replica(None), rtol=0, atol=1e-5)


def test_a_gpu_gets_flash_attention_in_both_passes(monkeypatch):
    monkeypatch.setattr(attention, "_has_flash", lambda q: True)
    q, k = (torch.empty(n, 2, 16, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (300, 500))
    spans = (attention.Spans(lengths, q.device) for lengths in ([200, 100], [300, 200]))
    with torch.autograd.profiler.profile() as profile:
        attended = attention.attend(q, k, k, *spans)
        attended.sum().backward()
    kernels = {event.name for event in profile.function_events if "::" in event.name and "att" in event.name}
    assert kernels == {"aten::_flash_attention_forward", "aten::_flash_attention_backward"}
    assert attended.shape == q.grad.shape == q.shape and k.grad.shape == k.shape


def test_layers_run_uncompiled_where_there_is_no_compiler(monkeypatch, caplog):
    def without_compiler(graph, inputs):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=without_compiler))
    doubled = encoder._compiled(lambda x: 2 * x)
    assert [doubled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert caplog.text.count("layers run uncompiled") == 1


def test_a_parameter_without_a_first_value_is_an_error():
    config, accelerator = loading.new_config(1, 16, 2), SimpleNamespace(state=None, device=torch.device("cpu"))
    weights = (each for each in initial.seeded_weights(config, 0) if each[0] != "lm_head.dense.weight")
    with pytest.raises(RunError, match=r"no first value, such as lm_head\.dense\.weight"):
        sharding.materialize(initial.empty_model(config), weights, accelerator, shard=False)
