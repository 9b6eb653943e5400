"""The encoder's and CTC's kernels beside the plain paths."""

import copy

import pytest
import torch

from asrkit.kernels.dropout import Dropout
from asrkit.kernels.tf32 import allow_tf32
from asrkit.losses.ctc import torch_ctc_loss
from asrkit.losses.ctc_cuda import MAX_BLOCK, cuda_ctc_loss
from asrkit.nn.attention import Frames, RelativeAttention
from asrkit.nn.cuda import block, subsampling
from asrkit.nn.cuda.attention import Attend
from asrkit.training.speed.paths import route
from asrkit.training.speed.self_test import SelfTest
from asrkit.types import Padded
from benchmarks.step import hybrid

pytestmark = pytest.mark.usefixtures("kernels")
SIZES = {"layers": 1, "dim": 24, "heads": 2, "subsampling_channels": 3, "feed_forward_factor": 1}
VARIANTS = {
    "fastconformer": {"layers": 2},
    "wide kernel": {"kernel": 31, "bias": False, "subsampling": 4, "heads": 3},
    "limited": {"contexts": [[4, 1]], "chunked": True, "subsampling": 16}
    | {"convolution_lookahead": 1, "convolution_norm": "layer"},
}


def model_of(device, **options):
    torch.manual_seed(0)
    model = hybrid(SIZES | options)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_whole_encoder_agrees_with_the_plain_one(device, variant):
    plain = model_of(device, **VARIANTS[variant], dropout=0.0, attention_dropout=0.0).encoder
    fused, results = copy.deepcopy(plain), []
    route(fused.subsample, subsampling.fused_forward)
    for part in fused.blocks:
        route(part, block.fused_forward)
    features = Padded.stack([torch.randn(n, 80) for n in (70, 0, 1)]).to(device)
    for encoder in (fused, plain):
        if variant == "fastconformer":  # before a batch norm, a bias's gradient is only rounding
            for part in encoder.blocks:
                part.convolution.depthwise.bias.requires_grad_(False)
        weights = [x for x in encoder.parameters() if x.requires_grad]
        with allow_tf32(False):
            states = torch.cat(encoder(features).unbind())
            gradients = torch.autograd.grad(states.sin().sum(), weights)
        results.append([states, gradients, [*encoder.buffers()]])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_self_test_passes_with_dropout(device, dtype):
    test = SelfTest(model_of(device), dtype, batch_duration=1)
    test.subsampling(subsampling.fused_forward, timed=False)
    test.blocks(block.fused_forward, timed=False)


def test_the_rows_of_the_score_gradient_sum_to_zero(device):
    """With 128-wide heads in bf16, and queries so long that each attends to one or two keys.

    If one component is 1 in every key, the query's gradient there is its row's sum.
    """
    torch.manual_seed(0)
    frames, size = 160, 128
    parts = torch.randn(4, 1, frames, size).to(device)
    parts[0] *= 16
    parts[1, ..., 0] = 1
    *parts, grad = query, key, value, _ = parts.bfloat16()
    attention = RelativeAttention(size, heads=1, dropout=0.0, bias=False).to(device)
    masks = Frames(None, torch.zeros(1, 1, 1, frames, dtype=torch.bool, device=device), None)
    positions, biases = grad.new_zeros(2 * frames, size), grad.new_zeros(2, 1, size)

    def row_sums(mix):
        projected = torch.cat(parts, -1).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16):
            mixed = mix(projected)
        return size**0.5 * torch.autograd.grad(mixed, projected, grad)[0][..., 0].float().abs()

    def softmax(projected):
        query, key, value = projected.chunk(3, -1)
        return (query @ key.mT / size**0.5).float().softmax(-1).bfloat16() @ value

    kernel = row_sums(
        lambda x: Attend.apply(x, positions, biases, masks.attention_mask, Dropout(0, 0))
    )
    plain = row_sums(lambda x: attention.mix(x, positions, masks))
    # What a fused kernel does: the mean comes from the output, after that is rounded.
    probabilities = (query.float() @ key.float().mT / size**0.5).softmax(-1)
    mean = (grad.float() * (probabilities @ value.float()).bfloat16()).sum(-1, keepdim=True)
    from_output = (probabilities * (grad.float() @ value.float().mT - mean)).sum(-1).abs()
    assert max(kernel.norm(), plain.norm()) < 1.5 * row_sums(softmax).norm()
    assert max(kernel.median(), plain.median()) < from_output.median() / 10


@pytest.mark.parametrize("seed", range(4))
def test_ctc_agrees_with_torchs(device, seed):
    torch.manual_seed(seed)
    labels = torch.tensor([MAX_BLOCK // 2 + 9 if seed == 0 else 6, 0, 0, 4, 5])
    frames = torch.tensor([2 * labels[0] + 1, 0, 3, 0, 5 + seed])
    tokens = Padded.stack([torch.randint(2, (n,)) for n in labels]).to(device)
    logits = (3 * torch.randn(5, frames.max(), 4)).to(device).requires_grad_()
    weights, results = torch.randn(5).to(device), []
    for loss, dtype in ((cuda_ctc_loss, torch.float32), (torch_ctc_loss, torch.float64)):
        losses = loss(Padded(logits.log_softmax(-1, dtype), frames), tokens).float()
        results.append([losses, *torch.autograd.grad(losses, logits, weights)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("token", [1, 99], ids=["NaN", "no such token"])
def test_ctc_does_not_hide_a_fault(device, token):
    log_probs = torch.zeros(1, 3, 4, device=device)
    log_probs[0, 1, 1] = torch.nan
    tokens = Padded.stack([torch.tensor([token])]).to(device)
    assert cuda_ctc_loss(Padded(log_probs, torch.tensor([3])), tokens).isnan()
    with pytest.raises(ValueError, match="lengths do not fit"):
        cuda_ctc_loss(Padded(log_probs, torch.tensor([4])), tokens)
