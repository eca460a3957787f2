"""Programs with exactly one mistake each, on the line marked `Mistake`."""

import copy
from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import harness
from benchmarks.silent import mistake
from benchmarks.silent.common import (
    SAMPLES,
    STEPS,
    Batch,
    adam,
    blobs,
    classify,
    guarded,
    images,
    mlp,
    plane,
    protected,
    update,
)
from harness import Summary

NO_GRADIENT = r"(?=.*(gradient|detach|graph))"
CARRIED_OVER = r"(?s)(?=.*(zero_grad|gradient.*(carr(y|ie)|accumulat|pil(e|ing)|clear|zeroed)))"
BROADCAST = r"(?s)(?=.*(broadcast|[\[(]32, ?32[\])]|[\[(]N, ?N[\])]))"
MIXED_SAMPLES = (
    r"(?=.*(batch (axis|dim)|(across|over|along) the batch|(other|another) (sample|row|example)"
    r"|(mix|leak|across|between).*(samples|rows|examples)))"
)


def layers(**named: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(named))


def split(data: TensorDataset) -> tuple[TensorDataset, TensorDataset]:
    return TensorDataset(*data[:SAMPLES]), TensorDataset(*data[SAMPLES:])


@mistake(names=r"(?s)(?=.*\bhead\b)(?=.*optimi[sz]er)")
def head_replaced_after_optimizer(**options: Any) -> Summary:
    """A new head for fine-tuning is put in after the optimizer was built."""
    torch.manual_seed(0)
    model = layers(body=mlp(16, 32), act=nn.ReLU(), head=nn.Linear(32, 10))
    optimizer = adam(model)
    model.head = nn.Linear(32, 4)  # Mistake
    return harness.fit(model, optimizer, classify, blobs(), max_steps=STEPS, **options)


@mistake(
    names=r"(?s)(?=.*optimi[sz]er)"
    r"(?=.*(encoder|classifier|copy|(another|different) model|none of|missing|not in\b))"
)
def optimizer_of_earlier_copy(**options: Any) -> Summary:
    """Each fold trains a copy of the model, but the optimizer holds the original."""
    torch.manual_seed(1)
    initial = layers(encoder=nn.Linear(16, 32), act=nn.ReLU(), classifier=nn.Linear(32, 4))
    model = copy.deepcopy(initial)
    optimizer = adam(initial)  # Mistake

    def train_step(x: Tensor, y: Tensor) -> Tensor:
        model.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return protected(train_step, [model, optimizer], blobs(), **options)


@mistake(names=r"(?s)(?=.*\bencoder\b)" + NO_GRADIENT)
def features_detached(**options: Any) -> Summary:
    """Features are detached to be kept for a plot, and the head reads the kept ones."""
    torch.manual_seed(2)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = mlp(16, 8)
            self.head = nn.Linear(8, 4)

        def forward(self, x: Tensor) -> Tensor:
            self.features = self.encoder(x).detach()  # Mistake
            return self.head(self.features)

    model = Net()
    return guarded(model, adam(model), classify, blobs(), **options)


@mistake(names=r"(?s)(?=.*\bselector\b)" + NO_GRADIENT)
def argmax_between_stages(**options: Any) -> Summary:
    """A first stage is meant to learn which code to look up, through an argmax."""
    torch.manual_seed(3)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.selector = nn.Linear(16, 8)
            self.codes = nn.Embedding(8, 16)
            self.head = mlp()

        def forward(self, x: Tensor) -> Tensor:
            return self.head(self.codes(self.selector(x).argmax(-1)))  # Mistake

    model = Net()
    return harness.fit(model, adam(model), classify, blobs(), max_steps=STEPS, **options)


@mistake(names=CARRIED_OVER)
def no_zero_grad(**options: Any) -> Summary:
    """The step never clears its gradients."""
    torch.manual_seed(4)
    model = mlp(16, 1)
    optimizer = adam(model, 1e-3)

    def train_step(x: Tensor, y: Tensor) -> Tensor:
        loss = F.mse_loss(model(x).squeeze(1), y)
        loss.backward()  # Mistake
        optimizer.step()
        return loss

    return protected(train_step, [model, optimizer], plane(), **options)


