"""One way to tokenize a JSON Lines file, in a process of its own. It prints its seconds and peak memory.

The clock starts after the imports. Each leaves its ids on the disk, except the library's own batch call,
which gets its texts from memory and keeps nothing.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path


def by_isotron(corpus: Path, tokenizer: str, out: str) -> Callable[[], object]:
    from isotron.config import load_config
    from isotron.training.prepare import prepare_run

    os.environ["ISOTRON_CACHE"] = out
    return lambda: prepare_run(
        load_config(None, [f"data.train={corpus}", f"tokenizer.name={tokenizer}", f"run.dir={out}/run"])
    )


def by_tokenizers(corpus: Path, tokenizer: str, out: str) -> Callable[[], object]:
    from tokenizers import Tokenizer

    with corpus.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    backend = Tokenizer.from_file(tokenizer)

    def run() -> None:
        for start in range(0, len(texts), 1000):
            backend.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)

    return run


def by_datasets(corpus: Path, tokenizer: str, out: str) -> Callable[[], object]:
    import datasets
    from transformers import PreTrainedTokenizerFast

    datasets.disable_progress_bars()

    def run() -> None:
        encode = PreTrainedTokenizerFast(tokenizer_file=tokenizer)
        rows = datasets.Dataset.from_json(str(corpus), cache_dir=out)
        rows.map(
            lambda batch: encode(batch["text"], return_attention_mask=False),
            batched=True,
            remove_columns=rows.column_names,
        )

    return run


def by_datatrove(corpus: Path, tokenizer: str, out: str) -> Callable[[], object]:
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = JsonlReader(str(corpus.parent), glob_pattern=corpus.name)
    writer = DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    return lambda: writer.run(reader.run())


PREPARERS = {
    "isotron": by_isotron,
    "tokenizers": by_tokenizers,
    "datasets.map": by_datasets,
    "datatrove": by_datatrove,
}

if __name__ == "__main__":
    prepare = PREPARERS[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    started = time.perf_counter()
    prepare()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps([time.perf_counter() - started, peak]))
