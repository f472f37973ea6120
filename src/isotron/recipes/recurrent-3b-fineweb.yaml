# Pre-trains the 3B looped model, with latent attention and experts, on 30 billion tokens of FineWeb-Edu.
model:
  preset: recurrent-3b
  vocab_size: 200019  # The tokenizer's whole length, so that its end-of-text token has a row.
  max_position_embeddings: 2048
tokenizer: {name: openai/gpt-oss-20b}
data:
  train: {path: HuggingFaceFW/fineweb-edu, subset: sample-10BT, stream: true}  # About three passes.
  sequence_length: 2048
train: {steps: 57220, batch_size: 256}
optimizer: {name: muon, muon_lr: 0.02, muon_weight_decay: 0.1, muon_momentum: 0.95, muon_iterations: 5,
  lr: 3e-4, weight_decay: 0.1, clip: 1.0}
schedule: {warmup_steps: 2000, warmup_start: 0, decay: cosine, min_lr_ratio: 0.1}
system: {recompute: block}  # Sixteen loops keep too much otherwise. With several GPUs, add system.zero=3.
checkpoint: {every: 1000, keep_last: all}  # 57 of 27 GiB each.
eval: {every: 1000, sequences: 64}
sample: {every: 1000}
