# Passes the 1.898 of nanoGPT's CPU recipe on Shakespeare's characters, in a few seconds.
model: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 128, tie_word_embeddings: false, init_output: zero}
tokenizer: {name: chars, separator: null}
data:
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sequence_length: 64
  val_fraction: 0.1
  val_from: end
train: {steps: 160, batch_size: 32}
optimizer: {lr: 0.015, muon_lr: 0.025, betas: [0.8, 0.95], weight_decay: 0, muon_weight_decay: 0}
schedule: {warmup_steps: 5, min_lr_ratio: 0.05}
checkpoint: {every: 0}
eval: {every: 0}
sample: {every: 0}
log: {every: 40}
