"""Masks of tokenizers that do not pad with 0, and tokenizers that know no words."""

import json
from unittest import mock

import pytest
from open_clip.tokenizer import HFTokenizer, SigLipTokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, T5Tokenizer

from lit_data import LitDataError
from lit_data.transforms.tokens import FixedLengthTokenizer, load_tokenizer


def roberta_like(folder):
    words = {word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "a", "red", "dog"])}
    inner = Tokenizer(models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("<s>", 0), ("</s>", 2)]
    inner.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "cls_token": "<s>"}
    PreTrainedTokenizerFast(tokenizer_object=inner, **names).save_pretrained(folder)
    return str(folder)


def siglip(folder):
    pieces = ["<pad>", "</s>", "<unk>", "▁a", "▁red", "▁dog"]
    inner = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    with mock.patch("transformers.T5TokenizerFast", return_value=inner):  # In place of a download.
        return SigLipTokenizer("c4-en.model")


@pytest.mark.parametrize(
    ("make", "ids", "mask", "of_nothing"),
    [
        (lambda f: HFTokenizer(roberta_like(f)), [0, 4, 6, 2, 1, 1], "111100", "110000"),
        (
            lambda f: HFTokenizer(roberta_like(f), tokenizer_mode="clips"),
            [0, 4, 6, 2, 1, 0],
            "111101",
            "110001",
        ),
        (siglip, [3, 5, 1, 1, 1, 1], "111000", "100000"),
    ],
    ids=["hf", "clips", "siglip"],
)
def test_the_mask_ends_with_the_text(make, ids, mask, of_nothing, tmp_path):
    tokenizer = FixedLengthTokenizer(make(tmp_path), 6)

    def mask_of(text):
        return "".join(map(str, tokenizer(text)[1].astype(int)))

    assert (tokenizer("a dog")[0].tolist(), mask_of("a dog")) == (ids, mask)
    assert (mask_of(""), mask_of("a red dog " * 9)) == (of_nothing, "111111")


@pytest.mark.parametrize("model", ["t5", "clip", "bert", "gpt2", "roberta", "llama", "gemma"])
def test_a_model_folder_without_tokenizer_files_is_refused(model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model}))
    with pytest.raises(LitDataError, match=r"knows no words|Cannot load the tokenizer"):
        load_tokenizer(tmp_path)
