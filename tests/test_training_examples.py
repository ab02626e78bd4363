"""The examples that use layers and optimisers. None of them downloads anything here."""

import json
import re

import numpy as np
from safetensors.numpy import save_file
from scripts import ROOT, run_script
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import gpt2

EXAMPLES = ROOT / "examples"


def test_the_cnn_reads_97_percent_of_held_out_images(tmp_path):
    result = run_script(EXAMPLES / "cnn.py", folder=tmp_path)
    assert float(re.search(r"accuracy: (.*)%", result.stdout)[1]) >= 97


def test_the_gan_trains_and_plots(tmp_path):
    result = run_script(EXAMPLES / "wgan_gp.py", "--steps", "5", folder=tmp_path)
    assert "5/5" in result.stderr and "near a centre" in result.stdout
    assert (tmp_path / "wgan_gp.png").read_bytes().startswith(b"\x89PNG")


def write_tiny_gpt2(folder, words):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 8}
    config |= {"vocab_size": len(words), "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    weights = {
        f"transformer.{gpt2.published_name(name)}": np.float32(x + rng.normal(0, 0.1, x.shape))
        for name, x in gpt2.GPT2(config).state().items()
    }
    save_file(weights, folder / "model.safetensors")


def test_a_tiny_gpt2_learns_a_text_and_remembers_it(tmp_path):
    words = ["un", "deux", "trois", "quatre", "zéro"]
    write_tiny_gpt2(tmp_path, words)
    (tmp_path / "text.txt").write_text(" ".join(words * 9), encoding="utf-8")
    common = [EXAMPLES / "gpt2.py", "text.txt", "--model", ".", "--prompt", "un", "--tokens", "9"]
    for more in ("--steps 100 --learning-rate 0.03 --save tuned", "--steps 0 --load tuned"):
        result = run_script(*common, *more.split(), folder=tmp_path)
        assert result.stdout.splitlines()[-1].split() == words * 2
