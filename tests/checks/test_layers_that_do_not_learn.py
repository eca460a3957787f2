import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.programs import (
    Net,
    fit,
    notes_alone,
    only_mistake,
    pretrained,
    protect,
    update,
)
from tests.helpers import loss_fn


@pytest.mark.parametrize(("trained", "forgotten"), [("head", "body"), ("body", "head")])
def test_a_new_layer_that_the_optimizer_lacks(trained, forgotten):
    model = Net()
    run = fit(model, trained=getattr(model, trained).parameters())
    assert only_mistake(run, "not_optimized").startswith(f"{forgotten} had gradients")


def test_a_trained_layer_that_is_left_out_is_only_noted():
    model = pretrained(Net())
    assert "body" in notes_alone(fit(model, trained=model.head.parameters()))["not_optimized"]


def test_a_replaced_layer_is_a_mistake_even_if_it_is_trained():
    model = Net()
    old = list(model.parameters())
    model.head = pretrained(Net()).head
    assert "earlier copy" in only_mistake(fit(model, trained=old), "not_optimized")


def test_layers_in_a_plain_list():
    model = Net(lambda m, x: m.head(m.blocks[0](m.body(x))), blocks=[nn.Linear(16, 16)])
    text = only_mistake(fit(model), "not_optimized")
    assert "m.blocks[0]" in text and "nn.ModuleList" in text


def test_a_layer_that_is_unfrozen_and_not_optimized():
    model = pretrained(Net())
    model.body.requires_grad_(False)
    optimizer = torch.optim.Adam(model.head.parameters())
    run = protect(
        lambda x, y: update(optimizer, loss_fn(model, (x, y))),
        *(model, optimizer),
        between=lambda step: model.body.requires_grad_(step > 100),
        steps=200,
    )
    assert "body" in only_mistake(run, "not_optimized")


def test_a_layer_that_is_updated_by_hand():
    model = Net()
    optimizer = torch.optim.Adam(model.head.parameters())

    def step(x, y):
        model.zero_grad()
        loss = update(optimizer, loss_fn(model, (x, y)))
        for param in model.body.parameters():
            param.data -= 0.01 * param.grad
        return loss

    assert not notes_alone(protect(step, model, optimizer))


CUTS = {
    "detach": lambda m, x: m.head(m.body(x).detach()),
    "data": lambda m, x: m.head(m.body(x).data),
    "round": lambda m, x: m.head(m.body(x).round()),
    "gt": lambda m, x: m.head((m.body(x) > 0).float()),
    "argmax": lambda m, x: m.head(F.one_hot(m.body(x).argmax(1), 16).float()),
    "tolist": lambda m, x: m.head(torch.tensor(m.body(x).tolist())),
    "detach at": lambda m, x: m.head(torch.from_numpy(m.body(x).detach().numpy())),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_graph_is_named_with_its_line(cut):
    text = only_mistake(fit(Net(CUTS[cut])), "cut_graph")
    assert text.startswith("body got no gradient") and f": {cut}" in text
    assert f"{__file__}:{CUTS[cut].__code__.co_firstlineno}" in text


def test_a_loss_that_is_wrapped_in_a_new_tensor():
    def loss(model, batch):
        return loss_fn(model, batch).detach().requires_grad_()

    assert "body, head got no gradient" in only_mistake(fit(Net(), loss), "cut_graph")


def test_a_detached_backbone_that_has_been_trained_is_only_noted():
    model = pretrained(Net())
    model.run = CUTS["detach"]
    assert "body got no gradient" in notes_alone(fit(model))["cut_graph"]


def test_a_random_target_network_is_only_noted():
    model = Net(target=nn.Linear(8, 4))
    run = fit(model, lambda m, batch: F.mse_loss(m(batch[0]), m.target(batch[0]).detach()))
    assert "target" in notes_alone(run)["cut_graph"]


def test_a_moving_average_in_the_optimizer_is_not_even_noted():
    model = Net()
    model.teacher = copy.deepcopy(model.body)

    def loss(model, batch):
        for average, param in zip(model.teacher.parameters(), model.body.parameters(), strict=True):
            average.data.lerp_(param.data, 0.1)
        features = model.body(batch[0]) + model.teacher(batch[0]).detach()
        return F.cross_entropy(model.head(features), batch[1])

    assert not notes_alone(fit(model, loss))


def test_a_finding_is_withdrawn_if_a_later_stage_trains_the_layer(capsys):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    late = torch.tensor(False)

    def step(x, y):
        features = model.body(x) if late else model.body(x).detach()
        return update(optimizer, F.cross_entropy(model.head(features), y))

    options = {"between": lambda step: late.fill_(step >= 80), "steps": 100, "quiet": False}
    run = protect(step, model, optimizer, late, **options)
    assert "cuts the graph" in capsys.readouterr().out
    assert not notes_alone(run)
