"""Programs with one mistake each, written without sight of the checks."""

import copy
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
    protected,
    tokens,
    update,
)
from harness import Summary


class SmallCNN(nn.Module):
    def __init__(self, classes: int = 4) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.class_head = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.class_head(self.features(x).flatten(1))


@mistake(names=r"class_head|(not in|missing from|absent from|outside|in no) (\w+ )?optimi[sz]er")
def head_swapped_after_the_optimizer(**options: Any) -> Summary:
    """The head is resized for the task after the optimizer has taken the parameters."""
    torch.manual_seed(101)
    model = SmallCNN(classes=100)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    model.class_head = nn.Linear(model.class_head.in_features, 4)
    return harness.fit(model, optimizer, classify, images(), max_steps=STEPS, **options)


@mistake(names=r"word_table|sentence_lstm|detach|\.data\b|(no|never \w+( an?y?)?) gradient")
def sentence_read_from_a_repackaged_state(**options: Any) -> Summary:
    """An LSTM's state is repackaged with `.data` before the classifier reads it."""
    torch.manual_seed(102)

    class Sentiment(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.word_table = nn.Embedding(32, 16)
            self.sentence_lstm = nn.LSTM(16, 24, batch_first=True, bidirectional=True)
            self.out = nn.Linear(48, 2)

        def forward(self, ids: Tensor) -> Tensor:
            _, state = self.sentence_lstm(self.word_table(ids))
            hidden, _ = (part.data for part in state)
            return self.out(torch.cat([hidden[0], hidden[1]], dim=1))

    ids = torch.randint(32, (SAMPLES, 9))
    data = TensorDataset(ids, ((ids < 16).sum(1) > 4).long())
    model = Sentiment()
    return guarded(model, adam(model), classify, data, **options)


@mistake(names=r"zero_grad|carr(y|ies|ied)\w* over|accumulat|(not|never) (\w+ )?(zeroed|cleared)")
def decoder_gradients_never_cleared(**options: Any) -> Summary:
    """Of a translator's two optimizers, the encoder's is zeroed twice and the decoder's never."""
    torch.manual_seed(103)
    encoder = nn.Sequential(nn.Embedding(32, 16), nn.GRU(16, 32, batch_first=True))

    class Decoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(33, 16)
            self.gru = nn.GRU(16, 32, batch_first=True)
            self.out = nn.Linear(32, 32)

        def forward(self, previous: Tensor, state: Tensor) -> Tensor:
            return self.out(self.gru(self.embed(previous), state)[0])

    decoder = Decoder()
    encoder_optimizer, decoder_optimizer = adam(encoder), adam(decoder)

    def train_step(source: Tensor, target: Tensor) -> Tensor:
        encoder_optimizer.zero_grad()
        encoder_optimizer.zero_grad()
        _, state = encoder(source)
        logits = decoder(F.pad(target[:, :-1], (1, 0), value=32), state)
        loss = F.cross_entropy(logits.transpose(1, 2), target)
        loss.backward()
        encoder_optimizer.step()
        decoder_optimizer.step()
        return loss.detach()

    source = tokens(length=6).tensors[0]
    objects = [encoder, decoder, encoder_optimizer, decoder_optimizer]
    return protected(train_step, objects, TensorDataset(source, source.flip(1)), **options)


@mistake(names=r"sigmoid|logits|probabilit")
def unet_masks_squashed_twice(**options: Any) -> Summary:
    """A U-Net returns probabilities for its Dice term, and they also go to BCEWithLogitsLoss."""
    torch.manual_seed(104)

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU())
            self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.ReLU())
            self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
            self.mask = nn.Conv2d(16, 1, 1)

        def forward(self, x: Tensor) -> Tensor:
            skip = self.stem(x)
            return torch.sigmoid(self.mask(torch.cat([skip, self.up(self.down(skip))], dim=1)))

    criterion = nn.BCEWithLogitsLoss()

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        predicted, masks = model(batch[0]).squeeze(1), batch[1]
        dice = (2 * (predicted * masks).sum((1, 2)) + 1) / ((predicted + masks).sum((1, 2)) + 1)
        return criterion(predicted, masks) + 1 - dice.mean()

    field = F.interpolate(torch.randn(SAMPLES, 1, 3, 3), size=8, mode="bilinear")
    data = TensorDataset(field + 0.3 * torch.randn_like(field), (field[:, 0] > 0.3).float())
    model = UNet()
    return guarded(model, adam(model), loss_fn, data, **options)


@mistake(names=r"broadcast|\b(32|N), ?1\b|\b(32, ?32|N, ?N)\b|squeeze")
def td_error_of_every_pair(**options: Any) -> Summary:
    """A DQN subtracts targets of shape [N] from gathered values of shape [N, 1]."""
    torch.manual_seed(105)
    online = mlp(6, 3)
    target = copy.deepcopy(online).requires_grad_(False)
    optimizer = adam(online)

    def train_step(
        state: Tensor, action: Tensor, reward: Tensor, following: Tensor, done: Tensor
    ) -> Tensor:
        chosen = online(state).gather(1, action.unsqueeze(1))
        with torch.no_grad():
            expected = reward + 0.9 * (1 - done) * target(following).max(1).values
        loss = update(optimizer, (chosen - expected).pow(2).mean())
        with torch.no_grad():
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(fast, 0.02)
        return loss

    states, actions = torch.randn(SAMPLES, 6), torch.randint(3, (SAMPLES,))
    rewards = states[torch.arange(SAMPLES), actions]
    successors = 0.8 * states + 0.3 * torch.randn(3, 6)[actions]
    replay = TensorDataset(
        states, actions, rewards, successors, (torch.rand(SAMPLES) < 0.1).float()
    )
    return protected(train_step, [online, target, optimizer], replay, **options)


