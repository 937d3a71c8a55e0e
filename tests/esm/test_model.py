"""The padding-free forward pass against the stock model."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from hf_lr_extras.esm.model import alphabets, initial, loading
from hf_lr_extras.esm.model.alphabets import ESM2
from hf_lr_extras.esm.model.encoder import EsmLayer, can_pack, packs_exactly
from hf_lr_extras.esm.pretraining.masking import mask
from hf_lr_extras.esm.pretraining.model import EsmForMaskedLM
from hf_lr_extras.esm.pretraining.presets import PRESETS
from tests.helpers import random_esm

RELEASED = "facebook/esm2_t6_8M_UR50D"


def released_model():
    return transformers.EsmForMaskedLM.from_pretrained(RELEASED)


def packed_batch(lengths=(70, 3, 131, 2, 33, 64)):
    random = np.random.RandomState(0)
    ids = np.concatenate([[alphabets.CLS, *random.randint(4, 24, length - 2), alphabets.EOS] for length in lengths])
    return mask(ESM2, ids, np.array(lengths), np.where(ids < 4, 1, random.random_sample(len(ids)) / 0.15))


def stock_results(model, batch):
    labels = torch.full_like(batch.packed.input_ids, -100).index_put((batch.packed.rows,), batch.labels)
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(x.split(batch.packed.lengths), True, value)
        for x, value in ((batch.packed.input_ids, alphabets.PAD), (labels, -100))
    )
    output = model.train()(ids, attention_mask=ids != alphabets.PAD, labels=labels)
    output.loss.backward()
    return output.logits[labels != -100], output.loss, {name: p.grad for name, p in model.named_parameters()}


def packed_results(model, batch, autocast=False):
    with torch.autocast(batch.labels.device.type, torch.bfloat16, enabled=autocast):
        logits = model.train()(packed=batch.packed).float()
    loss = F.cross_entropy(logits, batch.labels)
    loss.backward()
    return logits[batch.labels != -100], loss, {name: p.grad for name, p in model.named_parameters()}


def errors(ours, theirs):
    """Relative errors of the logits, the loss and each gradient."""
    assert {k for k, g in ours[2].items() if g is None} == {k for k, g in theirs[2].items() if g is None}
    pairs = [*zip(ours[:2], theirs[:2], strict=True)]
    # Without rotary positions a key's bias has no gradient but rounding noise.
    pairs += [(ours[2][k], g) for k, g in theirs[2].items() if g is not None and g.norm() > 1e-6]
    return [((a.double() - b).norm() / b.norm()).item() for a, b in pairs]


@pytest.mark.parametrize("build", [random_esm, pytest.param(released_model, marks=pytest.mark.hub)])
@pytest.mark.parametrize("recompute", [False, True])
def test_logits_loss_and_every_gradient_match_the_stock_model(build, recompute, device):
    stock, batch = build().to(device), packed_batch().to(device)
    ours = EsmForMaskedLM.adopt(copy.deepcopy(stock))
    if recompute:
        ours.gradient_checkpointing_enable()
    assert packs_exactly(ours.config)
    wide = [copy.deepcopy(model).double() for model in (ours, stock)]
    # The released weights amplify fp32's rounding; in fp64 only that of the fp32 rotary angles is left.
    most = 3e-5 if build is random_esm else 1e-4
    assert max(errors(packed_results(ours, batch), stock_results(stock, batch))) < most
    assert max(errors(packed_results(wide[0], batch), stock_results(wide[1], batch))) < 1e-5


@pytest.mark.parametrize("compiled", [False, True])
def test_bf16_is_as_close_to_fp32_as_the_stock_model_is(device, compiled):
    stock, batch = random_esm().to(device), packed_batch().to(device)
    ours, rounded = EsmForMaskedLM.adopt(copy.deepcopy(stock)), copy.deepcopy(stock)
    ours.compile_layers = compiled
    exact = stock_results(stock, batch)
    rounded.forward = torch.autocast(device, torch.bfloat16)(rounded.forward)
    ours, theirs = errors(packed_results(ours, batch, True), exact), errors(stock_results(rounded, batch), exact)
    assert np.mean(ours) < 1.5 * np.mean(theirs) and max(ours) < 2 * max(theirs)


def test_an_esm1b_style_model_runs_on_the_stock_pass():
    stock, batch = random_esm(position_embedding_type="absolute", emb_layer_norm_before=True), packed_batch()
    ours = EsmForMaskedLM.adopt(copy.deepcopy(stock))
    assert not packs_exactly(ours.config)
    assert max(errors(packed_results(ours, batch), stock_results(stock, batch))) < 1e-6


def test_a_proteins_logits_are_the_same_alone_and_packed():
    model, batch = EsmForMaskedLM.adopt(random_esm()), packed_batch()
    count = batch.packed.row_counts[0]
    alone = model(batch.packed.input_ids[None, :70]).logits[0, batch.packed.rows[:count]]
    torch.testing.assert_close(model(packed=batch.packed)[:count], alone, rtol=1e-5, atol=1e-5)


def test_layers_are_called_as_modules_and_a_batch_without_targets_reaches_every_weight():
    model, calls = EsmForMaskedLM.adopt(random_esm()), []
    for layer in model.esm.encoder.layer:
        layer.register_forward_pre_hook(lambda module, args: calls.append(module))
    batch = packed_batch([2])
    F.cross_entropy(model(packed=batch.packed), batch.labels, reduction="sum").backward()
    assert calls == list(model.esm.encoder.layer)
    assert all(p.grad.abs().max() == 0 for p in model.parameters() if p.requires_grad)


def test_a_layer_wrapped_by_fsdp1_runs_the_packed_pass():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, batch = EsmForMaskedLM.adopt(random_esm()), packed_batch()
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        policy, cpu = ModuleWrapPolicy([EsmLayer]), torch.device("cpu")
        wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, use_orig_params=True)
        assert can_pack(model.esm) and not isinstance(model.esm.encoder.layer[0], EsmLayer)
        # The fake group gathers other weights than the model's, so the stock pass is taken through the same wrapper.
        count = batch.packed.row_counts[0]
        expected = wrapped(batch.packed.input_ids[None, :70]).logits[0, batch.packed.rows[:count]]
        logits = wrapped(packed=batch.packed)
        torch.testing.assert_close(logits[:count], expected, rtol=1e-4, atol=1e-4)
        logits.sum().backward()
        assert model.esm.encoder.layer[0].attention.self.query.weight.grad is not None
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.hub
def test_casting_to_bf16_keeps_the_stored_rotary_frequencies():
    model = EsmForMaskedLM.adopt(released_model())
    before = {k: v.clone() for k, v in model.named_buffers() if k.endswith("inv_freq")}
    after = dict(model.bfloat16().named_buffers())
    [(key, stored)] = before.items()
    assert after[key].dtype == torch.float32 and torch.equal(after[key], stored)
    assert stored[1].item() == pytest.approx(0.31616, abs=1e-5)  # As released; computing it gives 0.31623.


@pytest.mark.hub
def test_the_8m_preset_and_the_tokenizer_are_the_released_ones():
    ours, theirs = (
        loading.new_config(*PRESETS["8M"].shape).to_dict(),
        transformers.AutoConfig.from_pretrained(RELEASED).to_dict(),
    )
    unused = {"_name_or_path", "architectures", "dtype", "hidden_act", "classifier_dropout"}
    assert {key for key in theirs if ours.get(key) != theirs[key]} <= unused
    assert loading.build_tokenizer().get_vocab() == transformers.AutoTokenizer.from_pretrained(RELEASED).get_vocab()


@pytest.mark.parametrize("autocast", [False, True])
def test_proteins_of_full_length_with_many_targets_match_the_stock_model(device, autocast):
    """Above 128 queries, CUDA may take another attention kernel. The longest here has about 150 in the last layer."""
    stock, batch = random_esm().to(device), packed_batch([1024, 129, 700]).to(device)
    ours = EsmForMaskedLM.adopt(copy.deepcopy(stock))
    assert batch.packed.row_counts[0] > 128
    assert max(errors(packed_results(ours, batch, autocast), stock_results(stock, batch))) < (
        0.05 if autocast else 5e-5
    )


@pytest.mark.parametrize("changes", [{}, {"position_embedding_type": "absolute", "tie_word_embeddings": False}])
def test_weights_drawn_one_by_one_are_those_of_the_stock_constructor(changes):
    config = loading.new_config(2, 16, 2)
    config.update(changes)
    transformers.set_seed(7)
    expected = dict(transformers.EsmForMaskedLM(config).named_parameters())
    torch.testing.assert_close(dict(initial.seeded_weights(config, 7)), expected, rtol=0, atol=0)