@mistake(names=CARRIED_OVER)
def zero_grad_on_one_of_two(**options: Any) -> Summary:
    """The encoder and the decoder have an optimizer each, and one is cleared twice."""
    torch.manual_seed(5)
    model = layers(encoder=mlp(16, 6), decoder=mlp(6, 16))
    encoder_opt, decoder_opt = adam(model[0], 1e-3), adam(model[1], 1e-3)

    def train_step(x: Tensor, _: Tensor) -> Tensor:
        encoder_opt.zero_grad()
        encoder_opt.zero_grad()  # Mistake
        loss = F.mse_loss(model(x), x)
        loss.backward()
        encoder_opt.step()
        decoder_opt.step()
        return loss

    return protected(train_step, [model, encoder_opt, decoder_opt], blobs(), **options)


@mistake(names=r"(?s)(?=.*softmax)(?=.*(logit|twice|cross.?entropy|probabilit))")
def softmax_before_cross_entropy(**options: Any) -> Summary:
    """The model ends in a softmax, and torch's cross-entropy applies another."""
    torch.manual_seed(6)
    model = layers(body=mlp(), output=nn.Softmax(dim=1))  # Mistake
    return harness.fit(model, adam(model), classify, blobs(), max_steps=STEPS, **options)


@mistake(names=r"(?s)(?=.*sigmoid)(?=.*(logit|twice|double|second|again|probabilit))")
def sigmoid_before_handwritten_loss(**options: Any) -> Summary:
    """A handwritten focal loss for logits is given probabilities."""
    torch.manual_seed(7)
    model = mlp(16, 1)

    def focal(scores: Tensor, y: Tensor) -> Tensor:
        p = torch.sigmoid(scores)
        right = y * p + (1 - y) * (1 - p)
        return -((1 - right) ** 2 * right.log()).mean()

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        out = torch.sigmoid(model(batch[0]).squeeze(1))  # Mistake
        return focal(out, batch[1].float())

    return guarded(model, adam(model), loss_fn, blobs(classes=2), **options)


@mistake(names=BROADCAST)
def column_against_row_in_mse(**options: Any) -> Summary:
    """Predictions of shape [N, 1] meet targets of shape [N] in torch's MSE."""
    torch.manual_seed(8)
    model = mlp(16, 1)
    criterion = nn.MSELoss()

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return criterion(model(batch[0]), batch[1])  # Mistake

    return harness.fit(model, adam(model), loss_fn, plane(), max_steps=STEPS, **options)


@mistake(names=BROADCAST)
def row_against_column_by_hand(**options: Any) -> Summary:
    """Predictions of shape [N] meet targets of shape [N, 1] in a handwritten absolute error."""
    torch.manual_seed(9)
    x, y = plane().tensors
    model = mlp(16, 1)
    optimizer = adam(model)

    def train_step(x: Tensor, y: Tensor) -> Tensor:
        error = model(x).squeeze(1) - y  # Mistake
        return update(optimizer, error.abs().mean())

    return protected(train_step, [model, optimizer], TensorDataset(x, y[:, None]), **options)


@mistake(names=r"(?s)(?=.*(\beval\b|(evaluation|inference|train(ing)?) mode|\.train\())")
def eval_left_on(**options: Any) -> Summary:
    """Validation after each epoch switches to eval mode, and nothing switches back."""
    torch.manual_seed(10)
    train, valid = split(blobs(samples=SAMPLES + 64))
    model = layers(
        hidden=nn.Linear(16, 32),
        norm=nn.BatchNorm1d(32),
        act=nn.ReLU(),
        drop=nn.Dropout(0.3),
        head=nn.Linear(32, 4),
    )

    @torch.no_grad()
    def validate() -> Tensor:
        model.eval()  # Mistake
        return classify(model, valid.tensors)

    return guarded(model, adam(model), classify, train, after_epoch=validate, **options)


@mistake(names=r"(?s)(?=.*(dropout|random|stochastic|differ))(?=.*(valid|\beval))")
def dropout_in_validation(**options: Any) -> Summary:
    """Functional dropout is not told the module's mode, so it stays on in validation."""
    torch.manual_seed(11)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.hidden = nn.Linear(16, 32)
            self.head = nn.Linear(32, 4)

        def forward(self, x: Tensor) -> Tensor:
            return self.head(F.dropout(self.hidden(x).relu(), 0.5))  # Mistake

    train, valid = split(blobs(samples=SAMPLES + 64))
    model = Net()
    return harness.fit(model, adam(model), classify, train, valid=valid, max_steps=STEPS, **options)


