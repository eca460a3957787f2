"""A small DCGAN on synthetic 8x8 images, each of one blurred spot."""

from typing import Any

import torch
from torch import Tensor, nn

import harness

LATENT, WIDTH, BATCH = 16, 8, 16


def synthetic_images(count: int) -> Tensor:
    x, y = 1.5 + 4 * torch.rand(2, count, 1, 1, 1)
    radius = 1 + 0.5 * torch.rand(count, 1, 1, 1)
    axis = torch.arange(8.0)
    return 2 * torch.exp(-((axis - x) ** 2 + (axis[:, None] - y) ** 2) / (2 * radius**2)) - 1


def init_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(module.weight, 0.0, 0.02)
    elif isinstance(module, nn.BatchNorm2d):
        nn.init.normal_(module.weight, 1.0, 0.02)


def main(lr: float = 2e-3, steps: int = 400, seed: int = 0, **options: Any) -> nn.Module:
    torch.manual_seed(seed)
    images = synthetic_images(2048)
    generator = nn.Sequential(
        nn.Linear(LATENT, 2 * WIDTH * 2 * 2, bias=False),
        nn.Unflatten(1, (2 * WIDTH, 2, 2)),
        nn.BatchNorm2d(2 * WIDTH),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(2 * WIDTH, WIDTH, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(WIDTH),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(WIDTH, 1, 4, stride=2, padding=1, bias=False),
        nn.Tanh(),
    ).apply(init_weights)
    discriminator = nn.Sequential(
        nn.Conv2d(1, WIDTH, 4, stride=2, padding=1, bias=False),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(WIDTH, 2 * WIDTH, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(2 * WIDTH),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Flatten(),
        nn.Linear(2 * WIDTH * 2 * 2, 1),
        nn.Flatten(0),
    ).apply(init_weights)
    g_opt = torch.optim.Adam(generator.parameters(), lr=lr, betas=(0.5, 0.999))
    d_opt = torch.optim.Adam(discriminator.parameters(), lr=lr, betas=(0.5, 0.999))
    criterion = nn.BCEWithLogitsLoss()

    def train_step(real: Tensor) -> dict[str, float]:
        ones, zeros = torch.ones(len(real)), torch.zeros(len(real))

        # The discriminator learns to tell real images from generated ones.
        discriminator.zero_grad()
        real_loss = criterion(discriminator(real), ones)
        real_loss.backward()
        fake = generator(torch.randn(len(real), LATENT))
        fake_loss = criterion(discriminator(fake.detach()), zeros)
        fake_loss.backward()
        d_opt.step()

        # The generator learns to have its images taken for real.
        generator.zero_grad()
        g_loss = criterion(discriminator(fake), ones)
        g_loss.backward()
        g_opt.step()
        return {"d_loss": (real_loss + fake_loss).item(), "g_loss": g_loss.item()}

    with harness.protect(train_step, **options) as step:
        for it in range(step.steps, steps):
            losses = step(images[torch.randint(len(images), (BATCH,))])
            if it % 100 == 0 or it == steps - 1:
                print(f"step {it}: D loss {losses['d_loss']:.3f}, G loss {losses['g_loss']:.3f}")
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator})


if __name__ == "__main__":
    main()
