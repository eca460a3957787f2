"""What is particular to the Transformers Trainer."""

import math
from pathlib import Path

import peft
import pytest
import torch
import transformers

from harness.errors import InputError
from harness.integrations.transformers import Trainer
from harness.state.parts import weights_sha256
from harness.state.tensor_files import load_tensors
from tests.helpers import Blobs, log_of, loss_fn, nan_input, nan_weight, on_calls, unseen
from tests.integrations.trainers import Sentences, Wrapped, arguments, collate, language_model, pad

pytestmark = pytest.mark.filterwarnings("ignore")


def train(kind=Trainer, model=None, data=None, **options):
    defaults = {"max_steps": 40, "per_device_train_batch_size": 4, "learning_rate": 3e-3}
    args = arguments(**defaults | options)
    trainer = kind(model or language_model(), args, pad, data or Sentences())
    trainer.train()
    return trainer


def test_a_mean_over_tokens_gives_the_stock_trainers_weights():
    stock, healed = (
        train(k, gradient_accumulation_steps=3) for k in (transformers.Trainer, Trainer)
    )
    assert weights_sha256(healed.model) == weights_sha256(stock.model)
    assert healed.summary.warnings == []
    assert healed.state.total_flos == stock.state.total_flos

    def norms(trainer):
        return [row.get("grad_norm") for row in trainer.state.log_history]

    assert norms(healed) == norms(stock)


def test_a_mean_over_tokens_counts_only_those_that_are_left():
    """The same as if the bad sample had had no targets."""
    options = {"gradient_accumulation_steps": 2, "max_steps": 14}
    stock = train(transformers.Trainer, data=Sentences(ignored={7}), **options)
    healed = train(data=Sentences(unknown={7}), **options)
    assert [row["id"] for row in log_of(healed.summary, "quarantine")] == [7]
    torch.testing.assert_close(
        healed.model.state_dict(), stock.model.state_dict(), atol=2e-4, rtol=0
    )


def test_a_split_keeps_the_mean_over_tokens_also_in_an_override_of_compute_loss():
    class Small(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if len(inputs["labels"]) > 2:
                raise torch.OutOfMemoryError("out of memory")
            return super().compute_loss(model, inputs, *args, **kwargs)

    stock, healed = (train(kind, max_steps=14) for kind in (transformers.Trainer, Small))
    (incident,) = log_of(healed.summary, "incidents")
    assert incident["cause"] == "out_of_memory" and "tokens" not in incident["message"]
    torch.testing.assert_close(
        healed.model.state_dict(), stock.model.state_dict(), atol=2e-4, rtol=0
    )


def test_a_split_keeps_the_mean_of_a_model_that_ignores_the_count_of_tokens():
    class OwnMean(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if isinstance(self, Trainer) and len(inputs["labels"]) > 2:
                raise torch.OutOfMemoryError("out of memory")
            return model(**inputs).loss

    class Small(OwnMean, Trainer):
        pass

    stock, healed = (train(kind, max_steps=14, optim="sgd") for kind in (OwnMean, Small))
    assert healed.summary.incidents == {"out_of_memory": 1}
    torch.testing.assert_close(healed.model.state_dict(), stock.model.state_dict())


@pytest.mark.further
def test_with_lora_a_snapshot_holds_the_adapters_alone():
    def lora():
        return peft.get_peft_model(language_model(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    class Damaged(Trainer):
        def training_step(self, model, *args):
            if next(calls()) == 30:
                next(p for p in model.parameters() if p.requires_grad).data[0] = math.nan
            return super().training_step(model, *args)

    calls, data = unseen(iter(range(10**6))), {"data": Sentences()}
    stock, healed = train(transformers.Trainer, lora(), **data), train(Damaged, lora(), **data)
    assert healed.summary.incidents == {"corrupt_state": 1}
    assert not any("frozen" in text or "never" in text for text in healed.summary.warnings)
    assert weights_sha256(healed.model) == weights_sha256(stock.model)
    (first,) = Path(healed.summary.run_dir).glob("checkpoints/*.pt")
    held = load_tensors(first)["state"]["model"]["weights"]
    assert set(held) == {name for name, p in healed.model.named_parameters() if p.requires_grad}

    before = {name: p.clone() for name, p in lora().named_parameters() if not p.requires_grad}
    probed = train(model=lora(), data=Sentences(unknown={7}))
    assert probed.summary.quarantined == 1
    assert all(torch.equal(probed.model.get_parameter(name), p) for name, p in before.items())


def test_evaluation_and_the_best_model_are_those_of_a_clean_run():
    def run(kind, loss):
        each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
        args = arguments(num_train_epochs=3, load_best_model_at_end=True, **each_epoch)
        trainer = kind(Wrapped(loss=loss), args, collate, Blobs(), Blobs(32, seed=1))
        trainer.train()
        scores = [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]
        return weights_sha256(trainer.model), scores

    assert run(Trainer, on_calls({30}, nan_weight)) == run(transformers.Trainer, loss_fn)


def test_it_combines_with_another_subclass_and_with_a_loader_of_ones_own():
    class Own(Trainer, transformers.Seq2SeqTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 16, collate_fn=collate)

    args = transformers.Seq2SeqTrainingArguments("out", max_steps=30, use_cpu=True)
    trainer = Own(Wrapped(), args, train_dataset=Blobs(spoil={40: nan_input}))
    trainer.train()
    assert [row["id"] for row in log_of(trainer.summary, "quarantine")] == [40]


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [("deepspeed", "ds.json", "DeepSpeed"), ("fsdp", True, "FSDP"), ("optim", "lomo", "lomo")],
)
def test_what_cannot_be_healed_is_refused_in_one_line(name, value, named):
    args = arguments()
    setattr(args, name, value)
    with pytest.raises(InputError, match=f"^Healing does not work with [^\n]*{named}[^\n]*$"):
        Trainer(Wrapped(), args)


@pytest.mark.further
def test_a_collator_that_masks_at_random_gets_no_sample_blamed():
    """In such short sentences it often masks nothing, also when a probe collates them again."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(20))]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    transformers.set_seed(0)
    texts = (" ".join(f"w{(i + j) % 20}" for j in range(3 + i % 3)) for i in range(100))
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=25, num_hidden_layers=1, **sizes)
    )
    args = arguments(per_device_train_batch_size=2, max_steps=150, learning_rate=2e-3)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    trainer = Trainer(model, args, collator, list(map(tokenizer, texts)))
    trainer.train()
    assert (set(trainer.summary.incidents), trainer.summary.quarantined) == ({"bad_batch"}, 0)


def test_data_parallel_is_refused_with_what_to_do(monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(InputError, match=r"nn\.DataParallel.*torchrun"):
        Trainer(Wrapped(), arguments())
