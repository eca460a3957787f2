# @package _global_
# Strong augmentation, for long runs on photographs. In a run of a few minutes it does harm.
# python train.py recipe=vision experiment=photos model=torchvision recipe.images.size=176 data.train=...
recipe:
  images: {shift: 0.0, jitter: 0.0, min_area: 0.25, policy: trivial, erase: 0.1}
  mixup: 0.2
  cutmix: 1.0
trainer:
  max_epochs: 200
