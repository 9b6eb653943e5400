"""NeMo's hybrid model, put together from its modules as its own training step uses them."""

from typing import Any

import torch
from nemo.collections.asr import modules
from nemo.collections.asr.losses import CTCLoss
from nemo.collections.asr.losses.rnnt import RNNTLoss
from torch import Tensor
from torchaudio.functional import rnnt_loss

from asrkit.types import Padded
from benchmarks.step import VOCABULARY, head_width


def encoder(options: dict[str, Any], *, mels: int = 80, sdpa: bool = False) -> torch.nn.Module:
    return modules.ConformerEncoder(
        feat_in=mels,
        n_layers=options["layers"],
        d_model=options["dim"],
        n_heads=options["heads"],
        subsampling="dw_striding" if options.get("separable_subsampling", True) else "striding",
        subsampling_factor=options.get("subsampling", 8),
        subsampling_conv_channels=options.get("subsampling_channels", -1),
        conv_kernel_size=options.get("kernel", 9),
        dropout_emb=0.0,
        dropout_att=0.1,
        use_pytorch_sdpa=sdpa,
    )


class Hybrid(torch.nn.Module):
    def __init__(
        self, options: dict[str, Any], *, sdpa: bool = False, head_dropout: float = 0.2
    ) -> None:
        super().__init__()
        dim, width = options["dim"], head_width(options["dim"])
        self.features = modules.AudioToMelSpectrogramPreprocessor(
            window_size=0.025, features=80, n_fft=512, pad_to=0
        )
        self.masks = modules.SpectrogramAugmentation(2, 10, 27, 0.05)
        self.encoder = encoder(options, sdpa=sdpa)
        predictor = {"pred_hidden": width, "pred_rnn_layers": 1, "dropout": head_dropout}
        self.predictor = modules.RNNTDecoder(predictor, VOCABULARY)
        joint = {"joint_hidden": width, "activation": "relu", "dropout": head_dropout}
        sides = {"encoder_hidden": dim, "pred_hidden": width}
        self.joint = modules.RNNTJoint(joint | sides, VOCABULARY)
        self.ctc = modules.ConvASRDecoder(dim, VOCABULARY)
        self.ctc_loss = CTCLoss(VOCABULARY, zero_infinity=True)
        self.own_loss = RNNTLoss(VOCABULARY)
        self.optimizer = torch.optim.AdamW(self.parameters(), 1e-5)

    def step(self, audio: Padded, tokens: Padded, *, with_torchaudio: bool) -> None:
        encoded = self.encode(audio)
        transducer = self.transducer_nll(*encoded, tokens, with_torchaudio=with_torchaudio)
        (0.7 * transducer + 0.3 * self.ctc_nll(*encoded, tokens)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def encode(self, audio: Padded) -> tuple[Tensor, Tensor]:
        mel, lengths = self.features(input_signal=audio.values, length=audio.lengths)
        if self.training:
            mel = self.masks(input_spec=mel, length=lengths)
        return self.encoder(audio_signal=mel, length=lengths)

    def transducer_nll(
        self, encoded: Tensor, lengths: Tensor, tokens: Padded, *, with_torchaudio: bool
    ) -> Tensor:
        predicted, *_ = self.predictor(targets=tokens.values, target_length=tokens.lengths)
        # torchaudio does the log-softmax itself, and so does NeMo's loss on a GPU.
        self.joint.log_softmax = not (with_torchaudio or encoded.is_cuda)
        logits: Tensor = self.joint(encoder_outputs=encoded, decoder_outputs=predicted)
        given = loss_arguments(lengths, tokens)
        if not with_torchaudio:
            return self.own_loss(log_probs=logits, **given)
        logits = logits[:, : int(lengths.max())].float().contiguous()
        return rnnt_loss(logits, *(tensor.int() for tensor in given.values()))

    def ctc_nll(self, encoded: Tensor, lengths: Tensor, tokens: Padded) -> Tensor:
        log_probs = self.ctc(encoder_output=encoded)
        return self.ctc_loss(log_probs=log_probs, **loss_arguments(lengths, tokens))


def loss_arguments(lengths: Tensor, tokens: Padded) -> dict[str, Tensor]:
    return {"targets": tokens.values, "input_lengths": lengths, "target_lengths": tokens.lengths}