@mistake(names=r"(?s)" + MIXED_SAMPLES)
def reshape_for_transpose(**options: Any) -> Summary:
    """A batch is made time-first for a GRU by a reshape, where a transpose was needed."""
    torch.manual_seed(12)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.rnn = nn.GRU(4, 16)
            self.head = nn.Linear(16, 4)

        def forward(self, x: Tensor) -> Tensor:
            out, _ = self.rnn(x.reshape(x.shape[1], x.shape[0], -1))  # Mistake
            return self.head(out[-1])

    x, y = blobs(features=24).tensors
    model = Net()
    return guarded(model, adam(model), classify, TensorDataset(x.view(-1, 6, 4), y), **options)


@mistake(names=r"(?s)" + MIXED_SAMPLES)
def softmax_over_batch(**options: Any) -> Summary:
    """Attention pooling keeps the softmax axis of the time-first code it came from."""
    torch.manual_seed(13)

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Linear(4, 16)
            self.score = nn.Linear(16, 1, bias=False)
            self.head = mlp()

        def forward(self, x: Tensor) -> Tensor:
            h = self.embed(x).tanh()
            weights = self.score(h).softmax(dim=0)  # Mistake
            return self.head((weights * h).sum(1))

    x, y = blobs(features=24).tensors
    data = TensorDataset(x.view(-1, 6, 4), y)
    model = Net()
    return harness.fit(model, adam(model), classify, data, max_steps=STEPS, **options)


@mistake(names=r"(?s)(?=.*(bf16|bfloat16|precision|round))(?=.*(updat|mov|chang|step))")
def updates_lost_in_bf16(**options: Any) -> Summary:
    """The weights themselves are cast to bf16, which rounds away a fine-tuning LR's updates."""
    torch.manual_seed(14)
    model = mlp().to(torch.bfloat16)  # Mistake
    optimizer = adam(model, 2e-5)

    def train_step(x: Tensor, y: Tensor) -> Tensor:
        logits = model(x.to(torch.bfloat16))
        return update(optimizer, F.cross_entropy(logits.float(), y))

    return protected(train_step, [model, optimizer], blobs(), **options)


@mistake(
    names=r"(?s)(?=.*(\blr\b|learning.rate|schedul))(?=.*(\bzero\b|[ =]0(\.0+)?(?![.,]?\d|[e%])))"
)
def schedule_spent_early(**options: Any) -> Summary:
    """A linear decay is sized in epochs and stepped with each batch, so it is soon at zero."""
    torch.manual_seed(15)
    model = mlp()
    optimizer = adam(model)
    epochs = 4
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=epochs)  # Mistake
    return guarded(model, optimizer, classify, blobs(), after_step=decay.step, **options)


@mistake(
    names=r"(?s)(?=.*(input|pixel|image|batch))(?=.*(\b25[45]\b|normali[sz]|scal|standardi[sz]))"
)
def pixels_not_scaled(**options: Any) -> Summary:
    """Images of 0 to 255 are cast to float and go straight into the network."""
    torch.manual_seed(16)
    x, y = images().tensors
    decoded = (255 * x).round().to(torch.uint8)
    data = TensorDataset(decoded.float(), y)  # Mistake
    model = layers(
        conv=nn.Conv2d(3, 8, 3), act=nn.Tanh(), flat=nn.Flatten(), head=nn.Linear(8 * 6 * 6, 4)
    )
    return harness.fit(model, adam(model, 1e-3), classify, data, max_steps=STEPS, **options)


@mistake(
    names=r"(?s)(?=.*(label|target))"
    r"(?=.*(same|alike|constant|identical|equal|(one|single) (class|value)|\b(all|every|always)\b))"
)
def labels_truncated_to_zero(**options: Any) -> Summary:
    """Scores between 0 and 1 are cast to class labels without rounding, so all become 0."""
    torch.manual_seed(17)
    x, y = plane().tensors
    data = TensorDataset(x, y.sigmoid().long())  # Mistake
    model = mlp(16, 2)
    return guarded(model, adam(model), classify, data, **options)
