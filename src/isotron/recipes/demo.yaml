# A small model that learns to write Python from the standard library, in about a minute on two cores.
model: {hidden_size: 96, num_hidden_layers: 3, tie_word_embeddings: false}
tokenizer: {vocab_size: 2048}
data: {train: python-stdlib, val_fraction: 0.01}
train: {steps: 600, batch_size: 16}
checkpoint: {every: 100}
eval: {every: 100, sequences: 96}
sample: {prompts: ["    def __init__(self,"]}
log: {every: 20}
