"""Tiny models, tokenizers and texts, built on the spot."""

import json
import random

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PROSE = (
    "the a of and to in is it that was for on are with as they at be this from or had by word but "
    "not what all were we when your can said there use an each which she do how their if will "
    "river stone light garden number 1984 42 7 it's we'll café naïve Über 東京 <b>bold</b> x=y+1"
)
WORDS = PROSE.split()
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"


def text(lines=400, seed=0):
    rng = random.Random(seed)
    return "".join(" ".join(rng.choices(WORDS, k=rng.randint(2, 20))) + ".\n" for _ in range(lines))


def byte_level_tokenizer(split=None, digits=False, whole_words=False, bos=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if digits else []
    steps += [pre_tokenizers.Split(Regex(split), "isolated")] if split else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=378,
        special_tokens=["<s>", "</s>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text()], trainer)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save_sentencepiece(folder):
    import sentencepiece

    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text().splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=378,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_model(folder, kind="llama", tokenizer=None, dtype=torch.bfloat16, seed=0, **settings):
    """A random model whose norms and biases are not trivial, so that losing one shows."""
    shape = {
        "vocab_size": 384,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "max_position_embeddings": 512,
        "initializer_range": 0.08,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    if kind != "gpt2":
        shape |= {"intermediate_size": 256, "num_key_value_heads": 2}
    shard = settings.pop("max_shard_size", "1GB")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | settings))
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [1, 2]
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer == "sentencepiece":
        save_sentencepiece(folder)
    else:
        (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return folder
