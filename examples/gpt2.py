"""Fine-tune GPT-2 on a text file, and sample from it.

    pip install '.[gpt2]'
    python examples/gpt2.py book.txt --prompt "It was a dark"

The default model, distilgpt2 (Hugging Face, Apache 2.0), is a download of 350 MB.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import trange

import gradtape as gt
from gradtape import nn

DEFAULT_MODEL = "distilbert/distilgpt2"


class Block(nn.Module):
    """Attention, then a two-layer perceptron. Each adds its result to the stream."""

    def __init__(self, width, heads, eps, dtype):
        def dense(in_size, out_size):
            return nn.Dense(in_size, out_size, initializer=np.zeros, dtype=dtype)  # loaded later

        self.heads = heads
        self.ln_1, self.ln_2 = [nn.LayerNorm(width, eps, dtype=dtype) for _ in range(2)]
        self.attn = {"c_attn": dense(width, 3 * width), "c_proj": dense(width, width)}
        self.mlp = {"c_fc": dense(width, 4 * width), "c_proj": dense(4 * width, width)}

    def forward(self, x):
        projected = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        q, k, v = projected.transpose(2, 0, 3, 1, 4)  # each is (batch, head, position, size)
        attended = nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape)
        x = x + self.attn["c_proj"](attended)
        return x + self.mlp["c_proj"](nn.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nn.Module):
    """The language model, without dropout. Its parts are named as in the published weights."""

    def __init__(self, config, dtype=np.float32):
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.wte = nn.Embedding(config["vocab_size"], width, initializer=np.zeros, dtype=dtype)
        self.wpe = nn.Embedding(config["n_positions"], width, initializer=np.zeros, dtype=dtype)
        self.h = [Block(width, config["n_head"], eps, dtype) for _ in range(config["n_layer"])]
        self.ln_f = nn.LayerNorm(width, eps, dtype=dtype)

    def forward(self, tokens, last_only=False):
        """Return scores for the token that follows each position."""
        x = self.wte(tokens) + self.wpe(np.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.ln_f(x[:, -1] if last_only else x) @ self.wte.table.T


def published_name(name):
    """Return what the published weights call one of our variables."""
    return re.sub(r"(kernel|scale|table)$", "weight", name)


def model_file(source, name):
    """Return the path of a model's file, from a folder or else from Hugging Face."""
    return Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))


def load_model(source, dtype=np.float32):
    """Return GPT-2 with its published weights."""
    model = GPT2(json.loads(model_file(source, "config.json").read_bytes()), dtype)
    weights = load_file(model_file(source, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    model.load_state({name: weights[published_name(name)] for name in model.named_variables})
    return model


def loss_and_gradients(model, tokens):
    """Return the loss of predicting each token from those before it, and its gradients."""
    with gt.GradientTape() as tape:
        loss = nn.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
    return loss, tape.gradient(loss, model.trainable_variables)


def fine_tune(model, tokens, steps, batch, length, learning_rate):
    """Train on random stretches of the tokens, and return the loss at each step."""
    variables, losses = model.trainable_variables, []
    schedule = gt.optim.warmup(steps // 10, gt.optim.cosine_decay(learning_rate, steps))
    optimizer = gt.optim.AdamW(schedule, no_decay=[v for v in variables if v.ndim == 1])

    def step(stretches):
        loss, gradients = loss_and_gradients(model, stretches)
        optimizer.apply_gradients(zip(gradients, variables, strict=True), max_norm=1.0)
        return loss.item()

    for _ in (progress := trange(steps, desc="fine-tuning", unit="step")):
        starts = gt.random.integers(len(tokens) - length, size=(batch, 1)).numpy()
        losses.append(step(tokens[starts + np.arange(length + 1)]))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def sample(model, tokens, count, temperature=0.8, top_k=40):
    """Return the tokens with `count` more, each drawn from the likeliest few."""
    tokens, longest = list(tokens), len(model.wpe.table)
    for _ in range(count):
        scores = model(np.array([tokens[-longest:]]), last_only=True).numpy()[0]
        likeliest = np.argsort(scores)[-top_k:]
        tokens.append(int(likeliest[gt.random.categorical(scores[likeliest] / temperature).item()]))
    return tokens


def main():
    """Read the command line, train, and print a sample."""
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a file of UTF-8 text")
    add("--model", default=DEFAULT_MODEL, help="a GPT-2 on Hugging Face, or a folder with one")
    add("--steps", type=int, default=50, help="training steps")
    add("--batch", type=int, default=2, help="stretches of text in each step")
    add("--length", type=int, default=128, help="tokens in each stretch")
    add("--learning-rate", type=float, default=1e-4, help="the peak of the schedule")
    add("--prompt", help="how the sample starts; if none, as the text does")
    add("--tokens", type=int, default=50, help="tokens to sample")
    add("--seed", type=int, default=0, help="for the batches and the sample")
    add("--save", type=Path, help="a checkpoint to write the tuned model to")
    add("--load", type=Path, help="such a checkpoint to start from")
    args = parser.parse_args()
    if args.steps < 0 or min(args.batch, args.length) < 1:
        parser.error("--batch and --length must be positive, and --steps not negative")
    try:
        text = args.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")

    tokenizer = Tokenizer.from_file(str(model_file(args.model, "tokenizer.json")))
    tokens = np.array(tokenizer.encode(text).ids)
    if len(tokens) < 2:
        parser.error(f"{args.text} is too short to learn from")
    model = load_model(args.model)
    if args.load:
        gt.load(args.load, model=model)
    gt.random.seed(args.seed)

    if args.steps:
        length = min(args.length, len(tokens) - 1, len(model.wpe.table))
        losses = fine_tune(model, tokens, args.steps, args.batch, length, args.learning_rate)
        print(f"loss: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
    if args.save:
        gt.save(args.save, model=model)
    prompt = tokenizer.encode(args.prompt).ids if args.prompt else tokens[:8].tolist()
    print(tokenizer.decode(sample(model, prompt, args.tokens)))


if __name__ == "__main__":
    main()
