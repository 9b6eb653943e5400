"""NeMo's Canary, put together from its modules as `EncDecMultiTaskModel` uses them."""

from typing import Any

import torch
from nemo.collections.asr import modules
from nemo.collections.asr.modules.transformer import BeamSearchSequenceGenerator
from nemo.collections.asr.modules.transformer.transformer import TransformerDecoderNM
from nemo.collections.asr.parts.submodules.token_classifier import TokenClassifier
from nemo.collections.common.losses import SmoothedCrossEntropyLoss
from nemo.collections.common.parts import transformer_weights_init
from torch import Tensor

from asrkit.types import Padded
from benchmarks.nemo_model import encoder


class Canary(torch.nn.Module):
    """Its arguments are the number of mel bands, and the options of asrkit's two modules."""

    def __init__(self, mels: int, encoder_options: dict[str, Any], decoder: dict[str, Any]) -> None:
        super().__init__()
        dim, size, dropout = decoder["dim"], decoder["vocabulary_size"], decoder["dropout"]
        self.end, self.padding = decoder["end_token"], decoder["padding_token"]
        self.features = modules.AudioToMelSpectrogramPreprocessor(
            window_size=0.025, features=mels, n_fft=512, pad_to=0
        )
        self.masks = modules.SpectrogramAugmentation(2, 10, 27, 0.05)
        self.encoder = encoder(encoder_options, mels=mels, sdpa=True)
        self.project = torch.nn.Linear(encoder_options["dim"], dim)
        self.decoder = TransformerDecoderNM(
            vocab_size=size,
            hidden_size=dim,
            num_layers=decoder["layers"],
            inner_size=4 * dim,
            num_attention_heads=decoder["heads"],
            max_sequence_length=1024,
            num_token_types=0,
            embedding_dropout=dropout,
            ffn_dropout=dropout,
            attn_score_dropout=decoder["attention_dropout"],
            attn_layer_dropout=dropout,
            pre_ln=True,
        )
        self.decoder.apply(lambda module: transformer_weights_init(module, dim**-0.5))
        self.output = TokenClassifier(dim, size)
        self.output.mlp.layer0.weight = self.decoder.embedding.token_embedding.weight
        self.loss = SmoothedCrossEntropyLoss(self.padding)

    def use_sdpa(self, *, enabled: bool) -> None:
        """Only the encoder has the option."""
        for layer in self.encoder.layers:
            layer.self_attn.use_pytorch_sdpa = enabled

    def encode(self, audio: Padded) -> tuple[Tensor, Tensor]:
        mel, lengths = self.features(input_signal=audio.values, length=audio.lengths)
        if self.training:
            mel = self.masks(input_spec=mel, length=lengths)
        states, lengths = self.encoder(audio_signal=mel, length=lengths)
        memory = self.project(states.mT)
        return memory, Padded(memory, lengths).mask().to(memory.dtype)

    def cross_entropy(self, audio: Padded, sequences: Padded) -> Tensor:
        memory, frames = self.encode(audio)
        tokens = sequences.values.where(sequences.mask(), self.padding)
        states = self.decoder(
            input_ids=tokens[:, :-1],
            decoder_mask=sequences.mask()[:, 1:].long(),
            encoder_embeddings=memory,
            encoder_mask=frames,
        )
        return self.loss(log_probs=self.output(hidden_states=states), labels=tokens[:, 1:])

    @torch.inference_mode()
    def search(self, audio: Padded, prompts: Tensor, width: int, count: int) -> Tensor:
        """At most `count` tokens after each prompt. Its beam search goes one past its limit."""
        generator = BeamSearchSequenceGenerator(
            self.decoder.embedding,
            self.decoder.decoder,
            self.output,
            beam_size=width,
            pad=self.padding,
            eos=self.end,
            max_sequence_length=prompts.shape[1] + count - 1,
            max_delta_length=-1,
            return_xattn_scores=False,
        )
        return generator._forward(prompts, *self.encode(audio))[:, prompts.shape[1] :]
