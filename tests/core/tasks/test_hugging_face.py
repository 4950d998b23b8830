"""Hugging Face and PEFT modules as they come. The models are tiny and random, so nothing is downloaded."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorWithPadding,
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

import fedveil

TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel({str(at): at for at in range(20)}, "1")), pad_token="0"
)
CONFIG = {"rounds": 1, "training.steps": 2, "training.batch_size": 8, "encryption.scheme": "none"}


def lora(kind, task):
    torch.manual_seed(0)
    shape = {"vocab_size": 20, "n_embd": 16, "n_layer": 1, "n_head": 2, "pad_token_id": 0}
    config = GPT2Config(**shape, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=1, eos_token_id=1)
    return get_peft_model(kind(config), LoraConfig(r=8, task_type=task, fan_in_fan_out=True))


def texts(seed, *, labelled):
    rows = [list(range(2 + seed, 5 + seed + at)) for at in range(4)]
    return [
        {"input_ids": ids, "attention_mask": [1] * len(ids)} | ({"label": len(ids) % 2} if labelled else {})
        for ids in rows
    ]


TASKS = {
    "CAUSAL_LM": (GPT2LMHeadModel, DataCollatorForLanguageModeling(TOKENIZER, mlm=False)),
    "SEQ_CLS": (GPT2ForSequenceClassification, DataCollatorWithPadding(TOKENIZER)),
}


@pytest.mark.parametrize("task", TASKS)
def test_lora_trains_as_under_the_models_own_loss(task, tmp_path):
    (kind, collate), rows = TASKS[task], texts(0, labelled=task == "SEQ_CLS")
    config = CONFIG | {"aggregation.rule": "fedavg", "training.clip": 1e6}

    result = fedveil.simulate(lora(kind, task), [rows], rows, config=config, collate=collate, out=tmp_path)

    optimizer = torch.optim.SGD((model := lora(kind, task)).parameters(), 0.2)
    for _ in range(2):
        optimizer.zero_grad()
        model(**collate(rows)).loss.backward()
        optimizer.step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    losses = [model(**collate([row])).loss.item() for row in rows]
    assert result.summary["metrics"]["loss"] == pytest.approx(sum(losses) / 4, rel=1e-5)
    assert ("accuracy" in result.summary["metrics"]) == (task == "SEQ_CLS")


def test_a_language_model_runs_under_encrypted_shields_dp_sgd_and_an_attack(tmp_path):
    kind, collate = TASKS["CAUSAL_LM"]
    *clients, validation = (texts(seed, labelled=False) for seed in range(5))
    config = CONFIG | {"encryption.scheme": "ckks", "attack.kind": "shuffled-targets"}
    config |= {"dp.mechanism": "dp-sgd", "dp.epsilon": 3, "dp.sample_rate": 0.5}

    result = fedveil.simulate(
        lora(kind, "CAUSAL_LM"), clients, validation, config=config, collate=collate, out=tmp_path
    )

    assert result.summary["untrained"] is None
    assert result.summary["epsilon"] == pytest.approx(3, rel=0.01)
    assert result.summary["parameters"] == 8 * (16 + 48)
