import json

import pytest
from transformers import AutoTokenizer

from lit_data import BadSampleError, LitDataError
from lit_data.families.subject.prompts import PromptWriter
from lit_data.transforms.tokens import load_tokenizer
from tests.families.subject.support import first_batch, make_subject
from tests.support import digest

START, END, SKS = 49406, 49407, 48136


@pytest.fixture(scope="module")
def clip_folder(tmp_path_factory):
    """CLIP's tokenizer in Hugging Face's files, made from open_clip's vocabulary."""
    folder, clip = tmp_path_factory.mktemp("tokenizer"), load_tokenizer(None)
    vocabulary = {token: number for token, number in clip.encoder.items() if number < START}
    vocabulary |= {"<|startoftext|>": START, "<|endoftext|>": END}
    merges = ["#version: 0.2", *map(" ".join, clip.bpe_ranks)]
    config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("\n".join(merges), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", params=["open_clip", "hugging_face"])
def writer(request, clip_folder):
    return PromptWriter(None if request.param == "open_clip" else clip_folder, "sks")


def test_a_prompt_and_its_tokens(writer):
    text, tokens, positions = writer.write("A cake.", ["cake", "teddy bear"], "a")
    assert text == "A cake., the cake is sks, the teddy bear is sks"
    ids = [START, 320, 2972, 5276, 518, 2972, 533, SKS, 267, 518, 11798, 4298, 533, SKS]
    assert tokens.tolist() == ids + [END] * 63
    assert positions == [7, 13]


def test_only_the_placeholders_that_we_added_are_marked(writer):
    _, tokens, positions = writer.write("sks and flasks", ["flasks", "flasks"], "a")
    assert (tokens == SKS).nonzero()[0].tolist() == [1, 4, 8, 10, 14, 16]
    assert positions == [10, 16]


@pytest.mark.parametrize("words", [65, 66, 5000])
def test_a_long_caption_loses_its_last_words(writer, words):
    text, tokens, positions = writer.write(" ".join(["dog"] * words), ["dog", "cat"], "a")
    assert text == " ".join(["dog"] * 65) + ", the dog is sks, the cat is sks"
    assert positions == [70, 75]
    assert tokens[[70, 75, 76]].tolist() == [SKS, SKS, END]


def test_a_caption_without_spaces_loses_its_last_characters(writer):
    text, tokens, (position,) = writer.write("一只狗" * 100, ["dog"], "a")
    assert text.startswith("一只狗" * 5)
    assert position > 70
    assert tokens[position] == SKS


def test_subjects_that_cannot_fit_get_no_slot(writer):
    text, tokens, positions = writer.write("a dog", ["dog"] * 20, "a")
    assert text == ", the dog is sks" * 15
    assert tokens[positions].tolist() == [SKS] * 15
    with pytest.raises(BadSampleError, match="no placeholder fits"):
        writer.write("a dog", ["dog " * 80], "a")


@pytest.mark.parametrize("placeholder", ["<my-dog>", "*", "", "two words"])
def test_a_placeholder_must_be_one_token(writer, placeholder):
    with pytest.raises(LitDataError, match="must be one known token"):
        PromptWriter(writer.tokenizer, placeholder)


def test_a_tokenizer_needs_an_end_token():
    with pytest.raises(LitDataError, match="no end token"):
        PromptWriter(str.split, "sks")


def test_a_hugging_face_folder_gives_the_default_batch(files, clip_folder):
    theirs = first_batch(make_subject(files.shards, tokenizer=clip_folder, num_workers=1))
    assert digest(theirs) == digest(first_batch(make_subject(files.shards)))


def test_an_added_token_is_a_placeholder(files, clip_folder):
    tokenizer = load_tokenizer(clip_folder)
    tokenizer.add_tokens(["<my-dog>"])
    batch = first_batch(make_subject(files.shards, tokenizer=tokenizer, placeholder="<my-dog>"))
    assert all(prompt.endswith(" is <my-dog>") for prompt in batch["prompt"])
    assert (batch["subject_token_mask"] == (batch["tokens"] == END + 1)).all()
    assert batch["subject_token_mask"].sum() == batch["subject_valid"].sum() >= 2


@pytest.mark.parametrize(
    ("options", "pad"),
    [({"pad_token": "!"}, 0), ({"pad_token": "!", "padding_side": "left"}, 0), ({}, END)],
    ids=["Stable Diffusion 2", "on the left", "Stable Diffusion 1"],
)
def test_a_users_tokenizer_pads_as_it_does_itself(files, clip_folder, options, pad):
    tokenizer = AutoTokenizer.from_pretrained(clip_folder, **options)
    batch = first_batch(make_subject(files.shards, tokenizer=tokenizer))
    assert batch["tokens"].tolist() == tokenizer(batch["prompt"], padding="max_length").input_ids
    assert (batch["tokens"] == pad).sum() > 2 * 20
    assert (batch["subject_token_mask"] == (batch["tokens"] == SKS)).all()


def test_an_open_clip_tokenizer_that_is_given_pads_with_0(files):
    tokenizer = load_tokenizer(None)
    batch = first_batch(make_subject(files.shards, tokenizer=tokenizer))
    assert batch["tokens"].tolist() == tokenizer(batch["prompt"]).tolist()


def test_a_tokenizer_that_cannot_pad_gets_the_end_token(clip_folder):
    tokenizer = load_tokenizer(clip_folder)
    tokenizer.pad_token = None
    assert PromptWriter(tokenizer, "sks").write("a dog", ["dog"], "a").tokens[-1] == END
