"""Small random Parakeet and Canary models, written by Transformers itself."""

import tokenizers
import torch
import transformers

TEXT = "The quick brown fox jumps over the lazy dog, rock 'n' roll? ¿Qué tal? ¡Bien!"
ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "subsampling_conv_channels": 4,
    "num_mel_bins": 16,
}


def randomize(model):
    """No two tensors are alike, so one in another's place shows."""
    for name, tensor in model.state_dict().items():
        if "norm" in name and name.endswith(("running_var", "weight")):
            tensor.uniform_(0.8, 1.2)
        elif tensor.dim() > 1:
            tensor.normal_(std=1.5 / tensor[0].numel() ** 0.5)
        elif tensor.is_floating_point():
            tensor.normal_(std=0.03)


def train_tokenizer(special_tokens, text=TEXT):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    options = {"vocab_size": 59 + len(special_tokens), "special_tokens": special_tokens}
    backend.train_from_iterator(
        [text], tokenizers.trainers.BpeTrainer(show_progress=False, **options)
    )
    return backend


def write_canary(folder):
    """It returns the model and its processor."""
    names = ["endoftext", "startoftranscript", "pnc", "nopnc", "startofcontext", "noitn"]
    names += ["notimestamp", "nodiarize", "emo:undefined", "en", "de", "no", "ja"]
    backend = train_tokenizer(["<unk>", "<|nospeech|>", "<pad>", *(f"<|{x}|>" for x in names)])
    size = backend.get_vocab_size()
    decoder = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 96, "head_dim": 16}
    decoder |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 30}
    config = transformers.CanaryConfig(
        encoder_config=dict(ENCODER), decoder_config=decoder | {"vocab_size": size}, vocab_size=size
    )
    torch.manual_seed(0)
    randomize(model := transformers.CanaryForConditionalGeneration(config).eval())
    model.proj_out.bias.data[:3] = -100  # the two libraries treat these tokens differently
    processor = transformers.CanaryProcessor(
        transformers.ParakeetFeatureExtractor(feature_size=16),
        transformers.TokenizersBackend(tokenizer_object=backend, pad_token="<pad>"),
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def write_parakeet(folder, kind, encoder=None, text=TEXT, **saving):
    """`kind` is CTC, RNNT or TDT. It returns the model and its processor."""
    backend = train_tokenizer(["<unk>"], text)
    blank = backend.get_vocab_size()
    backend.add_special_tokens(["<pad>"])
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>"
    )
    sizes = {"vocab_size": blank + 1, "pad_token_id": blank}
    if kind != "CTC":
        sizes |= {"blank_token_id": blank, "decoder_hidden_size": 24}
    config = getattr(transformers, f"Parakeet{kind}Config")(
        encoder_config=ENCODER | (encoder or {}), **sizes
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"ParakeetFor{kind}")(config).eval()
    head = model.ctc_head if kind == "CTC" else model.joint.head
    with torch.no_grad():
        randomize(model)
        head.bias[0] = -100  # <unk>, which the two libraries spell differently
        if kind != "CTC":
            model.decoder.embedding.weight[blank] = 0
            head.bias[blank] += 2.5 if kind == "RNNT" else 1
            model.generation_config.decoder_start_token_id = blank
        if kind == "TDT":
            head.bias[blank + 1] -= 2  # Transformers lets a TDT stay on one frame without limit
            model.generation_config.suppress_tokens = [*range(blank + 1, len(head.bias))]
    processor = transformers.ParakeetProcessor(
        transformers.ParakeetFeatureExtractor(feature_size=16),
        tokenizer,
        blank_token="<pad>",
        decoder_type=kind.lower(),
    )
    model.save_pretrained(folder, **saving)
    processor.save_pretrained(folder)
    return model, processor
