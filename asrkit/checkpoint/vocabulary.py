"""Give a model's weights another tokenizer. Rows follow their pieces, never their positions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.heads import HEADS, token_tables
from asrkit.text.aggregate import AggregateTokenizer
from asrkit.text.prompts.canary import END, language_of_token
from asrkit.text.tokenizer import Tokenizer

# A new piece's logit is a mean of old ones. With this off its bias, it never wins untrained.
NEW_PIECE_PENALTY = 1.0


def weights_for(bundle: ModelBundle, new: Tokenizer) -> dict[str, Tensor]:
    """The model's own tensors, not copies, except for those that the tokenizer `new` changes.

    A new piece starts as the mean of the old pieces that spell it, or else of them all. A new
    language's token starts as the mean of the old ones.
    """
    weights, old = bundle.model.state_dict(), bundle.tokenizer
    if piece_keys(new) == piece_keys(old):
        return weights
    ids = {piece: number for number, piece in enumerate(old.pieces)}
    everything = [number for number in ids.values() if number != old.unknown_id]
    places = {key: number for number, key in enumerate(piece_keys(old))}
    languages = [number for piece, number in ids.items() if language_of_token(piece)]

    def sources_of(key: tuple[str, str]) -> list[int]:
        if key in places:
            return [places[key]]
        is_new_language = language_of_token(key[1]) and key[1] not in ids
        return languages if is_new_language and languages else spelling(key[1], ids)

    sources = [*map(sources_of, piece_keys(new))]
    is_new = torch.tensor([piece not in ids for piece in new.pieces])
    for name in weights.keys() & token_tables():
        table = weights[name]
        typical = table[everything].mean(0)
        rows = torch.stack([table[source].mean(0) if source else typical for source in sources])
        rows = rows - NEW_PIECE_PENALTY * is_new if name.endswith("bias") else rows
        if END in new.pieces and END not in ids and HEADS[name.partition(".")[0]].takes_prompt:
            rows[new.pieces.index(END)] = table[len(old)]  # its end so far, in blank's place
        weights[name] = torch.cat([rows, table[len(old) :]])
    return weights


def piece_keys(tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Each token's part and piece, since the parts of an aggregate tokenizer share pieces."""
    parts: Mapping[str, Tokenizer] = {"": tokenizer}
    if isinstance(tokenizer, AggregateTokenizer):
        parts = tokenizer.parts
    return [(name, piece) for name, part in parts.items() for piece in part.pieces]


def spelling(piece: str, ids: dict[str, int]) -> list[int]:
    """The longest known pieces, from the left. A character that none has is passed over."""
    found = []
    while piece:
        end = next((end for end in range(len(piece), 0, -1) if piece[:end] in ids), 0)
        if end:
            found.append(ids[piece[:end]])
        piece = piece[max(end, 1) :]
    return found
