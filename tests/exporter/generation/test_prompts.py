"""The prompts that the files are checked on."""

import torch

from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.generation import prompts
from lightning_forge.exporter.generation.huggingface import find_model
from tests.exporter.generation import models


def test_a_training_batch_is_found_and_padded_on_the_left():
    model, ids = find_model(models.decoder("llama")), torch.tensor([[5, 6, 0, 0], [7, 8, 9, 0], [0, 0, 0, 0]])
    batch = {"labels": ids + 1, "attention_mask": ids > 0, "input_ids": ids}
    chosen = prompts.choose_prompts(model, [prompts.read_prompt(model, Call((batch,)))])["real prompts 1"]
    assert chosen["input_ids"].tolist() == [[0, 5, 6], [7, 8, 9]]
    assert chosen["attention_mask"].tolist() == [[0, 1, 1], [1, 1, 1]]


def test_one_prompt_is_longer_than_the_training_length_and_the_window_but_fits_the_model():
    def longest(training_length, **settings):
        model = find_model(models.decoder("mistral", **settings))
        real = prompts.read_prompt(model, torch.ones(1, training_length, dtype=torch.long))
        return max(prompt["input_ids"].shape[1] for prompt in prompts.choose_prompts(model, [real]).values())

    assert longest(512, sliding_window=None) > 512
    assert longest(8, sliding_window=300) > 300
    assert longest(64, max_position_embeddings=64) == 64 - prompts.NEW_TOKENS