@mistake(names=r"\beval\b|evaluation mode|\.train\(|train(ing)? mode")
def accuracy_helper_leaves_eval_on(**options: Any) -> Summary:
    """The validation after each epoch calls `eval()`, and `train()` is called only at the start."""
    torch.manual_seed(106)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(128, 4),
    )
    x, y = images().tensors
    optimizer = adam(model)
    accuracies = []

    def train_step(inputs: Tensor, labels: Tensor) -> Tensor:
        return update(optimizer, F.cross_entropy(model(inputs), labels))

    @torch.no_grad()
    def accuracy() -> float:
        model.eval()
        return float((model(x[512:]).argmax(1) == y[512:]).float().mean())

    model.train()
    with harness.protect(train_step, model, optimizer, **options) as step:
        for _ in range(5):
            for rows in torch.randperm(512).split(32):
                step(x[rows], y[rows])
            accuracies.append(accuracy())
    assert step.summary is not None
    return step.summary


@mistake(names=r"dropout|self\.training|(passes|outputs|results) (\w+ )?differ|stochastic")
def text_cnn_drops_out_in_validation(**options: Any) -> Summary:
    """A text CNN calls `F.dropout` without `training=self.training`."""
    torch.manual_seed(107)

    class TextCNN(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(40, 16)
            self.filters = nn.ModuleList(nn.Conv1d(16, 12, width) for width in (2, 3, 4))
            self.out = nn.Linear(36, 2)

        def forward(self, ids: Tensor) -> Tensor:
            x = self.embed(ids).transpose(1, 2)
            pooled = torch.cat([conv(x).relu().amax(2) for conv in self.filters], dim=1)
            return self.out(F.dropout(pooled, p=0.5))

    ids = torch.randint(40, (SAMPLES, 14))
    labels = (ids < 2).any(1).long()
    train, valid = TensorDataset(ids[:512], labels[:512]), TensorDataset(ids[512:], labels[512:])
    model = TextCNN()
    return harness.fit(model, adam(model), classify, train, valid=valid, max_steps=STEPS, **options)


@mistake(
    names=r"batch_first|batch (axis|dim)|(an)?other('s| samples?| rows?)|context_encoder"
    r"|(across|between|mix\w*) (the )?(samples|rows|batch)"
)
def attention_runs_along_the_batch(**options: Any) -> Summary:
    """A Transformer encoder without `batch_first` is given [batch, time, features]."""
    torch.manual_seed(108)

    class Recogniser(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.project = nn.Linear(3, 24)
            self.position = nn.Parameter(0.02 * torch.randn(10, 24))
            layer = nn.TransformerEncoderLayer(24, 4, 48)
            self.context_encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
            self.out = nn.Linear(24, 4)

        def forward(self, x: Tensor) -> Tensor:
            return self.out(self.context_encoder(self.project(x) + self.position).mean(1))

    x, y = blobs(features=30).tensors
    model = Recogniser()
    data = TensorDataset(x.view(-1, 10, 3), y)
    return harness.fit(model, adam(model), classify, data, max_steps=STEPS, **options)


@mistake(
    names=r"bf16|bfloat16|precision|round(s|ed|ing)\b|too small"
    r"|(not|never|barely|hardly) (\w+ )?(mov|chang)"
)
def language_model_cast_to_bfloat16(**options: Any) -> Summary:
    """A language model is cast to bf16 to save memory, so AdamW's steps of 2e-5 are lost."""
    torch.manual_seed(109)

    class LanguageModel(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(32, 32)
            self.block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
            self.out = nn.Linear(32, 32)

        def forward(self, ids: Tensor) -> Tensor:
            future = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
            return self.out(self.block(self.embed(ids), future))

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]).float().flatten(0, 1), batch[1].flatten())

    model = LanguageModel().to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    return guarded(model, optimizer, loss_fn, tokens(length=8), **options)


@mistake(names=r"255|normali[sz]|standardi[sz]|rescal|unscaled|pixel|inputs?\W.*(range|scale)")
def bytes_permuted_but_not_scaled(**options: Any) -> Summary:
    """A data set converts byte images by hand, in place of `ToTensor`, and never divides them."""
    torch.manual_seed(110)
    x, y = images().tensors
    stored = (255 * x).to(torch.uint8).permute(0, 2, 3, 1).numpy()

    class Photos(torch.utils.data.Dataset[dict[str, Tensor]]):
        def __len__(self) -> int:
            return len(stored)

        def __getitem__(self, index: int) -> dict[str, Tensor]:
            image = torch.from_numpy(stored[index]).permute(2, 0, 1).float()
            return {"image": image, "label": y[index]}

    def loss_fn(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return F.cross_entropy(model(batch["image"]), batch["label"])

    model = SmallCNN()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    return harness.fit(model, optimizer, loss_fn, Photos(), max_steps=STEPS, **options)
