# @package optim
# Muon for the hidden matrices and kernels, and AdamW for the rest.
name: muon
