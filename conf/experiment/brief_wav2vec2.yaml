# @package _global_
# A few hundred clips through the upper half of a base-sized model: minutes on a CPU.
# python train.py model=wav2vec2 experiment=brief_wav2vec2 data.train=...
model:
  mask_time_prob: 0.0
  layerdrop: 0.0
  hidden_dropout: 0.0
  activation_dropout: 0.0
  attention_dropout: 0.0
  feat_proj_dropout: 0.0
data:
  batch_size: 4
optim:
  lr: 1e-3
  backbone_lr_factor: 0.15
  freeze:
    [feature_extractor, feature_projection, pos_conv_embed, encoder.layer_norm, "layers.[0-5]"]
schedule:
  name: linear
trainer:
  max_steps: 150
