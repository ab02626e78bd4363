"""Check `examples/gpt2.py` against `transformers` on PyTorch: `python -m benchmarks.gpt2`.

It compares the loss and every parameter's gradient, then the time and memory of a step.
The first run downloads distilgpt2.
"""

import argparse
import statistics
import sys

import numpy as np
from tokenizers import Tokenizer

import gradtape as gt
from benchmarks.measure import memory_in_use, peak_growth, time_calls
from benchmarks.processes import Host
from benchmarks.tables import describe_machine, format_memory, format_time, markdown_table
from examples import gpt2

LEARNING_RATE = 1e-4
TEXT = (
    "A gradient tape writes down each operation as the program runs. To find a derivative, it "
    "reads the list backwards and applies the chain rule, one small step at a time. "
)


def sample_tokens(source: str, batch: int, length: int) -> np.ndarray:
    """Return a batch of English text, with one more token in each row than the model reads."""
    tokenizer = Tokenizer.from_file(str(gpt2.model_file(source, "tokenizer.json")))
    return np.resize(tokenizer.encode(TEXT).ids, (batch, length + 1))


def our_step(source, tokens, train, dtype="float32"):
    """Return a call that gives the loss and the gradients by name, or takes a step with AdamW."""
    model, optimizer = gpt2.load_model(source, dtype), gt.optim.AdamW(LEARNING_RATE)

    def step():
        loss, gradients = gpt2.loss_and_gradients(model, tokens)
        if train:
            return optimizer.apply_gradients(zip(gradients, model.variables, strict=True))
        names = map(gpt2.published_name, model.named_variables)
        return loss.item(), dict(zip(names, gradients, strict=True))

    return step


def their_step(source, tokens, train, dtype="float32"):
    """Return the same call for PyTorch, with its fused attention, GELU and AdamW."""
    import torch
    from transformers import GPT2LMHeadModel

    settings = {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    model = GPT2LMHeadModel.from_pretrained(source, dtype=getattr(torch, dtype), **settings).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # weights that are mapped from a file go uncounted
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    tokens = torch.tensor(tokens)

    def step():
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        del logits
        loss.backward()
        gradients = {name: each.grad for name, each in model.transformer.named_parameters()}
        if train:
            optimizer.step()
        optimizer.zero_grad()
        return None if train else (loss.item(), gradients)

    return step


def errors(found, expected) -> list[float]:
    """Return the relative error of a loss, and the worst of any gradient, in Euclidean norm."""
    (loss, gradients), (true_loss, true_gradients) = found, expected
    if gradients.keys() != true_gradients.keys():
        raise ValueError(f"the parameters differ: {gradients.keys() ^ true_gradients.keys()}")
    pairs = [(gradients[name].numpy(), true.numpy()) for name, true in true_gradients.items()]
    distances = [np.linalg.norm(x - true) / np.linalg.norm(true) for x, true in pairs]
    return [abs(loss / true_loss - 1), float(np.max(distances))]


def compare(source, tokens) -> tuple[dict[str, list[float]], bool]:
    """Return the errors of each library against PyTorch in float64, and whether ours pass.

    Float64 shows that the mathematics is the same. In float32 only rounding is left, and that
    may be no worse than PyTorch's own.
    """
    exact = their_step(source, tokens, False, "float64")()
    wide = errors(our_step(source, tokens, False, "float64")(), exact)
    ours = errors(our_step(source, tokens, False)(), exact)
    theirs = errors(their_step(source, tokens, False)(), exact)
    found = {"gradtape, float64": wide, "gradtape, float32": ours, "PyTorch, float32": theirs}
    return found, bool(np.max(wide) < 1e-9 and np.max(ours) <= np.max(theirs))


def measure(make_step, source, tokens, train, repeats) -> tuple[float, int | None]:
    """Return the median time of a warm step, and the peak memory, weights included."""
    baseline = memory_in_use()
    step = make_step(source, tokens, train)
    seconds = statistics.median(time_calls(step, 3 + repeats)[3:])
    return seconds, peak_growth(step, baseline)


def main(argv: list[str] | None = None) -> int:
    """Print the tables. The exit status is 1 if the libraries disagree."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpt2", description=__doc__)
    parser.add_argument("--model", default=gpt2.DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--batch", type=int, default=2, help="default 2")
    parser.add_argument("--length", type=int, default=128, help="default 128")
    parser.add_argument("--repeats", type=int, default=5, help="timed steps (default 5)")
    parser.add_argument("--only", choices=["check", "gradient", "training"])
    args = parser.parse_args(argv)
    tokens, status = sample_tokens(args.model, args.batch, args.length), 0
    print(describe_machine(["gradtape", "numpy", "torch", "transformers"]))
    print(f"\n{args.model}, {args.batch} × {args.length} tokens", flush=True)

    with Host("examples.gpt2", "transformers.models.gpt2.modeling_gpt2") as host:
        if args.only in (None, "check"):
            found, passed = host.run(compare, args.model, tokens, limit=600)
            rows = [[label, *[f"{x:.1e}" for x in pair]] for label, pair in found.items()]
            header = ["relative error against PyTorch in float64", "loss", "worst gradient"]
            print(f"\n{markdown_table(header, rows)}")
            status = int(not passed)
        rows = []
        for kind in [kind for kind in ("gradient", "training") if args.only in (None, kind)]:
            for name, make_step in (("gradtape", our_step), ("PyTorch", their_step)):
                job = make_step, args.model, tokens, kind == "training", args.repeats
                seconds, memory = host.run(measure, *job, limit=600)
                rows.append([f"{kind}, {name}", format_time(seconds), format_memory(memory)])
        if rows:
            print(f"\n{markdown_table(['step, float32', 'time', 'peak memory'], rows)}")
    return status


if __name__ == "__main__":
    sys.exit(main())
