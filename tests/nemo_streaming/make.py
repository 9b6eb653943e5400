"""Have NeMo write small models with random weights, and its outputs for them on synthetic audio.

Run it with a Python that has NeMo 3.0.0: `python tests/nemo_streaming/make.py`.
"""

import io
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from nemo.collections.asr.losses.rnnt_pytorch import RNNTLossPytorch
from nemo.collections.asr.models import EncDecRNNTBPEModel
from nemo.collections.asr.models.rnnt_bpe_models_prompt import EncDecRNNTBPEModelWithPrompt
from omegaconf import OmegaConf

HERE, MODULES, WIDTH = Path(__file__).parent, "nemo.collections.asr.modules", 16
LANGUAGES = {"en-US": 0, "en": 0, "en-GB": 1, "de-DE": 2, "auto": 5}
CONTEXTS = [[-1, -1, -1], [6, 1, 0], [5, 2, 3], [70, 7, 2]]
TEXT, LETTERS = "a cab", "abcdefghijk"
RANGES = (100, 4000), (0, 0.5)  # of pitch and of level
NEMOTRON = {
    "model_defaults": {
        "initialize_prompt_feature": True,
        "num_prompts": 8,
        "norm": "None",
        "prompt_dictionary": LANGUAGES,
    },
    "preprocessor": {"normalize": "NA"},
    "encoder": {
        "att_context_style": "chunked_limited",
        "att_context_size": [[8, 3], [8, 0]],
        "causal_downsampling": True,
        "conv_context_size": "causal",
        "conv_norm_type": "layer_norm",
        "use_bias": False,
        "xscaling": False,
    },
    "decoding": {"strip_lang_tags": True},
}
UNIFIED = {
    "encoder": {
        "att_context_style": "chunked_limited_with_rc",
        "att_context_size": [-1, -1],
        "att_chunk_context_size": [[6], [1, 2, 7], [0, 1, 3]],
        "conv_context_style": "dcc",
    },
    "loss": {"offline_loss_weight": 0.25, "streaming_loss_weight": 0.75},
}


def write_tokenizer(folder, tags):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([LETTERS]),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        user_defined_symbols=tags,
        normalization_rule_name="identity",
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "vocab.txt").write_text("")


def new_model(kind, own, folder):
    config = {
        "sample_rate": 16000,
        "model_defaults": dict.fromkeys(["enc_hidden", "pred_hidden", "joint_hidden"], WIDTH),
        "tokenizer": {"dir": str(folder), "type": "bpe"},
        "preprocessor": {
            "_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor",
            "features": 16,
            "window_size": 0.025,
            "pad_to": 0,
        },
        "encoder": {
            "_target_": f"{MODULES}.ConformerEncoder",
            "feat_in": 16,
            "d_model": WIDTH,
            "n_layers": 2,
            "n_heads": 2,
            "ff_expansion_factor": 1,
            "subsampling": "dw_striding",
            "subsampling_factor": 8,
            "subsampling_conv_channels": 4,
            "conv_kernel_size": 9,
        },
        "decoder": {
            "_target_": f"{MODULES}.RNNTDecoder",
            "prednet": {"pred_hidden": WIDTH, "pred_rnn_layers": 1},
        },
        "joint": {
            "_target_": f"{MODULES}.RNNTJoint",
            "log_softmax": False,
            "jointnet": {"joint_hidden": WIDTH, "activation": "relu"},
        },
        "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": 10}},
        "loss": {"loss_name": "default"},
    }
    torch.manual_seed(0)
    model = kind(OmegaConf.merge(config, own)).eval()
    model.cfg.tokenizer.dir = None  # a path of this machine
    for weight in model.parameters():  # NeMo's own start is too small for the text to vary
        if weight.ndim > 1:
            weight.normal_(std=1.5 * weight[0].numel() ** -0.5)
    model.decoder.prediction.embed.weight[:-1].normal_(std=3)
    model.decoder.prediction.embed.weight[-1] = 0  # the start, which NeMo takes as zeros
    model.joint.pred.weight *= 3
    model.joint.joint_net[-1].bias[0] = -100  # <unk>
    model.joint.joint_net[-1].bias[-1] += 2  # blank
    return model


def synthetic_audio(seconds, seed):
    """Tones that change every 0.1 s, over noise."""
    random = np.random.RandomState(seed)
    pitch, level = (np.repeat(random.uniform(*x, round(10 * seconds)), 1600) for x in RANGES)
    noise = 0.01 * random.standard_normal(len(pitch))
    samples = level * np.sin(np.cumsum(2 * np.pi * pitch / 16000)) + noise
    return torch.tensor(samples).half().float()  # to halve the file


def outputs(model, audio, name, **prompt):
    encoded, length = model(
        input_signal=audio[None], input_signal_length=torch.tensor([len(audio)]), **prompt
    )
    tokens = torch.tensor([model.tokenizer.text_to_ids(TEXT)])
    count = torch.tensor([tokens.shape[1]])
    predicted = model.decoder(targets=tokens, target_length=count)[0]
    logits = model.joint(encoder_outputs=encoded, decoder_outputs=predicted)[:, :length]
    loss = RNNTLossPytorch(model.decoder.blank_idx, "sum")(logits, tokens, length, count)
    [best] = model.decoding.rnnt_decoder_predictions_tensor(encoded, length, return_hypotheses=True)
    found = {"encoded": encoded[0].T[:length], "logits": logits[0], "loss": loss}
    found |= {"tokens": best.y_sequence, "text": best.text}
    return {f"{name}/{key}": np.asarray(value) for key, value in found.items()}


def main():
    clips = [synthetic_audio(2.1, 0), synthetic_audio(1.3, 1)]
    arrays = {f"audio/{n}": clip.half().numpy() for n, clip in enumerate(clips)}
    with tempfile.TemporaryDirectory() as temporary:
        write_tokenizer(folder := Path(temporary), ["<en-US>", "<de-DE>"])
        model = new_model(EncDecRNNTBPEModelWithPrompt, NEMOTRON, folder)
        model.save_to(HERE / "nemotron.nemo")
        for language in ("en-US", "de-DE", "auto"):
            index = torch.tensor([LANGUAGES[language]])
            for n, clip in enumerate(clips):
                arrays |= outputs(model, clip, f"{language}/{n}", prompt_indices=index)
        write_tokenizer(folder, [])
        model = new_model(EncDecRNNTBPEModel, UNIFIED, folder)
        model.save_to(HERE / "unified.nemo")
        for context in CONTEXTS:
            model.encoder.set_default_att_context_size(context)
            for n, clip in enumerate(clips):
                arrays |= outputs(model, clip, f"{context}/{n}")
    np.savez_compressed(HERE / "outputs.npz", **arrays)


if __name__ == "__main__":
    with torch.no_grad():
        main()
