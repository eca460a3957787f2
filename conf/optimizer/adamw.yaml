# @package optim
# The recipe sets the LR and the weight decay.
name: adamw
