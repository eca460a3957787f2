# @package _global_
defaults:
  - _self_
  - /model: conv_bilstm

recipe:
  _target_: harness.recipes.ctc_speech.SpeechRecipe
  ctc_backend: auto # auto, cudnn or native
  max_seconds: 600 # A longer clip is refused.
  consistency: 0.2 # CR-CTC: two views of a clip must agree. 0 halves the cost of a step.
  text: # What the model learns to write.
    form: NFC # Or NFD, NFKC, NFKD, none. Combining marks are always kept.
    lowercase: true
    punctuation: true # false drops it, apart from apostrophes within words.
    tags: false # false drops those such as [noise] and <unk>.
    characters: null # The alphabet. null: that of the training transcripts.
    # How many SentencePiece pieces to learn. null: characters, which do better on a small corpus.
    subwords: null
  scoring: # What counts as an error in wer and cer. wer/raw and cer/raw have no rules.
    form: NFC
    lowercase: true
    punctuation: false
    tags: false
    spaces: false # Whether cer counts those in a script that needs none, such as Chinese.
  # `speech`: one level for all bands, from the frames with speech, so silence changes nothing.
  features: {sample_rate: 16000, mel_bands: 40, window_ms: 25, hop_ms: 10, normalise: speech}
  augment:
    stretch: 0.2
    warp: 0.12
    frequency_masks: 2
    frequency_mask_share: 0.15
    time_masks_per_s: 2.5
    time_mask_frames: 10
    silence_s: 0.4 # Some clips are trimmed, and get up to this much silence at an end.
    by_length: true # Stretch and pad clips of a similar length alike, so that batches pad less.
    noise: null # A folder of recordings to add.
    reverb: null # A folder of room impulse responses.
    share: 0.5 # Of the clips, for each of those two.
    snr_db: [5, 20]

data:
  batch_size: 16
optim:
  lr: 6e-3
  weight_decay: 0.1
trainer:
  max_epochs: ${if_sample:15,50} # Twice as many gained little on 90 minutes of Czech.
  validate_every_epochs: 5
  best_metric: auto # wer, or cer for a script without spaces.
