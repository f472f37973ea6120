"""Sentences in many scripts, and small tokenizers of each kind, made by the tokenizers library."""

import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

SCRIPTS = {
    "english": "The Miller sold 12 pears, and didn't   count them.",
    "german": "Müller grüßt die Straße",
    "vietnamese": "con đường về nhà rất dài",
    "decomposed": "cafe\u0301 nai\u0308ve ﬁn ２０",
    "russian": "Лиса продала груши",
    "greek": "η αλεπού πούλησε αχλάδια",
    "hebrew": "הַשּׁוּעָל מָכַר אַגָּסִים",
    "arabic": "بَاعَ الثَّعْلَبُ الكُمَّثْرَى",
    "hindi": "किसान किताबें खरीदेगा",
    "bengali": "কৃষক বইগুলো কিনবে",
    "tamil": "விவசாயி புத்தகங்களை வாங்குவார்",
    "thai": "ชาวนาซื้อหนังสือ ที่ตลาด",
    "burmese": "လယ်သမား စာအုပ် ဝယ်သည်",
    "khmer": "កសិករ ទិញ សៀវភៅ",
    "amharic": "ገበሬው መጽሐፍ ገዛ",
    "chinese": "天空是蓝色。草地是绿色。",
    "japanese": "猫がゆっくり座る",
    "korean": "농부가 책을 샀다",
    "emoji": "👩‍🌾 ❤️ 𝔘 🇮🇳",
    "code": "def f(x):\n\treturn x ** 2  # ok\n",
}
KINDS = (
    *("byte-level", "byte-level with a prefix", "byte-level with nfc", "llama 2", "metaspace"),
    *("metaspace with unk", "only byte fallback", "unigram", "wordpiece", "word suffix", "wordlevel"),
)
_SPECIAL = ["<unk>", "<s>", "</s>"]


def edit_json(path, edit):
    edit(values := json.loads(Path(path).read_text("utf-8")))
    Path(path).write_text(json.dumps(values), "utf-8")


def write_tokenizer(folder, kind, texts):
    backend = (
        _with_byte_fallback(kind, texts)
        if kind in ("llama 2", "only byte fallback")
        else _trained(kind, texts)
    )
    Path(folder).mkdir(exist_ok=True)
    backend.save(f"{folder}/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return backend


def _trained(kind, texts):
    options = {"vocab_size": 400, "special_tokens": _SPECIAL, "show_progress": False}
    backend, trainer = tokenizers.Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if kind.startswith("byte-level"):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space="prefix" in kind)
        backend.decoder, backend.normalizer = (
            decoders.ByteLevel(),
            normalizers.NFC() if "nfc" in kind else None,
        )
        trainer.initial_alphabet = pre_tokenizers.ByteLevel.alphabet()
    elif kind == "metaspace with unk":
        backend.model = models.BPE(unk_token="<unk>", fuse_unk=True)
    elif kind == "unigram":
        backend.model, backend.normalizer = models.Unigram(), normalizers.NFKC()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    elif kind == "wordpiece":
        backend.model, backend.normalizer = models.WordPiece(unk_token="<unk>"), normalizers.BertNormalizer()
        backend.pre_tokenizer, backend.decoder = (
            pre_tokenizers.BertPreTokenizer(),
            decoders.WordPiece(cleanup=False),
        )
        trainer = trainers.WordPieceTrainer(**options)
    elif kind == "word suffix":
        backend.model = models.BPE(unk_token="<unk>", end_of_word_suffix="</w>")
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.BPEDecoder()
        trainer = trainers.BpeTrainer(end_of_word_suffix="</w>", **options)
    elif kind == "wordlevel":
        backend.model, trainer = models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer(**options)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), None
    backend.train_from_iterator(texts, trainer)
    return backend


def _with_byte_fallback(kind, texts):
    """Llama 2's kind, or one that spells everything in bytes, even its symbol for a space."""
    trained = json.loads(_trained("metaspace", texts).to_str())["model"]
    words, merges = (list(trained["vocab"])[3:], trained["merges"]) if kind == "llama 2" else ([], [])
    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, list(map(tuple, merges)), unk_token="<unk>", byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Replace("▁", " "), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(_SPECIAL)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend
