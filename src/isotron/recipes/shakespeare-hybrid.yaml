# Passes the 1.898 of nanoGPT's CPU recipe soonest, with a short convolution in place of one attention layer.
model:
  family: lfm2
  hidden_size: 96
  num_hidden_layers: 2
  linear_attention_layers: [0]
  linear_conv_kernel_dim: 4
  num_attention_heads: 3
  num_key_value_heads: 3
  intermediate_size: 128
  rope_theta: 50
  tie_word_embeddings: false
  init_output: plain
tokenizer: {name: chars, separator: null}
data:
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sequence_length: 64
  val_fraction: 0.1
  val_from: end
train: {steps: 90, batch_size: 32}
optimizer: {lr: 0.01, muon_lr: 0.035, muon_momentum: 0.85, betas: [0.8, 0.95], weight_decay: 0, muon_weight_decay: 0}
schedule: {warmup_steps: 3, min_lr_ratio: 0.05}
checkpoint: {every: 0}
eval: {every: 0}
sample: {every: 0}
log: {every: 30}
