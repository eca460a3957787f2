_target_: harness.recipes.vision.models.torchvision_model
name: resnet18 # Most of these want a larger recipe.images.size.
