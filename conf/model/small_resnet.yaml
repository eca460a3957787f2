_target_: harness.recipes.vision.models.SmallResNet
widths: [32, 64, 128] # One stage each, and each stage halves the resolution.
depths: [0, 2, 2] # Convolutions in each stage's residual block.
